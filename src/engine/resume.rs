//! What it takes to have an engine go on with an answer that another worker began.

use serde_json::{Map, Value, json};

use crate::config::Engine;
use crate::fleet::Worker;
use crate::json::{self, Edits, Object};
use crate::request::{Kind, Request};

/// With one of these set, the next token depends on more than the text so far, or the answer has parts besides it.
const OBSTACLES: &[&str] = &[
    // Grammars start again at their root.
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
    "functions",
    // These keep a state, or tell the answer from the prompt.
    "presence_penalty",
    "frequency_penalty",
    "dry_multiplier",
    "mirostat",
    "bad_words",
    "stop_regex",
    "repetition_detection",
    "thinking_token_budget",
    "logits_processors",
    "custom_logit_processor",
    "session_params",
    // These change how the prompt is put together.
    "echo",
    "suffix",
    "prompt_embeds",
    "input_embeds",
    "truncate_prompt_tokens",
    "continue_final_message",
    // These add to the answer.
    "return_logprob",
    "return_token_ids",
    "return_prompt_text",
    "return_hidden_states",
    "return_routed_experts",
    "return_progress",
];
const LIMITS: [&str; 4] = ["max_completion_tokens", "n_predict", "max_tokens", "max_new_tokens"];
const MINIMUMS: [&str; 2] = ["min_tokens", "min_new_tokens"];
/// Each stop string is compared with the answer's end at each point that it could go on from.
const MAX_STOP_BYTES: usize = 4096;

/// The kinds of server that differ in how they count tokens and continue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Vllm,
    Sglang,
    LlamaCpp,
    Unknown,
}

/// What a request that can be continued asks of its answer.
#[derive(Clone)]
pub struct Terms {
    pub kind: Kind,
    /// The most tokens, if the request says.
    limit: Option<u64>,
    /// Whether it has a limit of `null` or below zero, by which some servers drop their default.
    lifts_limit: bool,
    pub stops: Vec<String>,
    includes_stop: bool,
    pub wants_usage: bool,
    pub wants_running_usage: bool,
    pub wants_timings: bool,
    pub is_greedy: bool,
    /// Whether a grammar makes the answer a tool call, so that it can only start over.
    pub forces_call: bool,
    pub has_prompt_ids: bool,
}

/// The part of an answer that a worker is to go on from.
pub struct Prefix<'a> {
    pub text: &'a str,
    /// The name of its field, and its text.
    pub reasoning: Option<(&'static str, &'a str)>,
    pub tokens: u64,
    /// The answer's ids, where the worker is to go by them.
    pub ids: Option<&'a [u64]>,
    /// The prompt's, if a worker has told them.
    pub prompt_ids: &'a [u64],
}

impl Dialect {
    pub fn of(worker: &Worker) -> Self {
        match worker.engine {
            Engine::Vllm => Self::Vllm,
            Engine::Sglang => Self::Sglang,
            Engine::Openai if worker.models.iter().any(|model| model.card["owned_by"] == "llamacpp") => Self::LlamaCpp,
            Engine::Openai => Self::Unknown,
        }
    }

    /// An unknown server may answer a chat that ends in the assistant's words with a new message.
    pub fn continues(self, kind: Kind) -> bool {
        match self {
            Self::Sglang => true,
            Self::Vllm | Self::LlamaCpp => kind != Kind::Generate,
            Self::Unknown => kind == Kind::Completion,
        }
    }

    /// Whether the prefix goes through the chat template, which may trim it. SGLang appends it afterwards.
    pub fn may_trim(self, kind: Kind) -> bool {
        kind == Kind::Chat && self != Self::Sglang
    }

    /// Whether an event's ids may include part of a character that its text lacks.
    pub fn splits_characters(self) -> bool {
        self == Self::Sglang
    }

    /// The characters by which the text trails the tokens. vLLM keeps back as many as could begin a stop string.
    pub fn withheld_chars(self, terms: &Terms) -> usize {
        let longest = terms.stops.iter().map(|stop| stop.chars().count() - 1).max();
        longest.filter(|_| self == Self::Vllm && !terms.includes_stop).unwrap_or(0)
    }

    /// The edits that have each event count the tokens so far, and a chat's last message go on if it `is_continued`.
    pub fn edits(self, request: &Request, is_continued: bool) -> Edits {
        let mut edits = Edits::default();
        let kind = request.route.kind;
        match self {
            Self::Vllm | Self::Sglang if kind != Kind::Generate => {
                let mut options = object(&request.body, "stream_options");
                options.insert("include_usage".into(), true.into());
                options.insert("continuous_usage_stats".into(), true.into());
                edits.set("stream_options", options);
            }
            Self::LlamaCpp => edits.set("timings_per_token", true),
            Self::Vllm | Self::Sglang | Self::Unknown => {}
        }
        if self.is_asked_for_ids(kind) {
            edits.set("return_token_ids", true);
        }
        if is_continued && kind == Kind::Chat {
            edits.set("continue_final_message", true);
            if self != Self::Sglang {
                edits.set("add_generation_prompt", false);
            }
        }
        edits
    }

    pub fn is_asked_for_ids(self, kind: Kind) -> bool {
        self == Self::Vllm && kind == Kind::Completion
    }
}

impl Terms {
    /// `None` if no worker could go on with the request's answer faithfully.
    pub fn of(request: &Request) -> Option<Self> {
        let (body, kind) = (&request.body, request.route.kind);
        let is_one_stream = request.stream && request.batch_size.is_none() && !request.samples_several();
        let nested = body.get("sampling_params").filter(|_| kind == Kind::Generate).map(|params| body.nested(params));
        let sampling = match &nested {
            Some(params) => params.as_ref()?,
            None => body,
        };
        if !is_one_stream || has_obstacle(body) || has_obstacle(sampling) {
            return None;
        }
        let has_prompt_ids = match kind {
            Kind::Chat if is_plain_chat(body) => false,
            Kind::Completion => body.get("prompt")?.inside_array().is_some(),
            Kind::Generate => body.get("input_ids").or(body.get("text"))?.inside_array().is_some(),
            Kind::Chat | Kind::Responses | Kind::Messages | Kind::Pooling | Kind::Utility => return None,
        };
        let is_true = |fields: &Object, name| fields.get(name).is_some_and(json::Value::is_true);
        let is_greedy = sampling.get("temperature").and_then(json::Value::as_number) == Some(0.0);
        // A seed promises an answer that another worker, whose generator starts anew, would not give.
        if !is_greedy && sampling.get("seed").or(sampling.get("sampling_seed")).is_some() {
            return None;
        }
        let mut stops = Vec::new();
        if let Some(stop) = sampling.get("stop") {
            if stop.text().len() > MAX_STOP_BYTES {
                return None;
            }
            stop.for_each_item(|stop| stops.extend(stop.as_str().filter(|it| !it.is_empty()).map(String::from)));
        }
        let limit = LIMITS.iter().find_map(|name| sampling.get(name)?.as_number());
        let has_null_limit = limit.is_none() && sampling.fields().any(|(name, _)| name == b"max_new_tokens");
        let options = match body.get("stream_options") {
            Some(options) => body.nested(options)?,
            None => Object::default(),
        };
        let choice = body.get("tool_choice").map(json::Value::as_str);
        Some(Self {
            kind,
            limit: limit.filter(|limit| *limit >= 0.0).map(|limit| limit as u64),
            lifts_limit: has_null_limit || limit.is_some_and(|limit| limit < 0.0),
            stops,
            includes_stop: is_true(body, "include_stop_str_in_output"),
            wants_usage: is_true(&options, "include_usage"),
            wants_running_usage: is_true(&options, "include_usage") && is_true(&options, "continuous_usage_stats"),
            wants_timings: is_true(body, "timings_per_token"),
            is_greedy,
            forces_call: choice.is_some_and(|choice| !matches!(choice.as_deref(), Some("auto" | "none"))),
            has_prompt_ids,
        })
    }

    /// Whether it is known how such a server would answer the request, so that another can go on with it.
    pub fn suit(&self, dialect: Dialect) -> bool {
        dialect.continues(self.kind) && (dialect != Dialect::Unknown || self.limit.is_some())
    }

    /// The most tokens that the answer may have, which is the server's default if the request does not say.
    pub fn limit(&self, dialect: Dialect) -> Option<u64> {
        let default = match (self.kind, dialect) {
            (Kind::Completion, Dialect::Vllm | Dialect::Sglang) => Some(16),
            (Kind::Generate, _) => Some(128),
            _ => None,
        };
        self.limit.or(default.filter(|_| !self.lifts_limit))
    }
}

fn has_obstacle(fields: &Object) -> bool {
    let is_off = |value: json::Value| {
        matches!(value.text(), b"false" | b"\"\"" | b"[]" | b"{}") || value.as_number() == Some(0.0)
    };
    let is_not_one = |name| fields.get(name).is_some_and(|value| value.as_number() != Some(1.0));
    // A count of 0 still asks for the chosen token's.
    let has_logprobs = |name| fields.get(name).is_some_and(|value| value.text() != b"false");
    OBSTACLES.iter().any(|name| fields.get(name).is_some_and(|value| !is_off(value)))
        || ["repetition_penalty", "repeat_penalty"].into_iter().any(is_not_one)
        || ["logprobs", "prompt_logprobs", "n_probs"].into_iter().any(has_logprobs)
        || object(fields, "response_format").get("type").is_some_and(|kind| kind != "text")
}

/// Whether the answer is a new message of the assistant's, after messages that the template renders.
fn is_plain_chat(body: &Object) -> bool {
    let mut last = None;
    if let Some(messages) = body.get("messages").filter(|messages| messages.inside_array().is_some()) {
        messages.for_each_item(|message| last = Some(message));
    }
    let Some(last) = last.and_then(|last| body.nested(last)) else { return false };
    last.get("role").and_then(json::Value::as_str).is_some_and(|role| role != "assistant")
        && body.get("add_generation_prompt").is_none_or(json::Value::is_true)
        && body.get("input_ids").is_none()
}

fn object(body: &Object, name: &str) -> Map<String, Value> {
    body.get(name).and_then(|value| serde_json::from_slice(value.text()).ok()).unwrap_or_default()
}

/// The body that asks for what follows `prefix`, in an answer of at most `limit` tokens in all.
pub fn continuation(request: &Request, prefix: &Prefix, limit: Option<u64>) -> Option<Vec<u8>> {
    let (body, kind) = (&request.body, request.route.kind);
    let mut edits = Edits::default();
    let (text_field, ids_field) = if kind == Kind::Generate { ("text", "input_ids") } else { ("prompt", "prompt") };
    match prefix.ids {
        _ if kind == Kind::Chat => {
            let mut message = json!({"role": "assistant", "content": prefix.text});
            if let Some((field, reasoning)) = prefix.reasoning {
                message[field] = reasoning.into();
            }
            let earlier = body.get("messages")?.text().strip_suffix(b"]")?;
            edits.set_text("messages", &[earlier, b",", message.to_string().as_bytes(), b"]"].concat());
        }
        Some(ids) => {
            let prompt = match prefix.prompt_ids {
                [] => serde_json::from_slice(body.get(ids_field)?.text()).ok()?,
                told => told.to_vec(),
            };
            edits.set(ids_field, [&prompt, ids].concat());
        }
        None => edits.set(text_field, body.get(text_field)?.as_str()?.into_owned() + prefix.text),
    }

    let left = limit.map(|limit| limit - prefix.tokens);
    let lowered = |minimum: f64| (minimum as u64).saturating_sub(prefix.tokens);
    if kind == Kind::Generate {
        let mut params = object(body, "sampling_params");
        params.insert("max_new_tokens".into(), left.into());
        if let Some(minimum) = params.get("min_new_tokens").and_then(Value::as_f64) {
            params.insert("min_new_tokens".into(), lowered(minimum).into());
        }
        edits.set("sampling_params", params);
        return Some(edits.joined(body));
    }
    if let Some(left) = left {
        for name in LIMITS.into_iter().filter(|name| *name == "max_tokens" || body.get(name).is_some()) {
            edits.set(name, left);
        }
    }
    for name in MINIMUMS {
        if let Some(minimum) = body.get(name).and_then(json::Value::as_number) {
            edits.set(name, lowered(minimum));
        }
    }
    Some(edits.joined(body))
}
