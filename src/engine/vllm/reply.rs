//! What vLLM's replies say.

/// It answers 503 from the moment that the engine's core has died.
pub const VITALS_ROUTE: &str = "/health";

/// The renderer and the input processor each have their own words for a prompt that is too long.
pub const TOO_LONG: &[&str] = &["maximum context length", "longer than the maximum model length"];
