//! A model that knows one answer to each prompt, served as each engine would, and a client's view of a stream.
//!
//! The prompt is a seed. A prefix that does not end between two of that answer's tokens is continued with nonsense.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Dialect;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const GENERATE: &str = "/generate";
const WORDS: [&str; 9] = [" a", " bb", " word", "é", "🙂", "\n", " ", "\"q\"", ":\n"];
pub const ANSWER_TOKENS: usize = 20;
const PROMPT_TOKENS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub dialect: Dialect,
    /// Its template trims the end of a last message.
    pub trims: bool,
    /// Its `/generate` sends only what is new.
    pub is_incremental: bool,
}

/// A greedy request for the answer of this seed.
pub fn request(path: &str, seed: u64) -> Value {
    let prompt = format!("{seed}:");
    match path {
        CHAT => json!({"stream": true, "messages": [{"role": "user", "content": prompt}], "temperature": 0}),
        COMPLETIONS => json!({"stream": true, "prompt": prompt, "temperature": 0}),
        _ => json!({"stream": true, "text": prompt, "sampling_params": {"temperature": 0}}),
    }
}

fn tokens(seed: u64) -> Vec<&'static str> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..ANSWER_TOKENS).map(|_| WORDS[random.usize(..WORDS.len())]))
}

impl Model {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, trims: false, is_incremental: false }
    }

    /// The seed, and the tokens of its answer that the prompt already has.
    fn read_prompt(&self, body: &Value) -> (u64, Option<usize>) {
        if let Some(ids) = body["prompt"].as_array().or(body["input_ids"].as_array()) {
            return (ids[0].as_u64().unwrap(), Some(ids.len() - PROMPT_TOKENS));
        }
        let prompt = [&body["messages"][0]["content"], &body["prompt"], &body["text"]].map(Value::as_str);
        let (seed, mut prefix) = prompt.into_iter().flatten().next().unwrap().split_once(':').unwrap();
        if let Some(last) = body["messages"][1]["content"].as_str() {
            assert_eq!(body["continue_final_message"], true);
            assert!(self.dialect != Dialect::Vllm || body["add_generation_prompt"] == false);
            prefix = if self.trims { last.trim_end() } else { last };
        }
        let tokens = tokens(seed.parse().unwrap());
        let known = (0..=tokens.len()).find(|count| tokens[..*count].concat() == prefix);
        // Trimming may have taken part of a token, which counts as lost.
        let trimmed = (1..=tokens.len()).find(|count| self.trims && tokens[..*count].concat().trim_end() == prefix);
        (seed.parse().unwrap(), known.or(trimmed.map(|count| count - 1)))
    }

    pub fn stream(&self, path: &str, body: &Value) -> String {
        let (seed, known) = self.read_prompt(body);
        let start = known.unwrap_or(0);
        let default = if path == COMPLETIONS && self.dialect != Dialect::LlamaCpp { 16 } else { 128 };
        let limit = body["max_tokens"].as_u64().or(body["sampling_params"]["max_new_tokens"].as_u64());
        let limit = limit.unwrap_or(default) as usize;
        assert!(limit > 0);
        let all = if known.is_some() { tokens(seed) } else { vec!["nonsense"] };
        let own = &all[start..all.len().min(start + limit)];
        let is_cut_short = own.len() == limit;
        let calls = if body["tools"].is_array() && !is_cut_short { &["{\"a\"", ":", "1}"][..] } else { &[] };
        let total = own.len() + calls.len() + usize::from(!is_cut_short);
        let reason = if is_cut_short { "length" } else { "stop" };
        let (id, prompt) = (format!("id-{}", fastrand::u64(..)), PROMPT_TOKENS + start);
        let usage = |n: usize| json!({"prompt_tokens": prompt, "completion_tokens": n, "total_tokens": prompt + n});
        let withheld = body["stop"].as_str().filter(|_| self.dialect == Dialect::Vllm).map_or(0, |stop| stop.len() - 1);

        let mut events = Vec::new();
        let mut push = |choice: Value, count: usize| {
            let mut event = json!({"id": id, "created": start, "choices": [choice]});
            if self.dialect == Dialect::LlamaCpp && body["timings_per_token"] == true && count > 0 {
                event["timings"] = json!({"cache_n": 1, "prompt_n": prompt - 1, "predicted_n": count});
            } else if body["stream_options"]["continuous_usage_stats"] == true {
                event["usage"] = usage(count);
            }
            events.push(event);
        };
        if path == CHAT {
            push(json!({"delta": {"role": "assistant", "content": ""}}), 0);
        }
        let mut sent = 0;
        for count in 1..=total {
            // Only vLLM has the last token and the reason in one event.
            let is_last = count == total && (self.dialect == Dialect::Vllm || !is_cut_short);
            let so_far = Vec::from_iter(own[..count.min(own.len())].concat().chars());
            let end = so_far.len().saturating_sub(if is_last || count > own.len() { 0 } else { withheld }).max(sent);
            let text = String::from_iter(&so_far[std::mem::replace(&mut sent, end)..end]);
            let mut choice = if path == CHAT { json!({"delta": {"content": text}}) } else { json!({"text": text}) };
            if let Some(part) = count.checked_sub(own.len() + 1).and_then(|at| calls.get(at)) {
                choice["delta"]["tool_calls"] = json!([{"index": 0, "function": {"arguments": part}}]);
            }
            if body["return_token_ids"] == true {
                choice["token_ids"] = json!([start + count]);
                choice["prompt_token_ids"] = json!((count == 1).then(|| vec![seed; prompt]));
            }
            choice["finish_reason"] = json!(is_last.then_some(reason));
            push(choice, count);
            if count == total && !is_last {
                push(json!({"finish_reason": reason}), count);
            }
        }
        if body["stream_options"]["include_usage"] == true {
            events.push(json!({"id": id, "created": start, "choices": [], "usage": usage(total)}));
        }
        if path == GENERATE {
            let event = |count: usize| {
                let from = if self.is_incremental { count - 1 } else { 0 };
                let mut meta = usage(count);
                meta["id"] = json!(id);
                meta["finish_reason"] = json!((count == total).then(|| json!({"type": reason})));
                let (text, ids) =
                    (own[from..count.min(own.len())].concat(), Vec::from_iter(start + from..start + count));
                json!({"text": text, "output_ids": ids, "meta_info": meta})
            };
            events = (1..=total).map(event).collect();
        }
        String::from_iter(events.iter().map(|event| format!("data: {event}\n\n"))) + "data: [DONE]\n\n"
    }

    /// What a client makes of a whole stream.
    pub fn read(&self, stream: &[u8]) -> Reading {
        let stream = std::str::from_utf8(stream).unwrap();
        let events = stream.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("not whole: {stream}"));
        let (mut reading, mut identities) = (Reading::default(), BTreeSet::new());
        for event in events.split_terminator("\n\n").filter(|event| !event.starts_with(':')) {
            let event: Value = event.strip_prefix("data: ").unwrap().parse().unwrap();
            let (choice, meta) = (&event["choices"][0], &event["meta_info"]);
            identities.insert(format!("{} {} {}", event["id"], event["created"], meta["id"]));
            if meta.is_object() && !self.is_incremental {
                assert!(event["text"].as_str().unwrap().starts_with(&reading.text), "{stream}");
                (reading.text, reading.ids) = Default::default();
            }
            let texts = [&choice["delta"]["content"], &choice["text"], &event["text"]];
            reading.text.extend(texts.into_iter().filter_map(Value::as_str));
            reading.ids.extend(event["output_ids"].as_array().into_iter().flatten().cloned());
            reading.call.extend(choice["delta"]["tool_calls"][0]["function"]["arguments"].as_str());
            reading.roles += usize::from(choice["delta"]["role"].is_string());
            let reasons = [&choice["finish_reason"], &meta["finish_reason"]["type"]];
            reading.reasons.extend(reasons.into_iter().filter_map(Value::as_str).map(String::from));
            let usage = if meta["finish_reason"].is_object() { meta } else { &event["usage"] };
            let counts = ["prompt_tokens", "completion_tokens", "total_tokens"].map(|name| usage[name].as_u64());
            reading.usages.extend(usage.is_object().then_some(counts));
            let has_timings = event["timings"].is_object() && choice["finish_reason"].is_null();
            assert!(!has_timings && choice["token_ids"].is_null(), "only the gateway asked for this: {event}");
        }
        assert_eq!(identities.len(), 1, "{stream}");
        reading
    }

    /// What the client would read if nothing broke.
    pub fn expected(&self, path: &str, body: &Value) -> Reading {
        self.read(self.stream(path, body).as_bytes())
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    text: String,
    ids: Vec<Value>,
    call: String,
    roles: usize,
    reasons: Vec<String>,
    usages: Vec<[Option<u64>; 3]>,
}
