//! One event of a chat, a completion or a generation: what it says, and the places where a worker's own show.

use serde_json::{Value, json};

use crate::request::Kind;

const REASONING: [&str; 2] = ["reasoning_content", "reasoning"];

pub struct Event {
    kind: Kind,
    /// An object.
    data: Value,
    is_edited: bool,
}

/// Tokens so far, as far as an event tells them.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub prompt: Option<u64>,
    pub cached: Option<u64>,
    pub output: Option<u64>,
    pub reasoning: Option<u64>,
}

impl Event {
    pub fn parse(kind: Kind, data: &[u8]) -> Option<Self> {
        let data = serde_json::from_slice(data).ok().filter(Value::is_object)?;
        Some(Self { kind, data, is_edited: false })
    }

    /// `None` if the event is still as the worker sent it.
    pub fn edited(&self) -> Option<String> {
        self.is_edited.then(|| format!("data: {}\n\n", self.data))
    }

    fn choice(&self) -> &Value {
        &self.data["choices"][0]
    }

    pub fn text(&self) -> &str {
        self.data.pointer(self.text_path()).and_then(Value::as_str).unwrap_or_default()
    }

    fn text_path(&self) -> &'static str {
        match self.kind {
            Kind::Chat => "/choices/0/delta/content",
            Kind::Generate => "/text",
            _ => "/choices/0/text",
        }
    }

    /// The name of the field, and its text.
    pub fn reasoning(&self) -> Option<(&'static str, &str)> {
        let delta = &self.choice()["delta"];
        REASONING.into_iter().find_map(|name| Some((name, delta[name].as_str().filter(|text| !text.is_empty())?)))
    }

    pub fn has_role(&self) -> bool {
        self.choice()["delta"]["role"].is_string()
    }

    pub fn has_tool_call(&self) -> bool {
        self.choice()["delta"]["tool_calls"][0].is_object()
    }

    /// Whether it adds something to the answer that no continuation could carry, such as audio or a second choice.
    pub fn has_unknown_part(&self) -> bool {
        let is_known = |name: &str| matches!(name, "role" | "content" | "tool_calls") || REASONING.contains(&name);
        let mut delta = self.choice()["delta"].as_object().into_iter().flatten();
        let is_misshapen = |value: &Value| !(value.is_string() || value.is_null());
        delta.any(|(name, value)| !is_known(name) && !value.is_null() && value != "")
            || self.data.pointer(self.text_path()).is_some_and(is_misshapen)
            || (self.kind == Kind::Completion && !self.choice()["delta"].is_null())
            || self.data["choices"][1].is_object()
            || self.choice()["index"].as_u64() > Some(0)
    }

    pub fn is_finish(&self) -> bool {
        !(self.choice()["finish_reason"].is_null() && self.data["meta_info"]["finish_reason"].is_null())
    }

    /// vLLM ends its streams so when it is shut down.
    pub fn is_abort(&self) -> bool {
        matches!(self.choice()["finish_reason"].as_str(), Some("abort" | "error"))
    }

    pub fn may_be_error(&self) -> bool {
        !self.data["error"].is_null() || self.data["meta_info"]["finish_reason"]["type"] == "abort"
    }

    /// Whether it has usage and no choice, as the last event does.
    pub fn is_usage(&self) -> bool {
        self.choice().is_null() && self.data["usage"].is_object()
    }

    pub fn ids(&self) -> Option<Vec<u64>> {
        numbers(if self.kind == Kind::Generate { &self.data["output_ids"] } else { &self.choice()["token_ids"] })
    }

    pub fn prompt_ids(&self) -> Option<Vec<u64>> {
        numbers(&self.choice()["prompt_token_ids"])
    }

    pub fn counts(&self) -> Counts {
        let (usage, timings) = (&self.data[self.usage_field()], &self.data["timings"]);
        let count = |value: &Value| value.as_u64().filter(|count| *count <= u32::MAX.into());
        if !usage.is_object() {
            let cached = count(&timings["cache_n"]);
            let prompt = count(&timings["prompt_n"]).zip(cached).map(|(computed, cached)| computed + cached);
            return Counts { prompt, cached, output: count(&timings["predicted_n"]), reasoning: None };
        }
        Counts {
            prompt: count(&usage["prompt_tokens"]),
            cached: count(&usage["prompt_tokens_details"]["cached_tokens"]).or(count(&usage["cached_tokens"])),
            output: count(&usage["completion_tokens"]),
            reasoning: count(&usage["completion_tokens_details"]["reasoning_tokens"])
                .or(count(&usage["reasoning_tokens"])),
        }
    }

    fn usage_field(&self) -> &'static str {
        if self.kind == Kind::Generate { "meta_info" } else { "usage" }
    }

    /// The fields that are the same in every event of an answer.
    pub fn identity(&self) -> Value {
        let source = if self.kind == Kind::Generate { &self.data["meta_info"] } else { &self.data };
        let names = ["id", "object", "created", "model"].into_iter();
        names.filter_map(|name| Some((name, source.get(name)?.clone()))).collect()
    }

    pub fn set_identity(&mut self, identity: &Value) {
        let parent = if self.kind == Kind::Generate { "/meta_info" } else { "" };
        for (name, value) in identity.as_object().into_iter().flatten() {
            self.replace(&format!("{parent}/{name}"), value.clone());
        }
    }

    pub fn set_text(&mut self, text: &str) {
        if text != self.text() {
            self.replace(self.text_path(), text.into());
        }
    }

    pub fn set_ids(&mut self, ids: &[u64]) {
        self.replace("/output_ids", ids.into());
    }

    /// Replaces the counts that its usage has.
    pub fn set_counts(&mut self, counts: Counts) {
        for (path, count) in [
            ("prompt_tokens", counts.prompt),
            ("completion_tokens", counts.output),
            ("total_tokens", counts.prompt.zip(counts.output).map(|(prompt, output)| prompt + output)),
            ("cached_tokens", counts.cached),
            ("prompt_tokens_details/cached_tokens", counts.cached),
            ("reasoning_tokens", counts.reasoning),
            ("completion_tokens_details/reasoning_tokens", counts.reasoning),
        ] {
            if let Some(count) = count {
                self.replace(&format!("/{}/{path}", self.usage_field()), count.into());
            }
        }
    }

    /// Removes the field `name` of the object at the JSON pointer `parent`.
    pub fn remove(&mut self, parent: &str, name: &str) {
        let fields = self.data.pointer_mut(parent).and_then(Value::as_object_mut);
        self.is_edited |= fields.and_then(|fields| fields.remove(name)).is_some();
    }

    fn replace(&mut self, path: &str, value: Value) {
        if let Some(place) = self.data.pointer_mut(path) {
            *place = value;
            self.is_edited = true;
        }
    }
}

/// The events that end an answer at its limit, with its usage if there are `counts`.
pub fn ending(kind: Kind, identity: &Value, counts: Option<Counts>) -> String {
    let mut event = identity.clone();
    event["choices"] = match kind {
        Kind::Chat => json!([{"index": 0, "delta": {}, "finish_reason": "length"}]),
        _ => json!([{"index": 0, "text": "", "logprobs": null, "finish_reason": "length"}]),
    };
    let mut events = format!("data: {event}\n\n");
    if let Some(Counts { prompt: Some(prompt), output: Some(output), .. }) = counts {
        event["choices"] = json!([]);
        event["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output});
        events += &format!("data: {event}\n\n");
    }
    events + "data: [DONE]\n\n"
}

fn numbers(list: &Value) -> Option<Vec<u64>> {
    list.as_array()?.iter().map(Value::as_u64).collect()
}
