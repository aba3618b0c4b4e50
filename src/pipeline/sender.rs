//! What an exchange asks of each of its attempts, and the head that a worker gets.

use std::sync::{Arc, OnceLock};

use pingora::http::RequestHeader;

use super::client::Client;
use super::search::Search;
use super::{headers, hosted};
use crate::fleet::Target;
use crate::json::Value;
use crate::request::{Kind, Request};

/// What holds for every attempt of one request.
#[derive(Default)]
pub struct Handling {
    /// The name that its answer must carry.
    pub public_name: Option<Arc<str>>,
    /// Whether it is at a fallback, which must not get the key that the client has for its route.
    pub is_fallback: bool,
    /// The id of the background response that it makes or fetches, while that has not been counted. Empty until known.
    pub background: Option<Arc<str>>,
}

impl Handling {
    /// The kind of answer whose usage is read. A fetch has none, unless it may be the first to see a background response's.
    pub fn counted_as(&self, request: &Request) -> Kind {
        if self.background.is_some() { Kind::Responses } else { request.route.kind }
    }
}

pub fn is_background(request: &Request) -> bool {
    request.route.kind == Kind::Responses && request.body.get("background").is_some_and(Value::is_true)
}

/// The exchange on whose behalf an attempt is sent.
pub struct Sender<'a> {
    pub head: &'a RequestHeader,
    pub client: &'a Client,
    pub handling: &'a Handling,
    pub prefill_hit: Option<Arc<OnceLock<u64>>>,
}

impl Sender<'_> {
    pub fn head_for(&self, search: &Search, target: &Target, rank: Option<i64>) -> Vec<u8> {
        let uri = &self.head.uri;
        // A query may hold the client's key.
        let path = uri.path_and_query().filter(|_| !search.served.is_hosted).map_or(uri.path(), |path| path.as_str());
        let mut lines = target.worker.endpoint.head(self.head.method.as_str(), path);
        let (sent, key) = (&search.request().headers, search.served.key.as_deref());
        let hides_key = self.handling.is_fallback && key.is_none();
        let mut append = headers::appending_to(&mut lines);
        if search.served.is_hosted {
            hosted::for_each_header(sent, key, append);
        } else {
            headers::for_worker(sent, self.client, key, rank, move |name, value| {
                if !(hides_key && name == "authorization") {
                    append(name, value);
                }
            });
        }
        lines
    }
}
