//! One rank of a continuous-batching engine. Each step gives every decoding request a token and spends a fixed
//! budget on prompts, in order of arrival. No I/O and no clock.

use std::collections::VecDeque;

use super::hardware::Hardware;
use super::memory::Memory;
use crate::clock::Seconds;
use crate::fleet::Reading;
use crate::request::Prompt;

/// A step reads the weights once. It costs as much again for this many requests, or for this many tokens of context.
const REQUESTS_PER_STEP_COST: f64 = 120.0;
const CONTEXT_PER_STEP_COST: f64 = 400_000.0;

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

    /// For a request whose cache comes from a prefill worker.
    pub fn transferred(self) -> Self {
        Self { to_prefill: 0, ..self }
    }

    pub fn is_done(&self) -> bool {
        self.generated == self.output
    }
}

pub struct Rank<T> {
    hardware: Hardware,
    memory: Memory,
    waiting: VecDeque<Task<T>>,
    /// Admitted, and part way through its prompt.
    prefilling: Option<Task<T>>,
    decoding: Vec<Task<T>>,
    steps: u64,
}

impl<T> Rank<T> {
    pub fn new(hardware: Hardware) -> Self {
        let memory = Memory::new(hardware.kv_tokens);
        Self { hardware, memory, waiting: VecDeque::new(), prefilling: None, decoding: Vec::new(), steps: 0 }
    }

    pub fn submit(&mut self, task: Task<T>) {
        self.waiting.push_back(task);
    }

    /// Starts a step and says how long it takes, or nothing if the rank is idle.
    pub fn start_step(&mut self) -> Option<Seconds> {
        let Hardware { step_tokens, step_ms, prefill_per_s, slowdown, .. } = self.hardware;
        let mut budget = step_tokens;
        while budget > 0
            && let Some(mut task) = self.prefilling.take().or_else(|| self.admit())
        {
            let chunk = task.to_prefill.min(budget);
            task.to_prefill -= chunk;
            budget -= chunk;
            match task.to_prefill {
                0 => self.decoding.push(task),
                _ => self.prefilling = Some(task),
            }
        }
        let context: u64 = self.decoding.iter().map(|task| u64::from(task.prompt.tokens + task.generated)).sum();
        let batch = self.decoding.len() as f64 / REQUESTS_PER_STEP_COST + context as f64 / CONTEXT_PER_STEP_COST;
        let prefill = f64::from(step_tokens - budget) / f64::from(prefill_per_s);
        (self.running() > 0).then(|| slowdown * (prefill + f64::from(step_ms) / 1e3 * (1.0 + batch)))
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

    pub fn reading(&self) -> Reading {
        let unstarted = self.waiting.iter().chain(&self.prefilling).map(|task| f64::from(task.to_prefill));
        Reading {
            running: self.running() as f64,
            waiting: self.waiting.len() as f64,
            waiting_tokens: Some(unstarted.sum()),
            kv_usage: self.memory.used() as f64 / self.hardware.kv_tokens as f64,
            progress: Some(self.steps as f64),
        }
    }

    fn admit(&mut self) -> Option<Task<T>> {
        let has_slot = self.hardware.max_running.is_none_or(|most| self.running() < most as usize);
        let is_idle = self.running() == 0;
        let mut task =
            self.waiting.pop_front_if(|task| is_idle || (has_slot && self.memory.has_room_for(&task.prompt)))?;
        task.cached = self.memory.pin(&task.prompt);
        task.to_prefill = task.to_prefill.saturating_sub(task.cached);
        Some(task)
    }

    fn running(&self) -> usize {
        self.decoding.len() + usize::from(self.prefilling.is_some())
    }
}
