//! The prefill that one target still has to do, taken to run first come, first served.

use std::collections::VecDeque;

use crate::clock::Seconds;

pub struct Job {
    /// Rises with each job.
    pub id: u64,
    pub tokens: f64,
    /// Whether its end shows as a first token. If not, it is taken to end when it should.
    pub visible: bool,
}

#[derive(Default)]
pub struct Backlog {
    jobs: VecDeque<Job>,
    total: f64,
    /// The tokens behind the first visible job, which cannot have started before it is seen to end.
    blocked: f64,
    /// When the first job started.
    since: Seconds,
}

impl Backlog {
    pub fn remaining(&self, now: Seconds, rate: f64) -> f64 {
        (self.total - rate * (now - self.since).max(0.0)).max(self.blocked)
    }

    /// The tokens of every job, however far it has got.
    pub fn total(&self) -> f64 {
        self.total
    }

    pub fn push(&mut self, job: Job, now: Seconds, rate: f64) {
        while let Some(due) = self.jobs.pop_front_if(|first| !first.visible && self.since + first.tokens / rate <= now)
        {
            self.since += due.tokens / rate;
            self.total -= due.tokens;
        }
        if self.jobs.is_empty() {
            self.since = now;
        }
        self.total += job.tokens;
        self.jobs.push_back(job);
        self.settle();
    }

    /// Ends a job, and says how many tokens were done in how long. Over many calls, their ratio is the rate.
    pub fn finish(&mut self, id: u64, now: Seconds) -> Option<(f64, Seconds)> {
        let position = self.position(id)?;
        // One that overtakes a visible job shared that job's time, which is counted when it ends.
        let in_order = self.jobs.range(..position).all(|job| !job.visible);
        let ended = if in_order { 0..=position } else { position..=position };
        let tokens: f64 = self.jobs.drain(ended).map(|job| job.tokens).sum();
        let seconds = if in_order { now - std::mem::replace(&mut self.since, now) } else { 0.0 };
        self.total -= tokens;
        self.settle();
        Some((tokens, seconds.max(0.0)))
    }

    pub fn cancel(&mut self, id: u64, now: Seconds, rate: f64) {
        let Some(position) = self.position(id) else { return };
        let tokens = self.jobs.remove(position).map_or(0.0, |job| job.tokens);
        if position == 0 {
            self.since = now.min(self.since + tokens / rate);
        }
        self.total -= tokens;
        self.settle();
    }

    /// The engine had no queue once job `id` was sent, so the jobs before that one are done.
    pub fn nothing_waited_at(&mut self, id: u64, at: Seconds) {
        while let Some(done) = self.jobs.pop_front_if(|first| !first.visible && first.id < id) {
            self.total -= done.tokens;
            self.since = at;
        }
        self.settle();
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.jobs.binary_search_by_key(&id, |job| job.id).ok()
    }

    fn settle(&mut self) {
        let started = self.jobs.iter().position(|job| job.visible).map(|first| self.jobs.range(..=first));
        self.blocked = started.map_or(0.0, |started| self.total - started.map(|job| job.tokens).sum::<f64>());
    }
}
