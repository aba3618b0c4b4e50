//! Adds up the usage that an answer reports, by its structure, so that nothing a client or a model writes can pass for it.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::json::{Object, Value};
use crate::observe::Usage;
use crate::request::Kind;

/// Choices and items past this many are counted with the last.
const MAX_CHOICES: usize = 1 << 16;

pub struct Meter {
    kind: Kind,
    /// The choices that share each prompt.
    samples: usize,
    /// The latest counts of each choice, or of each item of a batch.
    choices: SmallVec<[Usage; 1]>,
    /// The counts of the event that ends a stream with the sum of all choices.
    total: Option<Usage>,
    /// The events with tokens that have come since output was last counted.
    pub uncounted_events: u64,
}

impl Meter {
    pub fn new(kind: Kind, samples: usize) -> Self {
        Self { kind, samples: samples.max(1), choices: SmallVec::new(), total: None, uncounted_events: 0 }
    }

    pub fn usage(&self) -> Usage {
        let mut usage = self.total.unwrap_or_else(|| {
            let prompts = || self.choices.chunks(self.samples);
            Usage {
                prompt: sum(prompts().map(|samples| samples.iter().find_map(|it| it.prompt))),
                cached: sum(prompts().map(|samples| samples.iter().find_map(|it| it.cached))),
                output: sum(self.choices.iter().map(|it| it.output)),
            }
        });
        match self.kind {
            // These counts are of work done earlier, or never.
            Kind::Utility => usage = Usage::default(),
            // Anthropic's count of input leaves out what was cached.
            Kind::Messages => usage.prompt = usage.prompt.map(|tokens| tokens + usage.cached.unwrap_or(0)),
            _ => {}
        }
        usage
    }

    /// Takes in a whole answer or one event. Returns true for an event that holds the total and nothing else.
    pub fn read(&mut self, document: &Object) -> bool {
        let mut reported = document.get("usage").or_else(|| document.get("meta_info"));
        if let Some(wrapped) = document.get("response").or_else(|| document.get("message")) {
            wrapped.for_each_field(|name, value| reported = reported.or((name == "usage").then_some(value)));
        }
        let counts = reported.map(counts).unwrap_or_default();
        let choices = document.get("choices").and_then(Value::inside_array);
        let has_choice = choices.is_some_and(|rest| !rest.text().starts_with(b"]"));
        if counts.output.is_some() {
            self.uncounted_events = 0;
        } else if has_choice || document.get("delta").is_some() {
            self.uncounted_events += 1;
        }
        if counts == Usage::default() {
            return false;
        }
        if matches!(self.kind, Kind::Chat | Kind::Completion) && !has_choice {
            self.total = Some(counts);
            return true;
        }
        self.note(index(document), counts);
        false
    }

    /// Takes in SGLang's answer to a batch, which is a list of answers.
    pub fn read_batch(&mut self, list: &[u8]) {
        let Ok(wrapped) = Object::parse(Bytes::from([b"{\"items\":", list, b"}"].concat())) else { return };
        let Some(items) = wrapped.get("items") else { return };
        items.for_each_item(|item| {
            let mut reported = Usage::default();
            item.for_each_field(|name, value| {
                if name == "meta_info" {
                    reported = counts(value);
                }
            });
            self.choices.push(reported);
        });
    }

    fn note(&mut self, index: usize, counts: Usage) {
        let index = index.min(MAX_CHOICES);
        if self.choices.len() <= index {
            self.choices.resize(index + 1, Usage::default());
        }
        let known = self.choices[index];
        self.choices[index] = Usage {
            // Anthropic's last event may repeat the input as zero.
            prompt: counts.prompt.filter(|tokens| *tokens > 0 || counts.cached > Some(0)).or(known.prompt),
            cached: counts.cached.max(known.cached),
            output: counts.output.or(known.output),
        };
    }
}

/// The choice or item that an event's counts are of. Counts beside several choices are of them all.
fn index(document: &Object) -> usize {
    let Some(choices) = document.get("choices") else {
        let index = document.get("index").filter(|_| document.get("meta_info").is_some());
        return index.and_then(count).unwrap_or(0) as usize;
    };
    let (mut index, mut seen) = (0, 0);
    choices.for_each_item(|choice| {
        seen += 1;
        choice.for_each_field(|name, value| {
            if name == "index" {
                index = count(value).unwrap_or(0);
            }
        });
    });
    if seen == 1 { index as usize } else { 0 }
}

/// The counts in a `usage` or `meta_info` object, under any API's names.
fn counts(reported: Value) -> Usage {
    let mut usage = Usage::default();
    let (mut total, mut written_to_cache) = (None, 0);
    reported.for_each_field(|name, value| match name {
        "prompt_tokens" | "input_tokens" => usage.prompt = count(value),
        "completion_tokens" | "output_tokens" => usage.output = count(value),
        "cached_tokens" | "cache_read_input_tokens" => usage.cached = count(value).or(usage.cached),
        "prompt_tokens_details" | "input_tokens_details" => usage.cached = counts(value).cached.or(usage.cached),
        "cache_creation_input_tokens" => written_to_cache = count(value).unwrap_or(0),
        "total_tokens" => total = count(value),
        _ => {}
    });
    // A reranker gives only the total.
    let prompt = usage.prompt.or(total.filter(|_| usage.output.is_none()));
    Usage { prompt: prompt.map(|tokens| tokens + written_to_cache), ..usage }
}

fn count(value: Value) -> Option<u64> {
    str::from_utf8(value.text()).ok()?.parse::<u32>().ok().map(u64::from)
}

fn sum(counts: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    counts.flatten().reduce(|sum, count| sum + count)
}
