//! One rank of a continuous-batching engine. Each step gives every decoding request a token and spends a fixed
//! budget on prompts, in order of arrival. No I/O and no clock.

use std::collections::VecDeque;

use crate::clock::Seconds;
use crate::fleet::{PrefixIndex, Reading};
use crate::request::Prompt;

const CHUNK_TOKENS: u32 = 4096;
/// A step reads the weights once, and then costs a little for each request and each token of its context.
const STEP: Seconds = 0.012;
const PER_REQUEST: Seconds = 100e-6;
const PER_CONTEXT_TOKEN: Seconds = 30e-9;

#[derive(Clone, Copy, clap::Args)]
pub struct Hardware {
    /// Tokens that each rank's KV cache holds.
    #[arg(long, value_name = "N", default_value_t = 1_500_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub kv_tokens: u64,
    /// Prompt tokens that each rank prefills in a second.
    #[arg(long, value_name = "N", default_value_t = 12_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub prefill_per_s: u32,
}

pub struct Task<T> {
    pub owner: T,
    pub prompt: Prompt,
    /// Known once it is admitted.
    pub cached: u32,
    pub generated: u32,
    pub is_transferred: bool,
    output: u32,
    to_prefill: u32,
}

impl<T> Task<T> {
    pub fn new(owner: T, prompt: Prompt, output: u32) -> Self {
        Self {
            owner,
            cached: 0,
            generated: 0,
            is_transferred: false,
            output: output.max(1),
            to_prefill: prompt.tokens,
            prompt,
        }
    }

    /// For a request whose cache comes from a prefill worker.
    pub fn transferred(self) -> Self {
        Self { to_prefill: 0, is_transferred: true, ..self }
    }

    pub fn is_done(&self) -> bool {
        self.generated == self.output
    }

    fn context(&self) -> u64 {
        u64::from(self.prompt.tokens) + u64::from(self.generated)
    }
}

pub struct Rank<T> {
    hardware: Hardware,
    cache: PrefixIndex,
    waiting: VecDeque<Task<T>>,
    /// Admitted, and part way through its prompt.
    prefilling: Option<Task<T>>,
    decoding: Vec<Task<T>>,
}

impl<T> Rank<T> {
    pub fn new(hardware: Hardware) -> Self {
        let mut cache = PrefixIndex::default();
        cache.resize(0, hardware.kv_tokens, usize::MAX);
        Self { hardware, cache, waiting: VecDeque::new(), prefilling: None, decoding: Vec::new() }
    }

    pub fn submit(&mut self, task: Task<T>) {
        self.waiting.push_back(task);
    }

    /// Starts a step and says how long it takes, or nothing if the rank is idle.
    pub fn start_step(&mut self) -> Option<Seconds> {
        let mut budget = CHUNK_TOKENS;
        while budget > 0
            && let Some(mut task) = self.prefilling.take().or_else(|| self.admit())
        {
            let chunk = task.to_prefill.min(budget);
            (task.to_prefill, budget) = (task.to_prefill - chunk, budget - chunk);
            match task.to_prefill {
                0 => self.decoding.push(task),
                _ => self.prefilling = Some(task),
            }
        }
        let prefill = f64::from(CHUNK_TOKENS - budget) / f64::from(self.hardware.prefill_per_s);
        let decode = self.decoding.iter().map(|task| PER_REQUEST + task.context() as f64 * PER_CONTEXT_TOKEN);
        (self.running() > 0).then(|| STEP + prefill + decode.sum::<f64>())
    }

    /// Ends the step. `emit` sees each task that has a new token, and says whether anyone still wants more.
    pub fn finish_step(&mut self, mut emit: impl FnMut(&mut Task<T>) -> bool) {
        self.decoding.retain_mut(|task| {
            task.generated += 1;
            emit(task) && !task.is_done()
        });
    }

    pub fn reading(&self) -> Reading {
        let unstarted = self.waiting.iter().chain(&self.prefilling).map(|task| f64::from(task.to_prefill));
        Reading {
            running: self.running() as f64,
            waiting: self.waiting.len() as f64,
            waiting_tokens: Some(unstarted.sum()),
            kv_usage: self.used_tokens() as f64 / self.hardware.kv_tokens as f64,
            progress: Some(self.used_tokens() as f64),
        }
    }

    fn admit(&mut self) -> Option<Task<T>> {
        let needed = self.waiting.front()?.context();
        if self.running() > 0 && self.used_tokens() + needed > self.hardware.kv_tokens {
            return None;
        }
        let mut task = self.waiting.pop_front()?;
        task.cached = self.cache.find(&task.prompt.blocks).cached_tokens(0);
        task.to_prefill = task.to_prefill.saturating_sub(task.cached);
        self.cache.insert(0, &task.prompt.blocks);
        Some(task)
    }

    fn running(&self) -> usize {
        self.decoding.len() + usize::from(self.prefilling.is_some())
    }

    fn used_tokens(&self) -> u64 {
        self.decoding.iter().chain(&self.prefilling).map(Task::context).sum()
    }
}
