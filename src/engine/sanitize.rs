//! The fields and headers with which a client could steer an engine's internals. One list serves every engine, as
//! each ignores the others' names and a worker may be other than it claims.

use http::HeaderName;

use crate::error::Refusal;
use crate::json::{Edits, MAX_FIELDS, Object};
use crate::request::route::TOKENS;
use crate::request::{RANK_HEADER, Request};

pub fn strips_field(name: &[u8], trusted: bool) -> bool {
    match name {
        b"routed_dp_rank"
        | b"data_parallel_rank"
        | b"disagg_prefill_dp_rank"
        | b"decode_tp_size"
        | b"http_worker_ipc"
        | b"encoder_urls"
        | b"encoder_handoff"
        | b"need_wait_for_mm_inputs"
        | b"num_items_assigned"
        | b"kv_hints"
        | b"lora_id"
        | b"received_time" => true,
        b"priority"
        | b"rid"
        | b"session_id"
        | b"session_params"
        | b"custom_logit_processor"
        | b"custom_params"
        | b"mm_hashes"
        | b"mm_content_hashes"
        | b"routing_key"
        | b"custom_labels"
        | b"no_logs"
        | b"log_metrics"
        | b"disaggregated_params"
        | b"lora_request"
        | b"request_id" => !trusted,
        // `nested_edits` puts a clean copy back.
        b"vllm_xargs" => true,
        _ => is_transfer_field(name) || name.starts_with(b"bootstrap_"),
    }
}

/// Whether a field that the gateway adds tells of the fleet or of a tenant, so that no client may see it.
pub fn is_private_field(name: &str) -> bool {
    matches!(name, "cache_salt" | "extra_key") || (name != "vllm_xargs" && strips_field(name.as_bytes(), true))
}

pub fn strips_header(name: &HeaderName, trusted: bool) -> bool {
    match name.as_str() {
        RANK_HEADER | "x-sgl-supernode-peer" | "x-body-compressed" => true,
        "x-custom-labels" | "x-vllm-priority" | "x-session-id" => !trusted,
        name => {
            name.starts_with("x-override-")
                || (!trusted && (name.starts_with("x-sgl-") || name.starts_with("x-sglext-")))
        }
    }
}

/// vLLM reads its transfer parameters from inside `vllm_xargs` too, and SGLang `custom_params` from `sampling_params`.
pub(super) fn nested_edits(Request { route, body, sampling, .. }: &Request, trusted: bool) -> Result<Edits, Refusal> {
    if *route == TOKENS {
        check_extra_args(body, trusted)?;
    }
    if sampling.has_custom_params && !trusted {
        return Err(Refusal::invalid("`custom_params` within `sampling_params` needs a trusted key."));
    }
    let mut edits = Edits::default();
    if let Some(arguments) = body.get("vllm_xargs").filter(|_| trusted) {
        let unreadable = || Refusal::invalid(format!("`vllm_xargs` must be an object of at most {MAX_FIELDS} fields."));
        let arguments = body.nested(arguments).ok_or_else(unreadable)?;
        edits.set_text("vllm_xargs", &Edits::default().apply(&arguments, is_transfer_field).concat());
    }
    Ok(edits)
}

/// `sampling_params.extra_args` is what `vllm_xargs` is on the other routes.
fn check_extra_args(body: &Object, trusted: bool) -> Result<(), Refusal> {
    let Some(params) = body.get("sampling_params") else { return Ok(()) };
    let params = body.nested(params).ok_or_else(|| Refusal::invalid("`sampling_params` must be an object."))?;
    let Some(arguments) = params.get("extra_args") else { return Ok(()) };
    if !trusted {
        return Err(Refusal::invalid("`extra_args` within `sampling_params` needs a trusted key."));
    }
    match params.nested(arguments) {
        Some(arguments) if !arguments.fields().any(|(name, _)| is_transfer_field(name)) => Ok(()),
        _ => Err(Refusal::invalid("`extra_args` must be an object with no transfer parameters.")),
    }
}

/// These name hosts for the engine to dial.
fn is_transfer_field(name: &[u8]) -> bool {
    matches!(name, b"kv_transfer_params" | b"ec_transfer_params")
}
