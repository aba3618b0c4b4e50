//! The requests that the gateway makes for itself: to workers, to Kubernetes and to another gateway's admin listener.

use std::sync::Arc;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::upstream::{self, Dialer, Endpoint, Reply};

pub struct ControlRequest<'a> {
    method: Method,
    /// The path, with any query.
    target: String,
    token: Option<&'a str>,
    body: &'a [u8],
}

impl<'a> ControlRequest<'a> {
    pub fn new(method: Method, path: &str) -> Self {
        Self { method, target: path.into(), token: None, body: &[] }
    }

    pub fn get(path: &str) -> Self {
        Self::new(Method::GET, path)
    }

    /// Adds to the query, with each value escaped.
    pub fn query(mut self, pairs: &[(&str, &str)]) -> Self {
        for (name, value) in pairs {
            let separator = if self.target.contains('?') { '&' } else { '?' };
            self.target += &format!("{separator}{name}={}", escape(value));
        }
        self
    }

    /// Sets the bearer token, which must hold no control character.
    pub fn bearer(self, token: Option<&'a str>) -> Self {
        Self { token, ..self }
    }

    /// Sets a body of JSON.
    pub fn body(self, body: &'a [u8]) -> Self {
        Self { body, ..self }
    }

    /// Sends the request, and reads the head of its reply.
    pub async fn send(&self, endpoint: &Arc<Endpoint>, dialer: &Dialer) -> Result<Reply, upstream::Error> {
        let mut head = endpoint.head(self.method.as_str(), &self.target);
        if let Some(token) = self.token {
            head.extend(format!("authorization: Bearer {token}\r\n").bytes());
        }
        if !self.body.is_empty() {
            head.extend(b"content-type: application/json\r\n");
        }
        if self.method != Method::GET {
            head.extend(format!("content-length: {}\r\n", self.body.len()).bytes());
        }
        head.extend(b"\r\n");
        endpoint.send(dialer, &[&head, self.body]).await
    }
}

/// Makes text fit for one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
