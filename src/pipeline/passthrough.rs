//! Routes whose bodies are not JSON. The script still picks the worker; Pingora's own forwarding does the rest.

use std::sync::Arc;

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorSource, ErrorType};
use pingora_proxy::Session;

use super::failure::{blame, worker_failed, worker_timed_out};
use super::{Context, Proxy, Stop, body, headers};
use crate::clock;
use crate::config::Engine;
use crate::error::Refusal;
use crate::fleet::Lease;
use crate::json::Object;
use crate::request::route::PASSTHROUGH;
use crate::request::{RANK_HEADER, Request};
use crate::upstream::{self, Dialer};

pub struct Forwarding {
    lease: Lease,
    key: Option<Arc<str>>,
    dialer: Dialer,
    rank: Option<i64>,
}

impl Forwarding {
    pub fn complete(self) {
        self.lease.complete(clock::now(), 0);
    }
}

impl Proxy {
    pub(super) async fn pass_through(
        &self,
        session: &mut Session,
        context: &mut Context,
        pool: String,
    ) -> Result<(), Stop> {
        let (headers, tenant) = (session.req_header().headers.clone(), context.record.tenant.clone());
        let request = Request::new(&PASSTHROUGH, headers, Object::default(), tenant)?;
        let names_rank = request.rank.is_some();
        let (served, placement) =
            self.place(session, context, &self.search(request.into(), Some(pool.into()))?).await?;
        let target = placement.main.target();
        let rank = target.rank_for_worker(names_rank).filter(|_| target.worker.engine == Engine::Vllm);
        let (key, dialer) = (served.key.clone(), served.dialer.clone());
        context.passthrough = Some(Box::new(Forwarding { lease: placement.main, key, dialer, rank }));
        if session.is_upgrade_req() {
            // A WebSocket's client may only be listening.
            session.set_read_timeout(None);
        }
        Ok(())
    }
}

fn forwarding(context: &Context) -> &Forwarding {
    context.passthrough.as_ref().expect("only passthrough routes reach Pingora's forwarding")
}

pub async fn peer(context: &Context) -> Result<Box<HttpPeer>, Refusal> {
    let Forwarding { lease, dialer, .. } = forwarding(context);
    let mut peer = lease.target().worker.endpoint.peer(dialer).await.map_err(worker_failed)?;
    let timeouts = &context.settings.config.timeouts;
    peer.options.total_connection_timeout = Some(timeouts.connect.0);
    peer.options.read_timeout = Some(timeouts.whole_answer.0);
    peer.options.write_timeout = Some(timeouts.idle.0);
    // An upload cannot be sent twice, so it must never meet a connection that has gone stale.
    peer.group_key = fastrand::u64(..);
    Ok(peer.into())
}

pub fn edit_request(head: &mut RequestHeader, context: &Context) -> pingora::Result<()> {
    let Forwarding { lease, key, rank, .. } = forwarding(context);
    let url = &lease.target().worker.config.url;
    let path = [url.prefix(), head.uri.path_and_query().map_or("/", |path| path.as_str())].concat();
    let mut edited = RequestHeader::build(head.method.clone(), path.as_bytes(), None)?;
    let mut kept = Vec::new();
    headers::for_worker(&head.headers, context, key.as_deref(), |name, value| {
        kept.push((name.to_owned(), value.concat()))
    });
    kept.into_iter().try_for_each(|(name, value)| edited.append_header(name, value).map(drop))?;
    for name in [CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, EXPECT] {
        head.headers.get(&name).into_iter().try_for_each(|value| edited.insert_header(&name, value))?;
    }
    match head.headers.get(UPGRADE).filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        Some(protocol) => edited.insert_header(UPGRADE, protocol).and(edited.insert_header(CONNECTION, "upgrade"))?,
        None => edited.insert_header(CONNECTION, "close")?,
    }
    rank.iter().try_for_each(|rank| edited.insert_header(RANK_HEADER, *rank))?;
    edited.insert_header(HOST, url.authority())?;
    *head = edited;
    Ok(())
}

/// Holds an upload, but not a WebSocket, to the limits on a body.
pub fn check_upload(session: &Session, context: &Context) -> Result<(), Refusal> {
    if session.was_upgraded() {
        return Ok(());
    }
    body::check_size(session.body_bytes_read(), &context.settings.config.limits).and(body::check_pace(context))
}

pub fn edit_response(head: &mut ResponseHeader, context: &mut Context) {
    context.passthrough.iter_mut().for_each(|forwarding| forwarding.lease.first_token(clock::now()));
    headers::for_client(head, context);
}

/// Reads an error of Pingora's own forwarding.
pub fn failure(session: &mut Session, context: &Context, error: &Error) -> Stop {
    let refusal = match (error.esource(), error.etype()) {
        (ErrorSource::Downstream, _) => return body::failure(error),
        // The worker is still waiting for the rest of the upload.
        (_, ErrorType::ReadTimedout) if !session.is_body_done() && !session.was_upgraded() => {
            return body::too_slow().into();
        }
        (_, ErrorType::ReadTimedout | ErrorType::WriteTimedout) => worker_timed_out(),
        _ => worker_failed(upstream::Error::of_pingora(error)),
    };
    if let Some(sent) = &context.passthrough {
        blame(sent.lease.fleet(), sent.lease.target(), context, &refusal.message);
    }
    refusal.into()
}
