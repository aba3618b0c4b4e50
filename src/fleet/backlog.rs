//! The prefill that one target has yet to do: a bucket that leaks at the target's rate, corrected by each answer.
//!
//! A late first token is no evidence of work, since a network, a grammar or a tool parser can keep it back. So the
//! bucket goes on leaking while nothing is heard, and every belief in it expires.

use std::collections::VecDeque;

use super::speed::Model;
use crate::clock::Seconds;

/// How late the queue may be in sending a request that it has held.
const TIMER_SLACK: Seconds = 0.002;
/// A saturated engine is given work to spare: a small step and this many times its delay, so that its steps are full, and
/// this share of its last job, in case it is faster than we think.
const SPARE_TOKENS: f64 = 512.0;
const SPARE_DELAYS: f64 = 2.0;
const RATE_ERROR: f64 = 0.05;
/// An engine begins to count as saturated when more than this share of jobs find it busy.
const UNSATURATED: f64 = 0.7;
const BUSY_GAIN: f64 = 0.1;
/// Any other engine is taken to be a little slower than it looks, and its delay much shorter. A request that is sent too
/// soon takes its place ahead of shorter ones, whereas a brief gap costs such an engine nothing.
const CAUTIOUS_RATE: f64 = 0.95;
const CAUTIOUS_DELAY: f64 = 0.25;
/// No engine takes a longer prompt in one step.
const LARGEST_STEP: f64 = 262_144.0;

struct Job {
    /// Rises with each job.
    id: u64,
    tokens: f64,
}

#[derive(Default)]
pub struct Backlog {
    /// The jobs that are not known to be done, in order of sending.
    jobs: VecDeque<Job>,
    total: f64,
    /// What is believed to be left of them at `at`.
    level: f64,
    at: Seconds,
    /// The share of recent jobs that found the engine busy.
    busy_share: f64,
}

impl Backlog {
    /// The tokens that a request sent now should find ahead of it.
    pub fn level(&self, now: Seconds, model: Model) -> f64 {
        let rate = CAUTIOUS_RATE * model.rate + self.saturation() * (model.probe_rate - CAUTIOUS_RATE * model.rate);
        (self.level - rate * (now - self.at).max(0.0)).max(0.0)
    }

    /// The part of `level` beyond what the engine needs to stay busy and fill its steps.
    pub fn excess(&self, now: Seconds, model: Model) -> f64 {
        let level = self.level(now, model);
        let latest = self.jobs.back().map_or(0.0, |job| job.tokens);
        let excess = match model.delay {
            Some(delay) => {
                // A gap between two jobs costs throughput only if the engine has no time to make up for it.
                let spare = SPARE_TOKENS + model.rate * SPARE_DELAYS * delay + RATE_ERROR * latest;
                level - model.rate * TIMER_SLACK - self.saturation() * spare
            }
            None => level.min(latest) - LARGEST_STEP,
        };
        excess.max(0.0)
    }

    /// From 0, for an engine that often has no prefill to do, to 1 for one that always has.
    pub fn saturation(&self) -> f64 {
        ((self.busy_share - UNSATURATED) / (1.0 - UNSATURATED)).max(0.0)
    }

    /// The tokens of every job, however far it has got.
    pub fn total(&self) -> f64 {
        self.total
    }

    /// Adds a job, and gives the tokens ahead of it. Only the first job's progress is taken on the model's word, so
    /// that a wrong rate cannot confirm itself.
    pub fn push(&mut self, id: u64, tokens: f64, now: Seconds, model: Model) -> f64 {
        self.leak(now, model);
        let ahead = self.level.max(self.total - self.jobs.front().map_or(0.0, |first| first.tokens));
        let is_busy = self.level > 0.0 || !self.jobs.is_empty();
        self.busy_share += BUSY_GAIN * (f64::from(is_busy) - self.busy_share);
        self.jobs.push_back(Job { id, tokens });
        self.total += tokens;
        self.level += tokens;
        ahead
    }

    /// A job is known to be done. Those before it are then done too, or wait for something other than the GPU.
    pub fn finish(&mut self, id: u64, now: Seconds, model: Model) {
        self.leak(now, model);
        while let Some(done) = self.jobs.pop_front_if(|first| first.id <= id) {
            self.total -= done.tokens;
        }
        self.level = self.level.min(self.total);
    }

    /// A job has only just been done, so the engine has had no longer than its delay for those behind it.
    pub fn first_token(&mut self, id: u64, now: Seconds, model: Model) {
        let is_in_order = self.jobs.front().is_some_and(|first| first.id <= id);
        self.finish(id, now, model);
        if let Some(delay) = model.delay.filter(|_| is_in_order) {
            self.level = self.level.max(self.total - model.rate * (CAUTIOUS_DELAY + self.saturation()) * delay);
        }
    }

    pub fn cancel(&mut self, id: u64) {
        let position = self.jobs.binary_search_by_key(&id, |job| job.id);
        if let Some(job) = position.ok().and_then(|position| self.jobs.remove(position)) {
            self.total -= job.tokens;
            self.level = self.level.min(self.total);
        }
    }

    /// The engine had no queue once job `id` was sent, so at most one of the jobs up to it is still being prefilled.
    pub fn nothing_waited(&mut self, id: u64, now: Seconds, model: Model) {
        self.leak(now, model);
        let sent_before = self.jobs.range(..self.jobs.partition_point(|job| job.id <= id));
        let (sum, largest) = sent_before.fold((0.0, 0.0), |(sum, most), job| (sum + job.tokens, job.tokens.max(most)));
        self.level = self.level.min(self.total - sum + largest);
    }

    fn leak(&mut self, now: Seconds, model: Model) {
        self.level = self.level(now, model);
        self.at = self.at.max(now);
    }
}
