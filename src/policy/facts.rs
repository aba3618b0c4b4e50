//! The numbers that a script can read of a target. Each is also a column on `targets`.

use std::sync::Arc;

use super::PickContext;
use crate::fleet::{Load, Loads, Target};

pub struct Fact {
    pub name: &'static str,
    pub doc: &'static str,
    /// Whether a single target gives it as an integer.
    pub whole: bool,
    pub read: fn(&PickContext, &[Target]) -> Arc<[f64]>,
}

/// A script that names none of these has no prompt read for it.
pub const PROMPT_FACTS: &[&str] = &[
    "tokens",
    "shared_tokens",
    "shared_uses",
    "cached_tokens",
    "uncached_tokens",
    "queued_tokens",
    "held_tokens",
    "active_tokens",
];

pub static FACTS: &[Fact] = &[
    Fact {
        name: "rank",
        doc: "The data-parallel rank by which clients name it.",
        whole: true,
        read: |_, targets| targets.iter().map(|target| target.rank() as f64).collect(),
    },
    Fact {
        name: "weight",
        doc: "Its worker's `weight` in the config.",
        whole: false,
        read: |_, targets| targets.iter().map(|target| target.worker.config.weight.unwrap_or(1.0)).collect(),
    },
    Fact {
        name: "inflight",
        doc: "Requests that it is serving, from this gateway or from elsewhere.",
        whole: true,
        read: inflight,
    },
    Fact {
        name: "waiting",
        doc: "Requests in its engine's own queue, at the last health check.",
        whole: true,
        read: |context, targets| loads(context, targets, |_, load| load.reading.waiting),
    },
    Fact {
        name: "queued_tokens",
        doc: "Prompt tokens that it has still to prefill.",
        whole: true,
        read: |context, targets| loads(context, targets, |loads, load| loads.queued_tokens(load, context.now)),
    },
    Fact {
        name: "outside_tokens",
        doc: "Prefill that its engine had queued for other clients than this gateway, at the last health check.",
        whole: true,
        read: |context, targets| loads(context, targets, |_, load| load.outside.tokens),
    },
    Fact {
        name: "held_tokens",
        doc: "Prefill of the requests ahead in the queue for which `min_by` or `max_by` last chose it.",
        whole: true,
        read: |context, targets| loads(context, targets, |_, load| load.held_tokens),
    },
    Fact {
        name: "active_tokens",
        doc: "Prompt tokens of the requests that it is serving for this gateway and its replicas.",
        whole: true,
        read: |context, targets| loads(context, targets, |_, load| load.active_tokens),
    },
    Fact {
        name: "cached_tokens",
        doc: "Leading tokens of this prompt that it should have cached.",
        whole: true,
        read: |context, targets| cached(context, targets, |cached| cached),
    },
    Fact {
        name: "uncached_tokens",
        doc: "Tokens of this prompt that it would have to prefill.",
        whole: true,
        read: |context, targets| {
            let tokens = f64::from(context.request().prompt().tokens);
            cached(context, targets, |cached| tokens - cached)
        },
    },
    Fact {
        name: "kv_tokens",
        doc: "Tokens that its KV cache holds.",
        whole: true,
        read: |_, targets| targets.iter().map(|target| target.worker.kv_tokens as f64).collect(),
    },
    Fact {
        name: "kv_usage",
        doc: "The part of its KV cache in use, from 0 to 1, at the last health check.",
        whole: false,
        read: |context, targets| loads(context, targets, |_, load| load.reading.kv_usage),
    },
    Fact {
        name: "prefill_rate",
        doc: "Prompt tokens that it prefills in a second, as learned from its answers.",
        whole: false,
        read: |context, targets| loads(context, targets, Loads::rate),
    },
    Fact {
        name: "turn",
        doc: "This gateway's place among its replicas for it, from 0 to 2. Always 0 without replicas.",
        whole: true,
        read: |context, targets| loads(context, targets, |_, load| load.turn.into()),
    },
];

pub fn inflight(context: &PickContext, targets: &[Target]) -> Arc<[f64]> {
    loads(context, targets, |_, load| load.requests())
}

fn loads(context: &PickContext, targets: &[Target], read: impl Fn(&Loads, &Load) -> f64) -> Arc<[f64]> {
    let loads = context.fleet.loads.lock();
    targets.iter().map(|target| read(&loads, &loads.slots[target.slot])).collect()
}

fn cached(context: &PickContext, targets: &[Target], read: impl Fn(f64) -> f64) -> Arc<[f64]> {
    let matched = context.matched();
    targets.iter().map(|target| read(matched.cached_tokens(target.slot).into())).collect()
}
