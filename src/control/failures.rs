//! Judges a run of failed checks, by what they were and by what the worker has done for requests meanwhile.

use std::time::Duration;

use crate::clock::Seconds;
use crate::config;
use crate::engine::pages::ProbeError;

/// How long a host that is out of reach gets before its open requests are given up.
const DEAD_AFTER: Seconds = 3.0;
/// The longest that a slow worker's probes are waited for, unless the config allows more.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);

/// What is known at the end of a check.
#[derive(Clone, Copy)]
pub struct Evidence {
    pub started: Seconds,
    pub now: Seconds,
    /// When the worker last gave a request a token or an answer.
    pub last_answer: Option<Seconds>,
    /// Whether it had requests of ours open both at the start of the check and at its end.
    pub had_work: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthVerdict {
    /// The worker stays as it is.
    Undecided,
    /// The worker was taken for down only because its probes are slow, and it has answered a request since.
    Serving,
    Down,
    /// The worker is down, and its open requests will get no answer.
    Dead,
}

/// The checks that have failed since the last one that passed.
#[derive(Default)]
pub struct Failures {
    /// When the first of them started.
    since: Option<Seconds>,
    /// Those that ended in a broken exchange, with no answer to a request between them.
    broken: u32,
    last_ended: Seconds,
    /// When the worker's host first refused or ignored a connection.
    unreachable_since: Option<Seconds>,
    /// The last time that the worker's silence was explained by its having nothing to answer.
    excused_at: Seconds,
    /// Whether the worker has been found down for a cause other than silence.
    has_other_fault: bool,
}

impl Failures {
    pub fn judge(&mut self, error: &ProbeError, evidence: Evidence, rules: &config::Health) -> HealthVerdict {
        let since = *self.since.get_or_insert(evidence.started);
        let last_ended = std::mem::replace(&mut self.last_ended, evidence.now);
        let last_answer = evidence.last_answer.unwrap_or(Seconds::NEG_INFINITY);
        let timeout = rules.timeout.as_seconds();
        let unreachable_since = self.unreachable_since.take().unwrap_or(evidence.started);

        let verdict = match error {
            ProbeError::Local(_) => HealthVerdict::Undecided,
            ProbeError::NotReady(_) | ProbeError::WrongServer(_) | ProbeError::KeyRefused => HealthVerdict::Down,
            ProbeError::Refused | ProbeError::Unreachable(_) => {
                self.unreachable_since = Some(unreachable_since);
                // A server that stops in good order closes its port first, and then finishes its requests.
                let limit = if *error == ProbeError::Refused { timeout } else { DEAD_AFTER };
                let is_dead = evidence.now - unreachable_since.max(last_answer) >= limit;
                if is_dead { HealthVerdict::Dead } else { HealthVerdict::Down }
            }
            ProbeError::Connect(_) | ProbeError::Broken(_) | ProbeError::RateLimited => {
                self.broken = if last_answer > last_ended.max(since) { 0 } else { self.broken.saturating_add(1) };
                if self.broken >= rules.down_after.get() { HealthVerdict::Down } else { HealthVerdict::Undecided }
            }
            ProbeError::Timeout => {
                // A worker that has answered a request while a probe waited has shown that its probes prove nothing.
                let serves_unprobed = last_answer > since + timeout / 2.0;
                if serves_unprobed && !evidence.had_work {
                    self.excused_at = evidence.now;
                }
                let silence = evidence.now - since.max(last_answer).max(self.excused_at);
                return match silence >= timeout * f64::from(rules.down_after.get()) {
                    true => HealthVerdict::Down,
                    false if serves_unprobed && !self.has_other_fault => HealthVerdict::Serving,
                    false => HealthVerdict::Undecided,
                };
            }
        };
        self.has_other_fault |= verdict != HealthVerdict::Undecided;
        verdict
    }
}

/// How long to wait for each probe of the next check, given the longest that one of this check has taken or waited.
pub fn next_timeout(slowest: Duration, rules: &config::Health) -> Duration {
    (2 * slowest).min(MAX_TIMEOUT).max(rules.timeout.0)
}
