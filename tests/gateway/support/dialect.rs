//! What SGLang and vLLM accept, refuse and answer. Prefill and decode really meet, so legs that disagree get no answer.
//!
//! An answer has `max_tokens` words, 3 by default. Each is the request's `user` with its number, as in `ann0 ann1 `.
//! A chat that continues its last message goes on counting from there.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::engine::{Kind, Shared, Spec};
use super::{Received, with};

const GENERATING: [&str; 5] = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate"];

pub enum Answer {
    Whole(Value),
    Events(Vec<Value>),
}

/// A status and a body.
type Page = (u16, String);

pub fn error(status: u16, message: &str) -> String {
    json!({"error": {"message": message, "type": "EngineError", "param": null, "code": status}}).to_string()
}

fn require(holds: bool, status: u16, message: &str) -> Result<(), Page> {
    if holds { Ok(()) } else { Err((status, error(status, message))) }
}

fn check_key(spec: &Spec, request: &Received) -> Result<(), Page> {
    let is_known = |key| request.header("authorization") == Some(&format!("Bearer {key}"));
    require(spec.key.as_ref().is_none_or(is_known), 401, "Unauthorized")
}

pub fn rank(spec: &Spec, request: &Received) -> Option<i64> {
    let path = GENERATING.into_iter().find(|path| request.path.split('?').next().unwrap().ends_with(path))?;
    let header = request.header("x-data-parallel-rank").and_then(|rank| rank.parse().ok());
    match spec.kind {
        Kind::Sglang => header.filter(|_| path != "/generate").or(request.json["routed_dp_rank"].as_i64()),
        Kind::Vllm | Kind::Generic => header,
    }
}

pub fn page(engine: &Shared, path: &str, request: &Received) -> Page {
    let (spec, ranks) = (&engine.spec, 0..engine.spec.ranks);
    let is_open = ["/health", "/ready", "/metrics", "/query"].contains(&path);
    let body = match (spec.kind, path, check_key(spec, request)) {
        (.., Err(refusal)) if !is_open => return refusal,
        (_, "/health", _) | (Kind::Sglang, "/ready", _) => return (200, String::new()),
        (kind, "/v1/models", _) => {
            let owner = ["sglang", "vllm", "someone"][kind as usize];
            let card = |id| {
                let parent = spec.models.first().filter(|base| *base != id);
                json!({"id": id, "object": "model", "owned_by": owner, "parent": parent})
            };
            json!({"object": "list", "data": Vec::from_iter(spec.models.iter().map(card))})
        }
        (Kind::Sglang, "/server_info", _) => json!({
            "dp_size": spec.ranks,
            "attn_dp_size": 1,
            "disaggregation_mode": spec.role,
            "disaggregation_bootstrap_port": engine.bootstrap.port(),
            "kv_events": null,
        }),
        (Kind::Sglang, "/model_info" | "/get_model_info", _) => {
            json!({"served_model_name": spec.models[0], "disaggregation_mode": spec.role})
        }
        (Kind::Sglang, "/v1/loads", _) => {
            let load =
                |rank| json!({"dp_rank": rank, "num_running_reqs": 0, "num_waiting_reqs": 0, "token_usage": 0.0});
            json!({"process_start_time": engine.state.lock().lives, "loads": Vec::from_iter(ranks.map(load))})
        }
        (Kind::Vllm, "/metrics", _) => {
            let line = |rank| format!("vllm:num_requests_running{{engine=\"{}\"}} 0.0\n", spec.first_rank + rank);
            return (200, ranks.map(line).collect());
        }
        (Kind::Vllm, "/query", _) => {
            ranks.map(|rank| (rank.to_string(), json!({"engine_id": engine_id(engine, rank)}))).collect()
        }
        _ => return (404, error(404, "Not Found")),
    };
    (200, body.to_string())
}

pub async fn answer(engine: &Shared, path: &str, request: &Received) -> Result<Answer, Page> {
    let has_flat_errors = engine.spec.kind == Kind::Sglang && path.ends_with("/completions");
    serve(engine, path, request).await.map_err(|(status, body)| match status {
        400 if has_flat_errors => (status, flat_error(&body, request)),
        _ => (status, body),
    })
}

/// SGLang's errors for chats and completions have no `error` around them, and quote the request.
fn flat_error(nested: &str, request: &Received) -> String {
    let error = serde_json::from_str::<Value>(nested).unwrap()["error"].take();
    let message = format!("{}, input: {}", error["message"].as_str().unwrap(), request.text());
    with(error, json!({"object": "error", "message": message})).to_string()
}

/// Both engines take a boolean's name in quotes too.
fn is_streamed(body: &Value) -> Option<bool> {
    match body.get("stream") {
        None => Some(false),
        Some(Value::String(word)) => word.parse().ok(),
        Some(other) => other.as_bool(),
    }
}

async fn serve(engine: &Shared, path: &str, request: &Received) -> Result<Answer, Page> {
    let (spec, body) = (&engine.spec, &request.json);
    check_key(spec, request)?;
    require(!path.is_empty() && (path != "/generate" || spec.kind != Kind::Vllm), 404, "Not Found")?;
    if !GENERATING.contains(&path) {
        return Ok(Answer::Whole(json!({"path": path})));
    }
    require(body.is_object() && request.header("content-type") == Some("application/json"), 400, "not JSON")?;
    require(is_streamed(body).is_some(), 400, "stream must be a boolean")?;
    let local = request.rank.map(|rank| rank - if spec.wants_global_ranks { spec.first_rank } else { 0 });
    require(
        spec.kind == Kind::Generic || local.is_none_or(|rank| (0..spec.ranks).contains(&rank)),
        400,
        "no such rank",
    )?;
    let extra = match spec.kind {
        Kind::Sglang if spec.role != "null" => sglang_transfer(engine, body, local).await?,
        Kind::Vllm => vllm_transfer(engine, body, local.unwrap_or(0)).await?,
        _ => json!({}),
    };
    Ok(generate(spec, path, body, extra))
}

fn batch_size(body: &Value) -> Option<usize> {
    let lists = ["prompt", "text", "input_ids"].into_iter().filter_map(|key| body[key].as_array());
    lists.filter(|items| items.first().is_some_and(|item| !item.is_number())).map(Vec::len).next()
}

fn token_limit(body: &Value) -> Option<u64> {
    let limits = ["max_completion_tokens", "max_output_tokens", "max_tokens"].map(|key| &body[key]);
    limits.into_iter().chain([&body["sampling_params"]["max_new_tokens"]]).find_map(Value::as_u64)
}

async fn sglang_transfer(engine: &Shared, body: &Value, local: Option<i64>) -> Result<Value, Page> {
    require(body["n"].as_u64().or(body["sampling_params"]["n"].as_u64()).unwrap_or(1) == 1, 400, "n > 1 in PD")?;
    let batch = batch_size(body);
    for item in 0..batch.unwrap_or(1) {
        let field = |key: &str| match &body[key] {
            Value::Array(list) => list.get(item).filter(|_| Some(list.len()) == batch).unwrap_or(&Value::Null),
            scalar => scalar,
        };
        let room = field("bootstrap_room").as_i64().unwrap_or(0);
        require(room > 0, 400, "a disaggregated request needs a bootstrap room")?;
        let stated = body["disagg_prefill_dp_rank"].as_i64();
        if engine.spec.role == "prefill" {
            let rank = local.unwrap_or(room % engine.spec.ranks);
            require(rank == stated.unwrap_or(room % engine.spec.ranks), 500, "the room belongs to another rank")?;
            let place = format!("{} {} {room}", engine.bootstrap.ip(), engine.bootstrap.port());
            require(post(format!("used {place}")), 500, "duplicate room")?;
            take(format!("handshake {place}")).await;
            post(format!("cache {place}"));
        } else {
            let host = field("bootstrap_host").as_str().unwrap_or_default().trim_matches(['[', ']']);
            let place = format!("{host} {} {room}", field("bootstrap_port"));
            post(format!("handshake {place}"));
            take(format!("cache {place}")).await;
        }
    }
    Ok(json!({}))
}

fn engine_id(engine: &Shared, rank: i64) -> String {
    format!("e{}-{}_dp{rank}", engine.bootstrap.port(), engine.state.lock().lives)
}

/// Gives the fields that the transfer adds to the answer.
async fn vllm_transfer(engine: &Shared, body: &Value, rank: i64) -> Result<Value, Page> {
    require(
        body["model"].as_str().is_none_or(|model| engine.spec.models.iter().any(|id| id == model)),
        404,
        "no such model",
    )?;
    require(body["stream_options"].is_null() || body["stream"] == true, 400, "stream_options needs stream")?;
    require(body["min_tokens"].as_u64() <= token_limit(body).or(Some(u64::MAX)), 400, "min_tokens is above the limit")?;
    let params = &body["kv_transfer_params"];
    let text = |key: &str| params[key].as_str().unwrap_or_default();
    if params["do_remote_decode"] == true {
        require(engine.spec.role == "prefill", 500, "not a producer")?;
        require(token_limit(body) == Some(1) && body["stream"] != true, 500, "prefill would go on generating")?;
        if params["transfer_id"].is_string() {
            require(body["stop"].is_null() && body["stop_token_ids"].is_null(), 500, "a stop would drop the transfer")?;
            post(format!("http://{} {} {}", engine.bootstrap, engine_id(engine, rank), text("transfer_id")));
            return Ok(json!({"kv_transfer_params": null}));
        }
        let params = json!({
            "do_remote_prefill": true,
            "do_remote_decode": false,
            "remote_engine_id": engine_id(engine, rank),
            "remote_request_id": format!("chatcmpl-{}", serial()),
            "remote_block_ids": [[4, 5]],
            "lease": u64::MAX,
        });
        post(params.to_string());
        return Ok(json!({"kv_transfer_params": params}));
    }
    if params["transfer_id"].is_string() {
        take(["remote_bootstrap_addr", "remote_engine_id", "transfer_id"].map(text).join(" ")).await;
        // All that it was sent counts as a hit.
        return Ok(json!({"usage": {"prompt_tokens": 7, "prompt_tokens_details": {"cached_tokens": 7}}}));
    } else if !params.is_null() {
        require(BOARD.lock().remove(&params.to_string()), 500, "these blocks are not held")?;
    }
    Ok(json!({}))
}

fn generate(spec: &Spec, path: &str, body: &Value, extra: Value) -> Answer {
    let count = if spec.role == "prefill" { 1 } else { token_limit(body).unwrap_or(3) };
    let continued = body["messages"].as_array().filter(|_| body["continue_final_message"] == true);
    let said = continued.and_then(|messages| messages.last()?["content"].as_str()).unwrap_or_default();
    let first = said.split_whitespace().count() as u64;
    let (user, prompt) = (body["user"].as_str().unwrap_or("t"), 7 + first);
    let words = Vec::from_iter((first..first + count).map(|index| format!("{user}{index} ")));
    let id = format!("resp_{}", serial());
    let usage =
        json!({"prompt_tokens": prompt, "completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 4}});
    let other_usage = match path {
        // Anthropic's count of input leaves out what was cached.
        "/v1/messages" => json!({"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": count}),
        _ => json!({"input_tokens": 7, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": count}),
    };
    let generated = |text: &str, item: usize| {
        let mut meta = json!({"prompt_tokens": 7, "completion_tokens": count, "cached_tokens": 4});
        if body["return_logprob"] == true {
            meta["input_token_logprobs"] = if spec.role == "decode" { json!([]) } else { json!([[-0.5, item, null]]) };
            meta["input_top_logprobs_shape"] = json!([u8::from(spec.role != "decode"), 1]);
        }
        json!({"text": text, "index": item, "meta_info": meta})
    };
    let (text, batch) = (words.concat(), batch_size(body));
    if is_streamed(body) != Some(true) {
        let whole = match (path, batch) {
            ("/generate", Some(size)) => return Answer::Whole((0..size).map(|item| generated(&text, item)).collect()),
            ("/generate", None) => generated(&text, 0),
            ("/v1/responses" | "/v1/messages", _) => json!({"id": id, "text": text, "usage": other_usage}),
            _ => json!({"id": id, "model": body["model"], "choices": [{"message": {"content": text}}], "usage": usage}),
        };
        return Answer::Whole(with(whole, extra));
    }
    Answer::Events(match path {
        "/generate" => {
            words.iter().flat_map(|word| (0..batch.unwrap_or(1)).map(|item| generated(word, item))).collect()
        }
        "/v1/responses" | "/v1/messages" => {
            let deltas = words.iter().map(|word| json!({"delta": word}));
            [json!({"response": {"id": id}})].into_iter().chain(deltas).chain([json!({"usage": other_usage})]).collect()
        }
        _ => {
            let wants_usage = body["stream_options"]["include_usage"] == true;
            let wants_running = body["stream_options"]["continuous_usage_stats"] == true && spec.kind != Kind::Generic;
            let event = |choices| json!({"id": id, "model": body["model"], "choices": choices});
            let deltas = (1..).zip(&words).map(|(so_far, word)| {
                let delta = event(json!([{"delta": {"content": word}}]));
                let running = json!({"usage": {"prompt_tokens": prompt, "completion_tokens": so_far}});
                if wants_usage && wants_running { with(delta, running) } else { delta }
            });
            deltas.chain(wants_usage.then(|| with(event(json!([])), json!({"usage": usage})))).collect()
        }
    })
}

fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Stands in for the network between engines.
static BOARD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static POSTED: Notify = Notify::const_new();

/// Says whether the note is new.
fn post(note: String) -> bool {
    let is_new = BOARD.lock().insert(note);
    POSTED.notify_waiters();
    is_new
}

async fn take(note: String) {
    loop {
        let posted = POSTED.notified();
        if BOARD.lock().remove(&note) {
            return;
        }
        posted.await;
    }
}
