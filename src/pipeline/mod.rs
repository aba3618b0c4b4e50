//! The request path, as Pingora's phases: admit, read and route and relay, turn an error into a response, account.

mod account;
mod admit;
mod body;
mod exchange;
mod failure;
mod flow;
mod head;
mod headers;
mod legs;
mod outlet;
mod passthrough;
mod relay;
mod report;
mod respond;
mod stored;
mod tap;
mod watcher;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::modules::http::HttpModules;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorType, Result};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};

pub use account::{Record, open_requests};
pub use admit::bearer;
pub use body::{buffered_bytes, check_size};
pub use head::with_head_deadlines;
pub use tap::Tap;
pub use watcher::{Usage, Watcher};

use self::admit::{Client, Purpose};
use crate::clock;
use crate::control::{Gateway, Settings};
use crate::error::Refusal;

pub struct Proxy {
    gateway: Arc<Gateway>,
    stored: stored::Responses,
}

/// One request's state, from phase to phase.
pub struct Context {
    /// As they were when it arrived. Each decision reads the current snapshot instead.
    settings: Arc<Settings>,
    purpose: Purpose,
    client: Client,
    record: Record,
    /// Set by the phase that fails, for `fail_to_proxy`.
    stop: Option<Stop>,
    passthrough: Option<Box<passthrough::Forwarding>>,
}

/// Why a request ends without a worker's whole answer.
enum Stop {
    /// Also if the answer has begun, in which case it is cut.
    Refused(Refusal),
    ClientLeft,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Proxy {
    pub fn new(gateway: Arc<Gateway>) -> Self {
        Self { gateway, stored: stored::Responses::default() }
    }

    /// Says whether it has answered. If not, Pingora forwards the request.
    async fn serve(&self, session: &mut Session, context: &mut Context) -> Result<bool, Stop> {
        let body = match std::mem::take(&mut context.purpose) {
            Purpose::Inference(route) => return self.infer(session, context, route).await.map(|()| true),
            Purpose::Passthrough(pool) => {
                return Box::pin(self.pass_through(session, context, pool)).await.map(|()| false);
            }
            Purpose::Models(only) => self.gateway.snapshot.load().model_list(only.as_deref())?.to_string().into(),
            Purpose::Health => Bytes::from_static(br#"{"status":"alive"}"#),
            Purpose::Ready => self.readiness()?,
        };
        Box::pin(respond::json(session, context, StatusCode::OK, body)).await.map(|()| true)
    }

    fn readiness(&self) -> Result<Bytes, Refusal> {
        match self.gateway.snapshot.load().pools.iter().any(|served| served.pool.can_serve()) {
            _ if self.gateway.stopping.load(Ordering::Relaxed) => Err(admit::stopping()),
            true => Ok(Bytes::from_static(br#"{"status":"ready"}"#)),
            false => Err(Refusal::unavailable("no_worker", "No pool has a worker up.")),
        }
    }
}

/// `None` if it takes too long. Most reads and writes end at once, and then no timer is made.
async fn within<T>(patience: Duration, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    match futures::poll!(&mut work) {
        Poll::Ready(done) => Some(done),
        Poll::Pending => tokio::time::timeout(patience, work).await.ok(),
    }
}

impl Context {
    fn fail(&mut self, stop: impl Into<Stop>) -> Box<Error> {
        self.stop = Some(stop.into());
        Error::new(ErrorType::Custom("stopped"))
    }
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Context;

    fn new_ctx(&self) -> Context {
        let settings = self.gateway.snapshot.load().settings.clone();
        let (purpose, client, record) = (Purpose::default(), Client::default(), Record::new());
        Context { settings, purpose, client, record, stop: None, passthrough: None }
    }

    /// None, not even the idle compression module that every request would otherwise set up.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn early_request_filter(&self, session: &mut Session, context: &mut Context) -> Result<()> {
        head::expect_next_by(f64::INFINITY);
        self.admit(session, context).map_err(|refusal| context.fail(refusal))
    }

    async fn request_filter(&self, session: &mut Session, context: &mut Context) -> Result<bool> {
        self.serve(session, context).await.map_err(|stop| context.fail(stop))
    }

    async fn fail_to_proxy(&self, session: &mut Session, error: &Error, context: &mut Context) -> FailToProxy {
        let stop = context.stop.take().unwrap_or_else(|| passthrough::failure(session, context, error));
        let can_reuse_downstream = respond::stop(session, context, stop).await;
        FailToProxy { error_code: context.record.status.as_u16(), can_reuse_downstream }
    }

    async fn logging(&self, _: &mut Session, error: Option<&Error>, context: &mut Context) {
        if let Some(forwarding) = context.passthrough.take().filter(|_| error.is_none()) {
            forwarding.complete();
        }
        context.record.account(&self.gateway);
        let patience = head::KEEP_ALIVE.max(context.settings.config.timeouts.client.as_seconds());
        head::expect_next_by(clock::now() + patience);
    }

    /// Pingora's line would quote the query string, which may hold a key.
    fn suppress_error_log(&self, _: &Session, _: &Context, _: &Error) -> bool {
        true
    }

    // The remaining phases run only for passthrough routes.

    async fn upstream_peer(&self, _: &mut Session, context: &mut Context) -> Result<Box<HttpPeer>> {
        passthrough::peer(context).await.map_err(|refusal| context.fail(refusal))
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        head: &mut RequestHeader,
        context: &mut Context,
    ) -> Result<()> {
        passthrough::edit_request(head, context)
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        _: bool,
        context: &mut Context,
    ) -> Result<()> {
        passthrough::check_upload(session, context).map_err(|refusal| context.fail(refusal))
    }

    async fn response_filter(&self, _: &mut Session, head: &mut ResponseHeader, context: &mut Context) -> Result<()> {
        passthrough::edit_response(head, context);
        Ok(())
    }
}
