//! `req`, as `on_request` sees it. What is absent is `()`, and setting something to `()` removes it.

use std::sync::Arc;

use parking_lot::Mutex;
use rhai::{Dynamic, INT, Module};

use super::signature::{Fallible, function, getter, or_unit, refuse};
use super::values::{is_cut, text, to_dynamic};
use crate::json;
use crate::policy::draft::Draft;

/// Copies are the same request, so that a script's own functions can edit it too.
#[derive(Clone)]
pub struct Incoming(pub Arc<Mutex<Draft>>);

/// Name, type, description and reader.
type Property = (&'static str, &'static str, &'static str, fn(&mut Draft) -> Dynamic);

const PROPERTIES: &[Property] = &[
    ("model", "?", "The model that is asked for.", |draft| text(draft.request.model.as_deref())),
    ("path", "string", "The path, such as `/v1/chat/completions`.", |draft| draft.path().into()),
    ("rank", "?", "The data-parallel rank that the client named.", |draft| or_unit(draft.request.rank)),
    ("stream", "bool", "Whether the answer is streamed.", |draft| draft.request.stream.into()),
    ("generates", "bool", "Whether the route generates tokens.", |draft| draft.request.route.generates().into()),
    ("tenant", "?", "The tenant whose key the client sent.", |draft| or_unit(draft.request.tenant.as_deref())),
    ("session", "?", "The id that the client gave its session.", |draft| text(draft.request.session().as_deref())),
    ("tokens", "int", "An estimate of the prompt's tokens.", |draft| INT::from(draft.tokens()).into()),
    ("max_tokens", "?", "The loosest limit on new tokens, or `()` if an engine could find none.", |draft| {
        or_unit(draft.request.output_limit().map(|limit| limit as INT))
    }),
    ("tag", "?", "Its tag in the log and the metrics.", |draft| or_unit(draft.request.tag.as_deref())),
    ("batch", "bool", "Whether it waits behind its tenant's other requests.", |draft| draft.request.is_batch.into()),
];

pub fn register(api: &mut Module) {
    api.set_custom_type::<Incoming>("Incoming");
    for (name, result, doc, read) in PROPERTIES {
        getter("Incoming", name, result, doc).set_into_module(api, move |req: &mut Incoming| read(&mut req.0.lock()));
    }
    function("header(req: Incoming, name: string) -> ?", "A request header, named in any case.")
        .set_into_module(api, |req: &mut Incoming, name: &str| text(req.0.lock().request.header(name).as_deref()));
    let doc = "A top-level field of the body. One of over 64 KiB gives the start of its text.";
    function("field(req: Incoming, name: string) -> ?", doc).set_into_module(api, |req: &mut Incoming, name: &str| {
        let draft = &mut *req.0.lock();
        let Some(value) = draft.request.body.get(name) else { return Dynamic::UNIT };
        let read = to_dynamic(value);
        if is_cut(value, &read) && !draft.cut_fields.iter().any(|cut| cut == name) {
            draft.cut_fields.push(name.into());
        }
        read
    });
    register_edits(api);
}

fn register_edits(api: &mut Module) {
    function("set_field(req: Incoming, name: string, value: ?) -> ()", "Sets a top-level field of the body.")
        .set_into_module(api, set_field);
    function("remove_field(req: Incoming, name: string) -> ()", "Removes a top-level field of the body.")
        .set_into_module(api, |req: &mut Incoming, name: &str| set_field(req, name, Dynamic::UNIT));
    function("set_header(req: Incoming, name: string, value: ?) -> ()", "Sets a header for the worker and for `pick`.")
        .set_into_module(api, set_header);
    function("remove_header(req: Incoming, name: string) -> ()", "Removes a header.")
        .set_into_module(api, |req: &mut Incoming, name: &str| set_header(req, name, Dynamic::UNIT));
    function("set$model(req: Incoming, model: ?) -> ()", "Asks for another model.")
        .set_into_module(api, |req: &mut Incoming, model: Dynamic| set_field(req, "model", model));
    function(
        "set$max_tokens(req: Incoming, limit: ?) -> ()",
        "Limits new tokens, under every name that the route has for that.",
    )
    .set_into_module(api, set_max_tokens);
    function("set$batch(req: Incoming, batch: bool) -> ()", "Has it wait behind its tenant's other requests.")
        .set_into_module(api, |req: &mut Incoming, is_batch: bool| req.0.lock().set_batch(is_batch));
    for name in ["tag", "set$tag"] {
        function(&format!("{name}(req: Incoming, tag: ?) -> ()"), "Tags it for the log, the metrics and `pick`.")
            .set_into_module(api, |req: &mut Incoming, tag: Dynamic| req.0.lock().set_tag(&tag.to_string()));
    }
}

fn set_field(req: &mut Incoming, name: &str, value: Dynamic) -> Fallible<()> {
    if value.is_unit() {
        return Ok(req.0.lock().set_field(name, None)?);
    }
    let json = serde_json::to_vec(&value).map_err(|_| "that value has no JSON form")?;
    if value.is_array() || value.is_map() {
        json::walk(&json, |_, _, _| {}).map_err(|_| "that value is nested too deep")?;
    }
    Ok(req.0.lock().set_field(name, Some(&json))?)
}

fn set_header(req: &mut Incoming, name: &str, value: Dynamic) -> Fallible<()> {
    let value = (!value.is_unit()).then(|| value.to_string());
    Ok(req.0.lock().set_header(name, value.as_deref())?)
}

fn set_max_tokens(req: &mut Incoming, limit: Dynamic) -> Fallible<()> {
    let limit = match limit.as_int().or_else(|_| limit.as_float().map(|float| float as INT)) {
        Ok(limit @ 1..) => Some(limit as u64),
        _ if limit.is_unit() => None,
        _ => return Err("`max_tokens` is a number from 1 up, or `()`".into()),
    };
    req.0.lock().set_output_limit(limit).map_err(refuse)
}
