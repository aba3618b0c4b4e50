//! The two kinds of error that users read: a refused request and a mistake in a file.

use std::fmt;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The code of a prefill failure that somebody has asked for, as by `/abort_request`.
pub const PREFILL_ABORTED: &str = "prefill_aborted";

/// Why the gateway itself answers a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub status: StatusCode,
    /// One of a small closed set, fit for a metric label.
    pub code: &'static str,
    pub message: String,
    pub retry: Retry,
}

/// When a client that got 429 or 503 should try again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    AfterSeconds(u32),
    Never,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), retry: Retry::AfterSeconds(1) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn not_found(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, code, message)
    }

    pub fn too_many(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, code, message)
    }

    pub fn unavailable(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn stopping() -> Self {
        Self::unavailable("stopping", "The gateway is shutting down.")
    }

    /// OpenAI's shape, with the outer `type` that Anthropic's clients look for.
    pub fn to_json(&self) -> String {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            _ => "server_error",
        };
        let error = json!({"message": self.message, "type": kind, "param": null, "code": self.code});
        json!({"error": error, "type": "error"}).to_string()
    }
}

/// A mistake in a config or a script, shown as `file:line:col: message`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnostic {
    pub file: String,
    /// Line and column, from 1.
    pub position: Option<(usize, usize)>,
    pub message: String,
}

impl Diagnostic {
    pub fn new(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { file: file.to_string(), position: None, message: message.to_string() }
    }

    pub fn at_byte(self, text: &str, offset: usize) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let column = before.chars().rev().take_while(|c| *c != '\n').count();
        Self { position: Some((before.matches('\n').count() + 1, column + 1)), ..self }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Some((line, column)) => write!(f, "{}:{line}:{column}: {}", self.file, self.message),
            None => write!(f, "{}: {}", self.file, self.message),
        }
    }
}

impl std::error::Error for Diagnostic {}

/// The known name that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&typed, name), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// "; did you mean ...?", or nothing if no name is near.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, known).map(|name| format!("; did you mean `{name}`?")).unwrap_or_default()
}

/// The start of a client's text, short enough to quote in a message.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}
