//! A pool's requests and tokens, by tenant, model and tag.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use http::StatusCode;
use parking_lot::Mutex;

use super::summary::{Summary, Usage};
use crate::clock::Seconds;

/// Further tags are counted together, since each adds series to the metrics.
const MAX_TAGS: usize = 100;
/// What each new answer leaves of the weight of the earlier ones, in the figures behind estimates.
const MEMORY: f64 = 0.99;

/// Stands for a model that is not listed, or a tag past the limit, so that no client can add series.
static OTHER: LazyLock<Arc<str>> = LazyLock::new(|| "other".into());

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels {
    pub tenant: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    pub tag: Option<Arc<str>>,
}

#[derive(Clone, Default)]
pub struct Row {
    /// By route and status.
    pub requests: Vec<((&'static str, StatusCode), u64)>,
    /// Those that left this pool for a fallback, by cause.
    pub fallbacks: Vec<(&'static str, u64)>,
    pub reported: Tokens,
    pub estimated: Tokens,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tokens {
    pub prompt: u64,
    pub cached: u64,
    pub output: u64,
}

#[derive(Default)]
pub struct Ledger(Mutex<Books>);

#[derive(Default)]
struct Books {
    rows: HashMap<Labels, Row, foldhash::fast::RandomState>,
    tags: HashSet<Arc<str>>,
    /// The engine's count of prompt tokens, for each of ours.
    prompt: Ratio,
    /// Output tokens, for each second at a worker.
    output: Ratio,
}

/// A ratio of two sums, in which recent terms count most.
#[derive(Default)]
struct Ratio(f64, f64);

impl Labels {
    pub fn of(summary: &Summary) -> Self {
        let model = summary.model.as_ref().map(|name| if summary.is_model_listed { name } else { &*OTHER });
        Self { tenant: summary.tenant.clone(), model: model.cloned(), tag: summary.tag.clone() }
    }
}

impl Ledger {
    pub fn enter(&self, summary: &Summary) {
        let labels = Labels::of(summary);
        let books = &mut *self.0.lock();
        let Usage { prompt, cached, output } = summary.usage;
        if let Some(prompt) = prompt.filter(|_| !summary.is_usage_estimated) {
            books.prompt.add(prompt as f64, summary.estimated_tokens.into());
            books.output.add(output.unwrap_or(0) as f64, summary.duration - summary.queued);
        }
        let row = books.row(labels);
        increment(&mut row.requests, (summary.route, summary.status));
        let tokens = if summary.is_usage_estimated { &mut row.estimated } else { &mut row.reported };
        tokens.prompt += prompt.unwrap_or(0);
        tokens.cached += cached.unwrap_or(0);
        tokens.output += output.unwrap_or(0);
    }

    pub fn enter_fallback(&self, labels: Labels, cause: &'static str) {
        increment(&mut self.0.lock().row(labels).fallbacks, cause);
    }

    /// The engine's likely count for a prompt of this many tokens by our own.
    pub fn estimate_prompt(&self, tokens: u32) -> u64 {
        (f64::from(tokens) * self.0.lock().prompt.value().unwrap_or(1.0)).round() as u64
    }

    /// The tokens that a worker is likely to have generated for one request in this time.
    pub fn estimate_output(&self, time: Seconds) -> u64 {
        (time * self.0.lock().output.value().unwrap_or(0.0)).round() as u64
    }

    /// Gives the rows in order, and forgets those of tenants that are gone.
    pub fn rows(&self, is_tenant: impl Fn(&str) -> bool) -> Vec<(Labels, Row)> {
        let mut rows = {
            let rows = &mut self.0.lock().rows;
            rows.retain(|labels, _| labels.tenant.as_deref().is_none_or(&is_tenant));
            Vec::from_iter(rows.iter().map(|(labels, row)| (labels.clone(), row.clone())))
        };
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows
    }
}

impl Books {
    fn row(&mut self, mut labels: Labels) -> &mut Row {
        if let Some(tag) = labels.tag.as_mut().filter(|tag| !self.tags.contains(*tag)) {
            if self.tags.len() < MAX_TAGS {
                self.tags.insert(tag.clone());
            } else {
                *tag = OTHER.clone();
            }
        }
        self.rows.entry(labels).or_default()
    }
}

impl Ratio {
    fn add(&mut self, numerator: f64, denominator: f64) {
        *self = Self(MEMORY * self.0 + numerator, MEMORY * self.1 + denominator);
    }

    fn value(&self) -> Option<f64> {
        (self.1 > 0.0).then(|| self.0 / self.1)
    }
}

fn increment<K: PartialEq>(counts: &mut Vec<(K, u64)>, key: K) {
    match counts.iter_mut().find(|(known, _)| *known == key) {
        Some((_, count)) => *count += 1,
        None => counts.push((key, 1)),
    }
}
