//! The traffic of a replay.

use crate::clock::Seconds;
use crate::request::{Prompt, Route, route};

#[derive(Clone)]
pub struct Arrival {
    /// From the first request of a trace. In a closed loop, from the end of the session's previous answer.
    pub at: Seconds,
    pub route: &'static Route,
    pub prompt: Prompt,
    pub output: u32,
    pub stream: bool,
    pub session: Option<u64>,
    pub tenant: Option<String>,
}

impl Arrival {
    /// A streamed chat.
    pub fn new(at: Seconds, prompt: Prompt, output: u32) -> Self {
        Self { at, route: route::CHAT, prompt, output, stream: true, session: None, tenant: None }
    }
}

#[derive(Clone, Copy)]
pub enum Workload<'a> {
    /// Each request comes at its own time, divided by `rate`, however the others fare.
    Open { arrivals: &'a [Arrival], rate: f64 },
    /// Each client plays one session, turn by turn, and then takes the next session.
    Closed {
        clients: usize,
        seconds: Seconds,
        /// Gives a turn by its session's number and its own, or `None` past the session's end.
        turn: &'a (dyn Fn(usize, usize) -> Option<Arrival> + Sync),
    },
}

impl Workload<'_> {
    /// The time in which answers count. A closed loop's clients start within its first eighth, and its first quarter is
    /// left out.
    pub fn window(&self) -> std::ops::Range<Seconds> {
        match self {
            Self::Open { arrivals, rate } => 0.0..arrivals.last().map_or(0.0, |last| last.at / rate),
            Self::Closed { seconds, .. } => seconds / 4.0..*seconds,
        }
    }
}
