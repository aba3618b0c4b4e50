//! A placed request whose body is not read. Pingora forwards it, under the same rules as any other.

use std::sync::Arc;

use http::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE,
};
use pingora::http::RequestHeader;
use pingora::upstreams::peer::HttpPeer;

use super::client::Client;
use super::headers;
use super::search::Search;
use crate::clock;
use crate::config::Timeouts;
use crate::engine::plan::Leg;
use crate::fleet::Lease;
use crate::request::Request;
use crate::upstream::{self, Dialer};

pub struct Passthrough {
    pub(super) lease: Lease,
    /// The hook may have changed its headers.
    request: Arc<Request>,
    key: Option<Arc<str>>,
    dialer: Dialer,
    rank_header: Option<i64>,
}

impl Passthrough {
    pub(super) fn new(search: &Search, lease: Lease) -> Self {
        let rank_header = Leg::unread(search.request(), lease.target()).rank_header;
        Self {
            lease,
            request: search.request().clone(),
            key: search.served.key.clone(),
            dialer: search.served.dialer.clone(),
            rank_header,
        }
    }

    pub async fn peer(&self, timeouts: &Timeouts) -> Result<HttpPeer, upstream::Error> {
        let mut peer = self.lease.target().worker.endpoint.peer(&self.dialer).await?;
        peer.options.total_connection_timeout = Some(timeouts.connect.0);
        peer.options.read_timeout = Some(timeouts.whole_answer.0);
        peer.options.write_timeout = Some(timeouts.idle.0);
        // An upload cannot be sent twice, so it must never meet a connection that has gone stale.
        peer.group_key = fastrand::u64(..);
        Ok(peer)
    }

    /// The head that the worker gets for the client's `head`.
    pub(super) fn worker_head(&self, head: &RequestHeader, client: &Client) -> pingora::Result<RequestHeader> {
        let endpoint = &self.lease.target().worker.endpoint;
        let path = endpoint.path(head.uri.path_and_query().map_or("/", |path| path.as_str())).concat();
        let mut edited = RequestHeader::build(head.method.clone(), path.as_bytes(), None)?;
        let mut kept = Vec::new();
        headers::for_worker(&self.request.headers, client, self.key.as_deref(), self.rank_header, |name, value| {
            kept.push((name.to_owned(), value.concat()))
        });
        for (name, value) in kept {
            edited.append_header(name, value)?;
        }
        for name in [CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, EXPECT] {
            if let Some(value) = head.headers.get(&name) {
                edited.insert_header(&name, value)?;
            }
        }
        match head.headers.get(UPGRADE).filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            Some(protocol) => {
                edited.insert_header(UPGRADE, protocol)?;
                edited.insert_header(CONNECTION, "upgrade")?;
            }
            None => edited.insert_header(CONNECTION, "close")?,
        }
        edited.insert_header(HOST, endpoint.url.authority())?;
        Ok(edited)
    }

    pub fn complete(self) {
        self.lease.complete(clock::now(), 0);
    }
}
