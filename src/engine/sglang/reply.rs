//! What SGLang's replies say: a failure within a good status, and the prompt's logprobs.

use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;

use crate::error::{PREFILL_ABORTED, Refusal};
use crate::json::{Edits, Object};
use crate::request::{Kind, Request};

/// Unlike `/health`, it generates nothing.
pub const VITALS_ROUTE: &str = "/ready";

/// The tokenizer manager and the scheduler each have their own words for a prompt that is too long.
pub const TOO_LONG: &[&str] =
    &["model's context length", "maximum context length", "exceeds the maximum allowed length"];

/// In the 500 that a leg answers if it is told to abort while the cache is being transferred.
pub const ABORTED_TRANSFER: &str = "Aborted by AbortReq";

/// The error status of a `/generate` event that reports an abort. An abort that was asked for has none.
pub fn abort_status(event: &Object) -> Option<StatusCode> {
    let meta = event.nested(event.get("meta_info")?)?;
    let code = meta.nested(meta.get("finish_reason")?)?.get("status_code")?.as_number()?;
    StatusCode::from_u16(code as u16).ok().filter(|status| status.as_u16() >= 400)
}

/// Before 0.5.13, `/generate` streams a client's mistake as an error with only a message. This adds the code that
/// later releases give it, if the stream starts with such an error.
pub fn code_mistake(stream: &[u8]) -> Option<Bytes> {
    let line_end = memchr::memchr(b'\n', stream)?;
    let event: Value = serde_json::from_slice(stream[..line_end].strip_prefix(b"data:")?).ok()?;
    let error = event["error"].as_object().filter(|error| error.len() == 1)?;
    let coded = serde_json::json!({"error": {"code": 400, "message": error.get("message")?}});
    Some([format!("data: {coded}").as_bytes(), &stream[line_end..]].concat().into())
}

/// The failure that a prefill reply with status 200 reports in its body, if any.
pub fn failure_within(reply: &[u8]) -> Option<Refusal> {
    // Most replies have neither word, and are not parsed at all.
    let mut quotes = memchr::memchr_iter(b'"', reply).map(|at| &reply[at..]);
    quotes.find(|rest| rest.starts_with(b"\"error\"") || rest.starts_with(b"\"abort\""))?;
    documents(reply).filter_map(|text| serde_json::from_slice::<Value>(text).ok()).find_map(|document| {
        let items = document.as_array().map_or(std::slice::from_ref(&document), Vec::as_slice);
        items.iter().find_map(|item| {
            let abort = Some(&item["meta_info"]["finish_reason"]).filter(|reason| reason["type"] == "abort");
            let error = [&item["error"], &item["response"]["error"]].into_iter().find(|error| !error.is_null());
            let choice = Some(&item["choices"][0]).filter(|choice| choice["finish_reason"] == "abort");
            let cause = error.or(abort).or(choice)?;
            let code =
                cause["code"].as_u64().or(cause["status_code"].as_u64()).filter(|code| (400..600).contains(code));
            let status =
                code.and_then(|code| StatusCode::from_u16(code as u16).ok()).unwrap_or(StatusCode::BAD_GATEWAY);
            let message = cause["message"].as_str().or(cause.as_str()).unwrap_or("Prefill was aborted.");
            let name = if error.is_none() && code.is_none() { PREFILL_ABORTED } else { "prefill_failed" };
            Some(Refusal::new(status, name, message))
        })
    })
}

/// The JSON in a reply: all of it, or each event's data.
fn documents(reply: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_whole = matches!(reply.trim_ascii_start().first(), Some(b'{' | b'['));
    let events = reply.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
    is_whole.then_some(reply).into_iter().chain(events.filter(move |_| !is_whole)).map(<[u8]>::trim_ascii)
}

/// The prompt's logprobs, which only prefill computes: for each item of a request, some fields of its `meta_info`.
pub struct PromptLogprobs(Vec<Vec<u8>>);

impl PromptLogprobs {
    pub fn are_wanted(request: &Request) -> bool {
        let asked = request.body.get("return_logprob").filter(|_| request.route.kind == Kind::Generate);
        asked.is_some_and(|asked| memchr::memmem::find(asked.text(), b"true").is_some())
    }

    pub fn from_reply(reply: &[u8]) -> Self {
        let mut by_item = Vec::new();
        for document in documents(reply) {
            map_items(document, |index, item| {
                by_item.resize(by_item.len().max(index + 1), Vec::new());
                by_item[index] = meta_fields(item, is_of_prompt)?;
                None
            });
        }
        Self(by_item)
    }

    /// Decode's whole answer, or some whole lines of its stream, with the logprobs added.
    pub fn merge(&self, text: &[u8], is_stream: bool) -> Bytes {
        let merge = |document: &[u8]| {
            map_items(document, |index, item| {
                let (own, added) = (meta_fields(item, |name| !is_of_prompt(name))?, self.0.get(index)?);
                let comma = if own.is_empty() || added.is_empty() { "" } else { "," };
                let mut edits = Edits::default();
                edits.set_text("meta_info", &[b"{", &own[..], comma.as_bytes(), added, b"}"].concat());
                Some(edits.joined(item))
            })
        };
        if !is_stream {
            return merge(text).into();
        }
        let lines = text.split_inclusive(|byte| *byte == b'\n').map(|line| match line.strip_prefix(b"data:") {
            Some(data) => [&b"data: "[..], &merge(data.trim_ascii()), &line[line.trim_ascii_end().len()..]].concat(),
            None => line.to_vec(),
        });
        lines.collect::<Vec<_>>().concat().into()
    }
}

/// Over a dozen names, by the layout that the client asked for.
fn is_of_prompt(name: &[u8]) -> bool {
    name.starts_with(b"input_")
}

/// Those of an answer's `meta_info` that are `wanted`, without the braces.
fn meta_fields(item: &Object, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
    let text = Edits::default().apply(&item.nested(item.get("meta_info")?)?, |name| !wanted(name)).concat();
    Some(text[1..text.len() - 1].trim_ascii().to_vec())
}

/// Rewrites each answer in `document`, which holds one or a list. What `rewrite` declines stays as it is.
fn map_items(document: &[u8], mut rewrite: impl FnMut(usize, &Object) -> Option<Vec<u8>>) -> Vec<u8> {
    // Wrapped, so that a list is read like any other field.
    let wrapper = Object::parse([br#"{"items":"#, document, b"}"].concat().into()).unwrap_or_default();
    let Some(list) = wrapper.get("items") else { return document.to_vec() };
    let mut items = Vec::new();
    list.for_each_item(|text| {
        let rewritten = wrapper.nested(text).and_then(|item| {
            // A batch's events say which prompt they are for.
            let index = item.get("index").and_then(|index| index.as_number()).map(|index| usize::from(index as u16));
            rewrite(index.unwrap_or(items.len()), &item)
        });
        items.push(rewritten.unwrap_or_else(|| text.text().to_vec()));
    });
    let items = items.join(&b',');
    if list.inside_array().is_some() { [b"[", &items[..], b"]"].concat() } else { items }
}
