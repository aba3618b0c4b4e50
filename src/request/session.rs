//! The names that clients give their sessions.

use std::borrow::Cow;

use super::Request;

/// The first that a request has names its session.
const SESSION_HEADERS: [&str; 5] = [
    // slime and Miles.
    "x-smg-routing-key",
    // OpenCode.
    "x-session-affinity",
    "x-opencode-session",
    // Codex, and its earlier releases.
    "session-id",
    "session_id",
];

impl Request {
    pub fn session(&self) -> Option<Cow<'_, str>> {
        let header = |name| self.header(name).filter(|value| !value.is_empty());
        let field = |name| self.string(name).filter(|value| !value.is_empty());
        let claude_code = || {
            let session = header("x-claude-code-session-id")?;
            // A subagent has a context of its own.
            Some(header("x-claude-code-agent-id").map_or(session.clone(), |agent| format!("{session}/{agent}").into()))
        };
        header("x-session-id")
            .or_else(|| field("session_id"))
            .or_else(|| field("prompt_cache_key"))
            .or_else(|| SESSION_HEADERS.into_iter().find_map(header))
            .or_else(claude_code)
    }
}
