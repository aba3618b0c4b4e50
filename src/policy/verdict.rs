//! What comes back from a script.

use std::sync::Arc;

use crate::error::Refusal;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// A position in the pool's targets.
    Go(u32),
    Hold(f64),
    Reject(Refusal),
    Skip,
    /// The script selected from an empty set.
    NoTarget,
}

/// What a script did on the way to its verdict.
#[derive(Default)]
pub struct Effects {
    /// A hash of the headers and fields that it read. Requests that differ here may be bound for different targets.
    pub traits: u64,
    /// The session to bind to the chosen target.
    pub session: Option<u64>,
    /// The opening of a conversation, to be remembered as seen.
    pub opening: Option<u64>,
    /// Where it waits, if it does: before all of a higher class.
    pub class: f64,
    /// Its tenant's share, in place of the config's.
    pub share: Option<f64>,
    pub choice: Option<Choice>,
    /// Whether it read `queued_tokens`, which is an estimate.
    pub read_estimate: bool,
    /// Whether it read a fact that changes while no load does, such as the time that the request has waited.
    pub read_clock: bool,
    /// Whether it found that no target has room for the session.
    pub lacks_room: bool,
    /// Only for `explain`.
    pub selections: Vec<Selection>,
}

/// A call that narrowed the targets, or chose one by something other than a score.
pub struct Selection {
    /// Why it left the others out.
    pub reason: &'static str,
    pub before: Arc<[u32]>,
    pub after: Arc<[u32]>,
}

/// The target that `min_by` or `max_by` last chose.
pub struct Choice {
    pub position: u32,
    /// The column that it was chosen by.
    pub scores: Arc<[f64]>,
}

impl Effects {
    pub fn best_target(&self) -> Option<u32> {
        self.choice.as_ref().map(|choice| choice.position)
    }
}
