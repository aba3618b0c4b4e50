//! Tells a target that hangs from one that is busy. Any token, answer or progress in its engine's figures is a sign of
//! life, so only a target that is wholly silent while it owes answers comes under suspicion.

use crate::clock::Seconds;

/// No silence shorter than this is a stall.
const GRACE: Seconds = 3.0;
/// A silence is also this many times longer than anything that could explain it.
const MARGIN: f64 = 3.0;
/// A slow answer is forgotten over about fifty others.
const KEPT_PER_ANSWER: f64 = 0.98;

/// Whether a request that has had no answer should go on waiting for its target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    Alive,
    /// It has been silent for far longer than its work explains. Another target is the better bet, if there is one.
    Stalled,
    /// Its worker is out of reach, so no answer will come.
    Dead,
}

/// The longest that a pool's answers have lately taken to begin.
#[derive(Default)]
pub struct Slowest {
    first_token: Option<Seconds>,
    whole_answer: Option<Seconds>,
    /// When the pool last had an answer.
    at: Seconds,
}

impl Slowest {
    pub fn saw(&mut self, latency: Seconds, visible: bool, now: Seconds) {
        let slowest = if visible { &mut self.first_token } else { &mut self.whole_answer };
        *slowest = Some(latency.max(KEPT_PER_ANSWER * slowest.unwrap_or(0.0)));
        self.at = now;
    }
}

#[derive(Default)]
pub struct Watchdog {
    /// This gateway's requests that have had no byte yet, and those of them that are owed a first token.
    unanswered: u32,
    unanswered_streams: u32,
    /// The longest that their prefill should take.
    prefill: Seconds,
    /// The time for which it has owed an answer since its last sign of life, up to `at`. It runs on when a client gives
    /// up and another comes.
    silence: Seconds,
    at: Seconds,
    /// The requests that it has been sent in that time.
    witnesses: u32,
    pub last_answer: Option<Seconds>,
    /// The requests that were sent before these times are given up on.
    stalled_at: Option<Seconds>,
    dead_at: Option<Seconds>,
}

impl Watchdog {
    pub fn unanswered(&self) -> u32 {
        self.unanswered
    }

    pub fn sent(&mut self, visible: bool, prefill: Seconds, now: Seconds) {
        self.advance(now);
        self.prefill = if self.unanswered == 0 { prefill } else { self.prefill.max(prefill) };
        self.unanswered += 1;
        self.unanswered_streams += u32::from(visible);
        self.witnesses += 1;
    }

    /// A request has been answered or given up.
    pub fn settled(&mut self, visible: bool, now: Seconds) {
        self.advance(now);
        self.unanswered -= 1;
        self.unanswered_streams -= u32::from(visible);
    }

    pub fn saw_answer(&mut self, now: Seconds) {
        self.last_answer = Some(now);
        self.saw_life(now);
    }

    pub fn saw_life(&mut self, now: Seconds) {
        (self.silence, self.at) = (0.0, now);
        self.witnesses = self.unanswered;
        self.stalled_at = None;
    }

    pub fn declare_dead(&mut self, now: Seconds) {
        self.dead_at = Some(now);
    }

    /// Finds a stall, once. `reports_progress` says that the engine's figures would have shown any work.
    pub fn finds_stall(&mut self, slowest: &Slowest, reports_progress: bool, now: Seconds) -> bool {
        self.advance(now);
        let is_past =
            |usual: Option<Seconds>| usual.is_some_and(|usual| self.silence > GRACE + MARGIN * usual.max(self.prefill));
        // A whole answer may just be long, which is less likely of several while other targets answer.
        let is_corroborated = reports_progress || (self.witnesses > 1 && slowest.at > now - self.silence);
        let is_stalled = (self.unanswered_streams > 0 && is_past(slowest.first_token))
            || (self.unanswered > 0 && is_corroborated && is_past(slowest.whole_answer));
        if is_stalled {
            self.saw_life(now);
            self.stalled_at = Some(now);
        }
        is_stalled
    }

    pub fn liveness(&self, sent: Seconds) -> Liveness {
        if self.dead_at >= Some(sent) {
            Liveness::Dead
        } else if self.stalled_at >= Some(sent) {
            Liveness::Stalled
        } else {
            Liveness::Alive
        }
    }

    fn advance(&mut self, now: Seconds) {
        if self.unanswered > 0 {
            self.silence += (now - self.at).max(0.0);
        }
        self.at = self.at.max(now);
    }
}
