//! vLLM's two ways to hand a prompt's cache from prefill to decode.

use bytes::Bytes;
use serde_json::json;

use crate::config::Connector;
use crate::fleet::Target;
use crate::json::{Edits, Object};
use crate::request::route::{CHAT_BATCH, TOKENS};
use crate::request::{Kind, Request};

const TRANSFER: &str = "kv_transfer_params";

pub fn can_split(connector: Connector, request: &Request) -> bool {
    let is_set = |key| request.body.get(key).is_some_and(|value| value.text() != b"false");
    // A NIXL reply locates only the first prompt's cache. Embedded prompts come on top of those in `prompt`.
    let has_several_prompts = || request.batch_size.is_some_and(|size| size != 1) || is_set("prompt_embeds");
    // The first two need one server's memory. For the third, decode would ignore the cache.
    let needs_one_worker = ["previous_response_id", "background", "prompt_logprobs"].into_iter().any(is_set);
    let is_unsplit_route = request.route == CHAT_BATCH || request.route == TOKENS;
    !(needs_one_worker || is_unsplit_route || (connector == Connector::Nixl && has_several_prompts()))
}

/// Prefill goes first, and its reply says where the cache is.
pub fn nixl(request: &Request, prefill: &mut Edits) {
    stop_after_prefill(request, prefill);
    prefill.set_text(TRANSFER, br#"{"do_remote_decode":true,"do_remote_prefill":false}"#);
}

/// Copies the transfer parameters from a NIXL prefill reply, and says whether it had any.
pub fn relay(reply: Bytes, decode: &mut Edits) -> bool {
    let reply = Object::parse(reply).unwrap_or_default();
    let Some(params) = reply.get(TRANSFER) else { return false };
    decode.set_text(TRANSFER, params.text());
    true
}

/// Both legs go together, and meet by an id of ours.
pub fn mooncake(request: &Request, target: &Target, prefill: &mut Edits, decode: &mut Edits) {
    stop_after_prefill(request, prefill);
    // Prefill keeps its cache only if it stops on the length limit.
    prefill.remove("stop");
    prefill.remove("stop_token_ids");
    if request.route.kind == Kind::Messages {
        prefill.remove("stop_sequences");
        // This route has no `ignore_eos`.
        prefill.set("min_tokens", 1);
    } else {
        prefill.set("ignore_eos", true);
    }
    let id = format!("xfer-{:032x}", fastrand::u128(..));
    prefill.set(TRANSFER, json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": id}));
    let worker = &target.worker;
    let params = json!({
        "do_remote_decode": false,
        "do_remote_prefill": true,
        "transfer_id": id,
        "remote_engine_id": worker.engine_ids.get(usize::from(target.local)),
        "remote_bootstrap_addr": format!("http://{}:{}", worker.config.url.host(), worker.bootstrap_port),
    });
    decode.set(TRANSFER, params);
}

fn stop_after_prefill(request: &Request, prefill: &mut Edits) {
    prefill.set("stream", false);
    prefill.remove("stream_options");
    prefill.remove("min_tokens");
    if request.route.kind == Kind::Responses {
        prefill.set("max_output_tokens", 1);
        // Nobody learns this leg's id, so a stored copy would only take up room.
        prefill.set("store", false);
    } else {
        prefill.set("max_tokens", 1);
    }
    if request.body.get("max_completion_tokens").is_some() {
        prefill.set("max_completion_tokens", 1);
    }
}

/// Every route that runs the model has a `cache_salt`.
pub fn takes_salt(request: &Request) -> bool {
    request.route.kind != Kind::Utility
}
