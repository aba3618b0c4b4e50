//! Asks a worker for the usage of a stream whose client has not.

use serde_json::{Map, Value};

use crate::config::Engine;
use crate::json::Edits;
use crate::request::{Kind, Request};

const OPTIONS: &str = "stream_options";

/// The usage in a stream that only the gateway has asked for.
#[derive(Clone, Copy, Default)]
pub struct Unasked {
    /// The field in the events that have choices.
    pub running: bool,
    /// The last event, which has no choice.
    pub total: bool,
}

/// SGLang and vLLM are also asked to count in every event, so that a stream which is cancelled has told its usage.
pub fn ask(request: &Request, engine: Engine, edits: &mut Edits) -> Unasked {
    if !request.stream || !matches!(request.route.kind, Kind::Chat | Kind::Completion) {
        return Unasked::default();
    }
    let counts_as_it_goes = match engine {
        Engine::Sglang | Engine::Vllm => true,
        Engine::Openai => false,
    };
    let Some(stated) = request.body.get(OPTIONS) else {
        let options: &[u8] = match counts_as_it_goes {
            true => br#"{"include_usage":true,"continuous_usage_stats":true}"#,
            false => br#"{"include_usage":true}"#,
        };
        edits.set_text(OPTIONS, options);
        return Unasked { running: true, total: true };
    };
    // The worker has its own words for options that are malformed.
    let Some(stated) = request.body.nested(stated) else { return Unasked::default() };
    let Ok(mut options) = serde_json::from_slice::<Map<String, Value>>(stated.text()) else {
        return Unasked::default();
    };
    let lacks = |name| !stated.get(name).is_some_and(crate::json::Value::is_true);
    let total = lacks("include_usage");
    let running = lacks("continuous_usage_stats") && (total || counts_as_it_goes);
    if total || running {
        options.insert("include_usage".into(), true.into());
        options.extend(counts_as_it_goes.then(|| ("continuous_usage_stats".into(), true.into())));
        edits.set(OPTIONS, options);
    }
    Unasked { running, total }
}
