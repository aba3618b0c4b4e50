//! The numbers that a script can read of a request and of a target. An entry here is all that a fact needs in order to
//! be in the script API, the editor definitions, the lint, `explain` and the cases of `test`.

use std::sync::Arc;

use super::context::PickContext;
use crate::fleet::{Facts, History, Target};

/// What it takes to know a fact. A script pays only for the most that any of its facts needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    Nothing,
    /// Each request's prompt is hashed.
    Prompts,
    /// Each session is followed from turn to turn as well.
    Sessions,
}

pub struct Fact<Read> {
    pub name: &'static str,
    pub doc: &'static str,
    /// Whether a script gets it as an integer.
    pub whole: bool,
    pub needs: Needs,
    read: Read,
}

pub type RequestFact = Fact<fn(&PickContext) -> f64>;
/// Each is also a column on `targets`.
pub type TargetFact = Fact<fn(&PickContext, &[Target]) -> Arc<[f64]>>;

impl<Read> Fact<Read> {
    const fn count(name: &'static str, doc: &'static str, read: Read) -> Self {
        Self { name, doc, whole: true, needs: Needs::Nothing, read }
    }

    const fn float(name: &'static str, doc: &'static str, read: Read) -> Self {
        Self { name, doc, whole: false, needs: Needs::Nothing, read }
    }

    const fn of_prompts(name: &'static str, doc: &'static str, read: Read) -> Self {
        Self { name, doc, whole: true, needs: Needs::Prompts, read }
    }

    const fn of_sessions(name: &'static str, doc: &'static str, read: Read) -> Self {
        Self { name, doc, whole: true, needs: Needs::Sessions, read }
    }
}

impl RequestFact {
    pub fn read(&self, context: &PickContext) -> f64 {
        let stated = context.conditions.stated.as_ref().and_then(|stated| stated.request.get(self.name));
        stated.copied().unwrap_or_else(|| (self.read)(context))
    }
}

impl TargetFact {
    pub fn read(&self, context: &PickContext, targets: &[Target]) -> Arc<[f64]> {
        let values = (self.read)(context, targets);
        let Some(stated) = &context.conditions.stated else { return values };
        let value = |(target, read): (&Target, &f64)| *stated.targets[target.slot].get(self.name).unwrap_or(read);
        targets.iter().zip(&*values).map(value).collect()
    }
}

pub static REQUEST_FACTS: &[RequestFact] = &[
    Fact::count("attempt", "1, then 2 and up for retries.", |context| context.routing.attempt.into()),
    Fact::of_prompts("tokens", "An estimate of the prompt's tokens.", |context| {
        let tokens = context.request().prompt().tokens;
        context.note_trait(tokens.checked_ilog2());
        tokens.into()
    }),
    Fact::of_prompts("shared_tokens", "Leading tokens that many prompts share, such as a system prompt.", |context| {
        context.matched().shared_tokens.into()
    }),
    Fact::of_prompts(
        "shared_uses",
        "Prompts that have used those since they last spread to another target.",
        |context| context.matched().shared_uses.into(),
    ),
    Fact {
        whole: false,
        ..Fact::of_sessions(
            "return_rate",
            "The share of prompts of its kind that continue an earlier turn.",
            |context| context.session().map_or(0.0, |session| session.return_rate),
        )
    },
    Fact::of_sessions("session_turns", "The turns that its session has had before it.", |context| {
        history(context, |history| history.turns.into())
    }),
    Fact::of_sessions("session_tokens", "The prompt and answer of its session's last turn.", |context| {
        history(context, |history| history.tokens.into())
    }),
    Fact::of_sessions("session_output_tokens", "The answers of all its session's turns so far.", |context| {
        history(context, |history| history.output_tokens as f64)
    }),
    Fact::of_sessions("session_age_ms", "Milliseconds since its session's first turn.", |context| {
        history(context, |history| (context.now - history.started) * 1e3)
    }),
    Fact::of_sessions(
        "session_idle_ms",
        "Milliseconds from the end of its session's last turn to its arrival.",
        |context| history(context, |history| (context.routing.arrived - history.ended).max(0.0) * 1e3),
    ),
    Fact::count("waited_ms", "Milliseconds since it arrived.", |context| {
        context.effects.lock().read_clock = true;
        (context.now - context.routing.arrived) * 1e3
    }),
    Fact::count("waited_tokens", "Tokens that a target could have prefilled since it arrived.", |context| {
        context.effects.lock().read_clock = true;
        context.fleet.work_clock(context.now) - context.routing.arrival_tokens
    }),
    Fact::count(
        "arrival_tokens",
        "When it arrived, on a clock that counts the tokens a target could prefill.",
        |context| context.routing.arrival_tokens,
    ),
    Fact::count("gap_tokens", "How long after the pool's previous request it arrived, on that clock.", |context| {
        context.routing.gap_tokens.min(1e15)
    }),
    Fact::count("queue_length", "Requests in the pool's queue, itself included once it waits.", |context| {
        context.effects.lock().read_clock = true;
        context.conditions.queue_length as f64
    }),
    Fact::count("tenant_inflight", "Requests that the pool is serving for its tenant.", |context| {
        context.request().tenant.as_ref().map_or(0, |tenant| context.fleet.tenant_inflight(tenant)).into()
    }),
];

pub static TARGET_FACTS: &[TargetFact] = &[
    Fact::count("rank", "The data-parallel rank by which clients name it.", |_, targets| {
        targets.iter().map(|target| target.rank() as f64).collect()
    }),
    Fact::float("weight", "Its worker's `weight` in the config.", |_, targets| {
        targets.iter().map(|target| target.worker.config.weight.unwrap_or(1.0)).collect()
    }),
    Fact::float(
        "speed",
        "How quickly it answers: 1 as its pool does, 0.5 if it takes twice as long.",
        |context, targets| load(context, targets, |facts| facts.speed()),
    ),
    Fact::count("inflight", "Requests that it is serving, from this gateway or from elsewhere.", inflight),
    Fact::count("waiting", "Requests in its engine's own queue, at the last health check.", |context, targets| {
        load(context, targets, |facts| facts.reading().waiting)
    }),
    Fact::of_prompts("queued_tokens", "Prompt tokens that it has still to prefill.", |context, targets| {
        context.effects.lock().read_estimate = true;
        load(context, targets, |facts| match context.conditions.doubt {
            Some(doubt) if doubt.covers(facts.slot()) => facts.excess_tokens(),
            _ => facts.queued_tokens(),
        })
    }),
    Fact::of_prompts(
        "excess_tokens",
        "Those that it is known not to need in order to stay busy.",
        |context, targets| load(context, targets, |facts| facts.excess_tokens()),
    ),
    Fact::count(
        "outside_tokens",
        "Prefill that its engine had queued for other clients than this gateway, at the last health check.",
        |context, targets| load(context, targets, |facts| facts.outside_tokens()),
    ),
    Fact::of_prompts(
        "held_tokens",
        "Prefill of the requests ahead in the queue for which `min_by` or `max_by` last chose it.",
        |context, targets| {
            let held = context.conditions.held_tokens.as_deref().map_or(&[][..], Vec::as_slice);
            targets.iter().map(|target| held.get(target.slot).copied().unwrap_or(0.0)).collect()
        },
    ),
    Fact::of_prompts(
        "active_tokens",
        "Prompt tokens of the requests that it is serving for this gateway and its replicas.",
        |context, targets| load(context, targets, |facts| facts.active_tokens()),
    ),
    Fact::of_prompts(
        "cached_tokens",
        "Leading tokens of this prompt that it should have cached.",
        |context, targets| cached(context, targets, |cached| cached),
    ),
    Fact::of_prompts("uncached_tokens", "Tokens of this prompt that it would have to prefill.", |context, targets| {
        let tokens = f64::from(context.request().prompt().tokens);
        cached(context, targets, |cached| tokens - cached)
    }),
    Fact::of_sessions("live_tokens", "The contexts of its sessions, running or expected back.", |context, targets| {
        load(context, targets, |facts| facts.live_tokens())
    }),
    Fact::of_sessions(
        "room_tokens",
        "What would be left of its cache with this request's session in it.",
        |context, targets| {
            let room = context.fleet.room(targets, context.session(), context.now);
            context.effects.lock().lacks_room = room.iter().all(|room| *room < 0.0);
            room
        },
    ),
    Fact::count("kv_tokens", "Tokens that its KV cache holds.", |_, targets| {
        targets.iter().map(|target| target.worker.kv_tokens as f64).collect()
    }),
    Fact::float(
        "kv_usage",
        "The part of its KV cache in use, from 0 to 1, at the last health check.",
        |context, targets| load(context, targets, |facts| facts.reading().kv_usage),
    ),
    Fact::float("prefill_rate", "Prompt tokens that it prefills in a second, as learned.", |context, targets| {
        load(context, targets, |facts| facts.prefill_rate())
    }),
    Fact::float("decode_rate", "Output tokens a second for one request, at its recent best.", |context, targets| {
        load(context, targets, |facts| facts.decode_rate())
    }),
    Fact::float("saturation", "From 0 to 1: how nearly always it has prefill waiting.", |context, targets| {
        load(context, targets, |facts| facts.saturation())
    }),
    Fact::count("turn", "This gateway's place among its replicas for it, from 0 to 2.", |context, targets| {
        load(context, targets, |facts| facts.turn().into())
    }),
];

/// What a property of this name needs.
pub fn needs(name: &str) -> Needs {
    let request = REQUEST_FACTS.iter().map(|fact| (fact.name, fact.needs));
    let mut all = request.chain(TARGET_FACTS.iter().map(|fact| (fact.name, fact.needs)));
    all.find(|(known, _)| *known == name).map_or(Needs::Nothing, |(_, needs)| needs)
}

/// 0 for a session's first turn.
fn history(context: &PickContext, read: impl Fn(History) -> f64) -> f64 {
    context.session().filter(|session| session.history.turns > 0).map_or(0.0, |session| read(session.history))
}

pub fn inflight(context: &PickContext, targets: &[Target]) -> Arc<[f64]> {
    load(context, targets, |facts| facts.requests())
}

fn load(context: &PickContext, targets: &[Target], read: impl Fn(Facts) -> f64) -> Arc<[f64]> {
    context.fleet.column(targets, context.now, read)
}

fn cached(context: &PickContext, targets: &[Target], read: impl Fn(f64) -> f64) -> Arc<[f64]> {
    let matched = context.matched();
    targets.iter().map(|target| read(matched.cached_tokens(target.slot).into())).collect()
}
