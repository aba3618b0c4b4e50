//! Pingora's phases. Each hands one stage to the pipeline.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::modules::http::HttpModules;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType, Result};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};

use super::session::{self, ClientSession};
use super::{deadline, trainer};
use crate::control::Gateway;
use crate::pipeline::{self, Cause, Downstream, Exchange, Passthrough, Pipeline, Purpose, Stop};
use crate::upstream;

pub struct Proxy {
    pub pipeline: Arc<Pipeline>,
    pub gateway: Arc<Gateway>,
}

/// What Pingora carries from phase to phase.
pub struct Carried {
    exchange: Exchange,
    purpose: Purpose,
    /// Set by the phase that fails, for `fail_to_proxy`.
    stop: Option<Stop>,
    passthrough: Option<Box<Passthrough>>,
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Carried;

    fn new_ctx(&self) -> Carried {
        Carried { exchange: self.pipeline.begin(), purpose: Purpose::default(), stop: None, passthrough: None }
    }

    /// None, not even the idle compression module that every request would otherwise set up.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn early_request_filter(&self, session: &mut Session, carried: &mut Carried) -> Result<()> {
        deadline::head_arrived();
        session::configure(session, carried.exchange.timeouts().client.0, self.pipeline.is_stopping());
        let address = carried.exchange.is_reported().then(|| session::address(session, &carried.exchange)).flatten();
        let admitted = carried.exchange.admit(session.req_header_mut(), address.map(|address| address.ip));
        carried.purpose = admitted.map_err(|refusal| carried.fail(refusal))?;
        Ok(())
    }

    /// Answers every request but a passthrough, for which it returns false so that Pingora forwards it.
    async fn request_filter(&self, session: &mut Session, carried: &mut Carried) -> Result<bool> {
        let exchange = &mut carried.exchange;
        let address =
            matches!(carried.purpose, Purpose::Trainer).then(|| session::address(session, exchange)).flatten();
        let client = &mut ClientSession::new(session, exchange.timeouts().client.0);
        let served = async {
            match std::mem::take(&mut carried.purpose) {
                Purpose::Inference(route) => {
                    // Rank extraction: from `X-Data-Parallel-Rank`, or else from the body.
                    let request = exchange.prepare(client, route).await?;
                    exchange.permit(&request)?;
                    exchange.reserve(&request).await?;
                    let search = exchange.route(client.head(), request).await?;
                    // Bootstrap injection: each attempt splices in the host, port and room of its own prefill target.
                    exchange.attempt(client, search).await
                }
                Purpose::Passthrough(pool) => {
                    Box::pin(exchange.reserve_unread()).await?;
                    carried.passthrough = Some(Box::pin(exchange.place_unread(client, &pool)).await?.into());
                    client.allow_silent_websocket();
                    Ok(())
                }
                Purpose::Trainer => Box::pin(trainer::serve(&self.gateway, client, address)).await,
                own => Box::pin(exchange.describe(client, own)).await,
            }
        };
        served.await.map_err(|stop| carried.fail(stop))?;
        Ok(carried.passthrough.is_none())
    }

    async fn fail_to_proxy(&self, session: &mut Session, error: &Error, carried: &mut Carried) -> FailToProxy {
        let stop = carried.stop.take().unwrap_or_else(|| carried.forwarding_failure(session, error));
        let error_code = carried.exchange.stopped(&stop).as_u16();
        let client = ClientSession::new(session, carried.exchange.timeouts().client.0);
        FailToProxy { error_code, can_reuse_downstream: client.stop(&mut carried.exchange, stop).await }
    }

    async fn logging(&self, _: &mut Session, error: Option<&Error>, carried: &mut Carried) {
        if let Some(passthrough) = carried.passthrough.take().filter(|_| error.is_none()) {
            passthrough.complete();
        }
        carried.exchange.end();
        deadline::await_next_head(carried.exchange.timeouts().client.as_seconds());
    }

    /// Pingora's line would quote the query string, which may hold a key.
    fn suppress_error_log(&self, _: &Session, _: &Carried, _: &Error) -> bool {
        true
    }

    // The remaining phases run only for passthrough routes.

    async fn upstream_peer(&self, _: &mut Session, carried: &mut Carried) -> Result<Box<HttpPeer>> {
        match carried.placed().peer(carried.exchange.timeouts()).await {
            Ok(peer) => Ok(peer.into()),
            Err(error) => {
                let refusal = carried.exchange.forward_failed(carried.passthrough.as_deref(), error.into());
                Err(carried.fail(refusal))
            }
        }
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        head: &mut RequestHeader,
        carried: &mut Carried,
    ) -> Result<()> {
        *head = carried.exchange.forward_head(carried.placed(), head)?;
        Ok(())
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        _: bool,
        carried: &mut Carried,
    ) -> Result<()> {
        if session.was_upgraded() {
            return Ok(());
        }
        carried.exchange.check_upload(session.body_bytes_read()).map_err(|refusal| carried.fail(refusal))
    }

    async fn response_filter(&self, _: &mut Session, head: &mut ResponseHeader, carried: &mut Carried) -> Result<()> {
        if let Some(passthrough) = carried.passthrough.take() {
            carried.passthrough = carried.exchange.forward_answer(*passthrough, head).map(Box::new);
        }
        Ok(())
    }
}

impl Carried {
    fn fail(&mut self, stop: impl Into<Stop>) -> Box<Error> {
        self.stop = Some(stop.into());
        Error::new(ErrorType::Custom("stopped"))
    }

    fn placed(&self) -> &Passthrough {
        self.passthrough.as_ref().expect("only passthrough routes reach Pingora's forwarding")
    }

    /// Reads an error of Pingora's own forwarding.
    fn forwarding_failure(&mut self, session: &mut Session, error: &Error) -> Stop {
        let cause = match (error.esource(), error.etype()) {
            (ErrorSource::Downstream, _) => return session::read_failure(error),
            // The worker is still waiting for the rest of the upload.
            (_, ErrorType::ReadTimedout) if !session.is_body_done() && !session.was_upgraded() => {
                return pipeline::too_slow().into();
            }
            (_, ErrorType::ReadTimedout | ErrorType::WriteTimedout) => Cause::timed_out(),
            _ => upstream::Error::of_pingora(error).into(),
        };
        self.exchange.forward_failed(self.passthrough.as_deref(), cause).into()
    }
}
