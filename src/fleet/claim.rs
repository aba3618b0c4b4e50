//! What a request is about to ask of a target.

use std::sync::Arc;

use super::context::Footprint;
use super::worker::Target;

#[derive(Clone)]
pub struct Claim {
    pub target: Target,
    pub tokens: u32,
    /// The part of them that the index expects to be cached, if the script asked.
    pub cached: Option<u32>,
    /// The tokens that the target has to prefill.
    pub work: u32,
    /// Whether the end of prefill shows, as the answer's first bytes.
    pub visible: bool,
    /// Its session's context, if the script cares about room.
    pub footprint: Option<Footprint>,
    pub tenant: Option<Arc<str>>,
    /// A replica's claim is load like our own, but leaves our totals and health alone.
    pub is_own: bool,
}
