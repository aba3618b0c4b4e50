//! A trainer's commands, by vLLM's names for them.

use http::StatusCode;
use serde_json::json;

use crate::engine::command::{Action, Call, Command, PauseMode};
use crate::engine::pages::Page;

pub fn call(Command { action, options, .. }: &Command) -> Call {
    let (target, empties_cache) = match (action, options.mode) {
        (Action::Flush, _) => ("/reset_prefix_cache", true),
        (Action::Pause, PauseMode::Abort) => ("/pause?mode=abort&clear_cache=true", true),
        (Action::Pause, PauseMode::Retract) => ("/pause?mode=keep&clear_cache=true", true),
        (Action::Pause, PauseMode::InPlace) => ("/pause?mode=keep&clear_cache=false", false),
        (Action::Continue, _) => ("/resume", false),
        (Action::Abort, _) => ("/abort_requests", false),
    };
    // An abort that names no request is for all.
    let body =
        if *action == Action::Abort && !options.abort_all { json!({"request_ids": [options.rid]}) } else { json!({}) };
    Call { target: target.into(), body: body.to_string(), empties_cache }
}

pub fn failure(answer: &Page) -> Option<&'static str> {
    if answer.status == StatusCode::NOT_FOUND {
        return Some("it lacks the route; start it with VLLM_SERVER_DEV_MODE=1, or upgrade it");
    }
    (answer.json()["success"] == false).then_some("requests still hold its cache")
}
