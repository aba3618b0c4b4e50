//! `req`, as scripts see it. What is absent is `()`.

use std::sync::Arc;

use rhai::{Dynamic, INT, Module};

use super::signature::{Fallible, function, getter, number, or_unit};
use super::types::{Chosen, Targets};
use super::values::{text, to_dynamic};
use crate::config::Role;
use crate::fleet::Target;
use crate::json::Value;
use crate::policy::context::PickContext;
use crate::policy::facts::REQUEST_FACTS;

#[derive(Clone)]
pub struct Req(pub Arc<PickContext>);

/// Name, type, description and reader. What is always a number is in `facts`.
type Property = (&'static str, &'static str, &'static str, fn(&PickContext) -> Dynamic);

const PROPERTIES: &[Property] = &[
    ("model", "?", "The model that the client named.", |context| text(context.request().model.as_deref())),
    ("path", "string", "The route, such as `/v1/chat/completions`.", |context| context.request().route.path.into()),
    ("rank", "?", "The data-parallel rank that the client named.", |context| or_unit(context.request().rank)),
    ("prefill_rank", "?", "That rank, wrapped round to the prefill workers' ranks.", |context| {
        or_unit(prefill_rank(context))
    }),
    ("stream", "bool", "Whether the answer is streamed.", |context| context.request().stream.into()),
    ("tenant", "?", "The tenant whose key the client sent.", |context| or_unit(context.request().tenant.as_deref())),
    ("max_tokens", "?", "The client's limit on new tokens.", |context| {
        or_unit(context.request().max_tokens().map(|limit| limit as INT))
    }),
    ("session", "?", "`x-session-id`, `session_id`, `prompt_cache_key`, or an agent's own header.", |context| {
        let session = context.request().session();
        context.note_trait(&session);
        text(session.as_deref())
    }),
    ("tag", "?", "What `on_request` has tagged it with.", |context| {
        context.note_trait(&context.request().tag);
        or_unit(context.request().tag.as_deref())
    }),
    ("batch", "bool", "Whether `on_request` has marked it as batch traffic.", |context| {
        context.request().is_batch.into()
    }),
    ("prefill", "?", "For the decode leg, the target that prefills it.", prefill_target),
    ("leg", "?", "`\"prefill\"` or `\"decode\"`, where the two are apart.", |context| {
        or_unit((context.leg != Role::Regular).then(|| context.leg.name()))
    }),
];

pub fn register(api: &mut Module) {
    api.set_custom_type::<Req>("Request");
    for (name, result, doc, read) in PROPERTIES {
        getter("Request", name, result, doc).set_into_module(api, move |req: &mut Req| read(&req.0));
    }
    for fact in REQUEST_FACTS {
        getter("Request", fact.name, if fact.whole { "int" } else { "float" }, fact.doc)
            .set_into_module(api, |req: &mut Req| number(fact.read(&req.0), fact.whole));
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
    let doc = "If it waits, it goes before all of a higher class. The class is 0 unless it is set.";
    function("set_class(req: Request, class: float) -> ()", doc)
        .set_into_module(api, |req: &mut Req, class: f64| req.0.effects.lock().class = class);
    function("set_class(req: Request, class: int) -> ()", doc)
        .set_into_module(api, |req: &mut Req, class: INT| req.0.effects.lock().class = class as f64);
    let doc = "Its tenant's share of a full fleet, in place of the config's. `()` changes nothing.";
    function("set_share(req: Request, share: ?) -> ()", doc).set_into_module(
        api,
        |req: &mut Req, share: Dynamic| -> Fallible<()> {
            req.0.effects.lock().share = match share.as_float().or_else(|_| share.as_int().map(|int| int as f64)) {
                Ok(share) if share > 0.0 && share.is_finite() => Some(share),
                _ if share.is_unit() => None,
                _ => return Err("a share is a number above 0".into()),
            };
            Ok(())
        },
    );
}

/// The choice for the leg before, or `()`.
pub fn prefill_target(context: &PickContext) -> Dynamic {
    let chosen = context.prefill.clone().map(|(context, position)| Chosen { context, position });
    chosen.map_or(Dynamic::UNIT, Dynamic::from)
}

fn prefill_rank(context: &PickContext) -> Option<INT> {
    let named = context.request().rank?;
    let ranks = context.targets.iter().filter(|target| target.worker.role == Role::Prefill).map(Target::rank);
    let (low, high) = (ranks.clone().min()?, ranks.max()?);
    Some(low + (named - low).rem_euclid(high - low + 1))
}
