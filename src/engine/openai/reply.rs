//! What a compatible server's replies say.

/// It is the one route besides inference that every such server has.
pub const VITALS_ROUTE: &str = "/v1/models";

/// OpenAI's words for a prompt that is too long, which most servers copy, and llama.cpp's.
pub const TOO_LONG: &[&str] =
    &["maximum context length", "context_length_exceeded", "exceeds the available context size"];
