//! One rank of a continuous-batching engine. Each step gives every decoding request a token and spends a fixed
//! budget on prompts, in order of arrival. No I/O and no clock.

use std::collections::VecDeque;

use super::memory::Memory;
use super::profile::Profile;
use crate::clock::Seconds;
use crate::fleet::Reading;
use crate::request::Prompt;

pub struct Task<T> {
    pub owner: T,
    pub prompt: Prompt,
    /// Known once it is admitted.
    pub cached: u32,
    pub generated: u32,
    output: u32,
    to_prefill: u32,
}

impl<T> Task<T> {
    pub fn new(owner: T, prompt: Prompt, output: u32) -> Self {
        Self { owner, cached: 0, generated: 0, output: output.max(1), to_prefill: prompt.tokens, prompt }
    }

    /// For a request that has only this much to prefill, as when its cache comes from a prefill worker.
    pub fn with_work(self, to_prefill: u32) -> Self {
        Self { to_prefill, ..self }
    }

    pub fn is_done(&self) -> bool {
        self.generated == self.output
    }
}

pub struct Rank<T> {
    pub profile: Profile,
    memory: Memory,
    waiting: VecDeque<Task<T>>,
    /// Admitted, and part way through its prompt.
    prefilling: Option<Task<T>>,
    decoding: Vec<Task<T>>,
    steps: u64,
}

impl<T> Rank<T> {
    pub fn new(profile: Profile) -> Self {
        let memory = Memory::new(profile.cache_tokens);
        Self { profile, memory, waiting: VecDeque::new(), prefilling: None, decoding: Vec::new(), steps: 0 }
    }

    pub fn submit(&mut self, task: Task<T>) {
        self.waiting.push_back(task);
    }

    /// Starts a step and says how long it takes, or nothing if the rank is idle.
    pub fn start_step(&mut self) -> Option<Seconds> {
        let mut budget = self.profile.step_tokens;
        let mut prefill = 0.0;
        while budget > 0
            && let Some(mut task) = self.prefilling.take().or_else(|| self.admit())
        {
            let chunk = task.to_prefill.min(budget);
            prefill += self.profile.prefill_time(task.prompt.tokens - task.to_prefill, chunk);
            task.to_prefill -= chunk;
            budget -= chunk;
            match task.to_prefill {
                0 => self.decoding.push(task),
                _ => self.prefilling = Some(task),
            }
        }
        (self.running() > 0).then(|| prefill + self.profile.step_time(self.decoding.len() as f64, self.context()))
    }

    /// Ends the step. `emit` sees each task that has a new token, and returns false if nobody wants more.
    pub fn finish_step(&mut self, mut emit: impl FnMut(&Task<T>) -> bool) {
        self.steps += 1;
        self.memory.grow(self.decoding.len() as u64);
        self.decoding.retain_mut(|task| {
            task.generated += 1;
            let goes_on = emit(task) && !task.is_done();
            if !goes_on {
                self.memory.unpin(&task.prompt, task.generated);
            }
            goes_on
        });
    }

    /// Between two steps, takes at once as many as fit `within` this time and would only add a token to each answer.
    /// Gives the time that they take.
    pub fn coast(&mut self, within: Seconds) -> Seconds {
        let has_prefill = self.prefilling.is_some() || (!self.waiting.is_empty() && self.has_slot());
        let uneventful = self.decoding.iter().map(|task| task.output - task.generated - 1).min();
        let Some(uneventful) = uneventful.filter(|_| !has_prefill) else { return 0.0 };
        let requests = self.decoding.len() as f64;
        let context = self.context();
        let time_after = |steps: f64| self.profile.step_time(requests, context + requests * steps);
        let steps = uneventful.min((within / time_after(uneventful.into())) as u32);
        let time = f64::from(steps) * time_after((f64::from(steps) - 1.0) / 2.0);
        self.steps += u64::from(steps);
        self.memory.grow(u64::from(steps) * self.decoding.len() as u64);
        self.decoding.iter_mut().for_each(|task| task.generated += steps);
        time
    }

    pub fn reading(&self) -> Reading {
        let unstarted = self.waiting.iter().chain(&self.prefilling).map(|task| f64::from(task.to_prefill));
        Reading {
            running: self.running() as f64,
            waiting: self.waiting.len() as f64,
            waiting_tokens: Some(unstarted.sum()),
            kv_usage: self.memory.used() as f64 / self.profile.kv_tokens as f64,
            progress: Some(self.steps as f64),
        }
    }

    fn admit(&mut self) -> Option<Task<T>> {
        let has_slot = self.has_slot();
        let is_idle = self.running() == 0;
        let mut task = self.waiting.pop_front_if(|task| {
            is_idle || (has_slot && self.memory.used_with(&task.prompt) <= self.profile.kv_tokens)
        })?;
        task.cached = self.memory.pin(&task.prompt);
        task.to_prefill = task.to_prefill.saturating_sub(task.cached);
        Some(task)
    }

    fn has_slot(&self) -> bool {
        self.profile.max_running.is_none_or(|most| self.running() < most as usize)
    }

    /// The tokens of the requests that are decoding.
    fn context(&self) -> f64 {
        self.decoding.iter().map(|task| u64::from(task.prompt.tokens + task.generated)).sum::<u64>() as f64
    }

    fn running(&self) -> usize {
        self.decoding.len() + usize::from(self.prefilling.is_some())
    }
}
