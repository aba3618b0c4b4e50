//! `req`, as scripts see it. What is absent is `()`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rhai::{Dynamic, INT, Module};

use super::{Targets, function, getter, or_unit};
use crate::config::Role;
use crate::fleet::Target;
use crate::json::Value;
use crate::policy::PickContext;
use crate::policy::sandbox::{self, MAX_STRING};

#[derive(Clone)]
pub struct Req(pub Arc<PickContext>);

/// Name, type, description and reader.
type Property = (&'static str, &'static str, &'static str, fn(&PickContext) -> Dynamic);

const PROPERTIES: &[Property] = &[
    ("model", "?", "The model that the client named.", |q| text(q.request().model.as_deref())),
    ("path", "string", "The route, such as `/v1/chat/completions`.", |q| q.request().route.path.into()),
    ("rank", "?", "The data-parallel rank that the client named.", |q| or_unit(q.request().rank)),
    ("prefill_rank", "?", "That rank, wrapped round to the prefill workers' ranks.", |q| or_unit(prefill_rank(q))),
    ("stream", "bool", "Whether the answer is streamed.", |q| q.request().stream.into()),
    ("tenant", "?", "The tenant whose key the client sent.", |q| or_unit(q.request().tenant.as_deref())),
    ("attempt", "int", "1, then 2 and up for retries.", |q| INT::from(q.routing.attempt).into()),
    ("tokens", "int", "An estimate of the prompt's tokens.", |q| {
        q.note_trait(q.request().prompt().tokens.checked_ilog2());
        INT::from(q.request().prompt().tokens).into()
    }),
    ("shared_tokens", "int", "Leading tokens that many prompts share, such as a system prompt.", |q| {
        INT::from(q.matched().shared_tokens).into()
    }),
    ("shared_uses", "int", "Prompts that have used those since they last spread to another target.", |q| {
        INT::from(q.matched().shared_uses).into()
    }),
    ("max_tokens", "?", "The client's limit on new tokens.", |q| {
        or_unit(q.request().max_tokens().map(|limit| limit as INT))
    }),
    ("session", "?", "Header `x-session-id`, else field `session_id`, else `prompt_cache_key`.", |q| {
        let session = q.request().session();
        q.note_trait(&session);
        text(session.as_deref())
    }),
    ("leg", "?", "`\"prefill\"` or `\"decode\"`, where the two are apart.", |q| {
        or_unit((q.leg != Role::Regular).then(|| q.leg.name()))
    }),
    ("waited_ms", "int", "Milliseconds since it arrived.", |q| (((q.now - q.routing.arrived) * 1e3) as INT).into()),
    ("waited_tokens", "int", "Tokens that a target could have prefilled since it arrived.", |q| {
        ((q.fleet.loads.lock().work_clock(q.now) - q.routing.arrival_tokens) as INT).into()
    }),
    ("arrival_tokens", "int", "When it arrived, on a clock that counts the tokens a target could prefill.", |q| {
        (q.routing.arrival_tokens as INT).into()
    }),
    ("gap_tokens", "int", "How long after the pool's previous request it arrived, on that clock.", |q| {
        (q.routing.gap_tokens.min(1e15) as INT).into()
    }),
    ("queue_length", "int", "Requests in the pool's queue, itself included once it waits.", |q| {
        (q.fleet.waiting.load(Ordering::Relaxed) as INT).into()
    }),
    ("tenant_inflight", "int", "Requests that the pool is serving for its tenant.", |q| {
        INT::from(q.request().tenant.as_ref().map_or(0, |tenant| q.fleet.loads.lock().tenant_inflight(tenant))).into()
    }),
];

pub fn register(api: &mut Module) {
    api.set_custom_type::<Req>("Request");
    for (name, result, doc, read) in PROPERTIES {
        getter("Request", name, result, doc).set_into_module(api, move |req: &mut Req| read(&req.0));
    }
    getter("Request", "decoders", "Targets", "The targets that could decode it, for the prefill leg to look at.")
        .set_into_module(api, |req: &mut Req| Targets {
            context: req.0.clone(),
            members: req.0.decoders.clone().unwrap_or_default(),
        });
    function("header(req: Request, name: string) -> ?", "A request header, named in any case.").set_into_module(
        api,
        |req: &mut Req, name: &str| {
            let value = req.0.request().header(name);
            req.0.note_trait(&value);
            text(value.as_deref())
        },
    );
    let doc = "A top-level field of the body. One of over 64 KiB gives the start of its text.";
    function("field(req: Request, name: string) -> ?", doc).set_into_module(api, |req: &mut Req, name: &str| {
        let value = req.0.request().body.get(name);
        req.0.note_trait(value.map(Value::text));
        or_unit(value.map(to_dynamic))
    });
}

/// Cut to what a script may hold, so that a client cannot make it fail.
fn text(text: Option<&str>) -> Dynamic {
    or_unit(text.map(|text| &text[..text.floor_char_boundary(MAX_STRING)]))
}

fn prefill_rank(context: &PickContext) -> Option<INT> {
    let named = context.request().rank?;
    let ranks = context.targets.iter().filter(|target| target.worker.role == Role::Prefill).map(Target::rank);
    let (low, high) = (ranks.clone().min()?, ranks.max()?);
    Some(low + (named - low).rem_euclid(high - low + 1))
}

fn to_dynamic(value: Value) -> Dynamic {
    let start = &value.text()[..value.text().len().min(MAX_STRING)];
    let parsed = || {
        serde_json::from_slice(start).ok().filter(sandbox::can_hold).or_else(|| value.as_number().map(Dynamic::from))
    };
    let string = value.as_str().map(|string| text(Some(&string)));
    string.or_else(parsed).unwrap_or_else(|| text(Some(&String::from_utf8_lossy(start))))
}
