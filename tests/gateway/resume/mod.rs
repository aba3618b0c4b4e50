//! Streams that go on at another worker.

mod model;

use std::cell::RefCell;
use std::collections::HashMap;

use futures::StreamExt;

use self::model::{COMPLETIONS, GENERATE, Model};
use crate::support::*;

const FIRST: &str = "fn pick(req, targets) { targets[0] }";
const RESUME: &str = "resume = true\n";

const ALL: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Dialect {
    Vllm,
    Sglang,
    LlamaCpp,
    Unknown,
}

async fn stepped<const N: usize>(dialect: Dialect) -> [Engine; N] {
    let spec = match dialect {
        Dialect::Vllm => Engine::vllm(),
        Dialect::Sglang => Engine::sglang(),
        Dialect::LlamaCpp | Dialect::Unknown => Engine::generic(),
    };
    let engines: [Engine; N] = spec.several().await;
    for engine in &engines {
        engine.always(Act::Step);
        if dialect == Dialect::LlamaCpp {
            engine.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "llamacpp"}]}));
        }
    }
    engines
}

/// Answers the engine's next request up to this many events, and ends the stream if that is all of them.
async fn answer(engine: &Engine, model: Model, events: usize) -> Call {
    let mut call = engine.call().await;
    let stream = model.stream(&call.request.path, &call.request.json);
    let part = String::from_iter(stream.split_inclusive("\n\n").take(events));
    call.begin().await;
    call.chunk(&part).await;
    if part == stream {
        call.chunk("").await;
    }
    call
}

fn limit_and_usage() -> Value {
    json!({"max_tokens": 12, "stream_options": {"include_usage": true}})
}

#[track_caller]
fn assert_cut(reply: &Reply) {
    assert!(reply.is_cut && reply.events().last().unwrap().contains("worker_failed"), "{reply:?}");
}

#[tokio::test]
async fn a_stream_whose_worker_dies_goes_on_as_one_answer() {
    use Dialect::*;
    let cases = [Vllm, Sglang, LlamaCpp].into_iter().flat_map(|dialect| [(dialect, CHAT), (dialect, COMPLETIONS)]);
    for (dialect, path) in cases.chain([(Sglang, GENERATE), (Unknown, COMPLETIONS)]) {
        let ([first, second], model) = (stepped(dialect).await, Model::new(dialect));
        let gateway = Gateway::scripted(FIRST, &[&first, &second], RESUME).await;
        let body = with(model::request(path, 3), if path == GENERATE { json!({}) } else { limit_and_usage() });
        let reply = gateway.post(path, &body).spawn();
        let mut call = answer(&first, model, 6).await;
        call.chunk("data: {\"half").await;
        drop(call);
        let rest = answer(&second, model, ALL).await;
        assert_eq!(model.read(&reply.await.unwrap().ok().body), model.expected(path, &body), "{dialect:?} {path}");

        let sent = &rest.request.json;
        let left = sent["max_tokens"].as_u64().or(sent["sampling_params"]["max_new_tokens"].as_u64()).unwrap();
        assert_eq!(left, if path == GENERATE { 128 - 6 } else { 12 - 6 + u64::from(path == CHAT) });
        assert_eq!(sent["prompt"].is_array(), (dialect, path) == (Vllm, COMPLETIONS));
        gateway.settles().await;
        assert_eq!(gateway.metric("shunter_resumes_total", &[]).await, 1.0);
        assert_eq!(gateway.metric("shunter_prompt_tokens_total", &[]).await, 5.0);
        assert_eq!(gateway.failures().await, 1.0);
    }
}

#[tokio::test]
async fn a_stall_and_a_reported_failure_are_resumed_too() {
    let ([first, second], model) = (stepped(Dialect::Vllm).await, Model::new(Dialect::Vllm));
    let rules = format!("{RESUME}[timeouts]\nidle = '1s'\nkeep_alive = '200ms'\n");
    let gateway = Gateway::scripted(FIRST, &[&first, &second], &rules).await;
    let body = model::request(CHAT, 3);
    for last_words in [None, Some(r#"{"error":{"code":500}}"#), Some(r#"{"choices":[{"finish_reason":"abort"}]}"#)] {
        let reply = gateway.post(CHAT, &body).http2().spawn();
        let mut call = answer(&first, model, 4).await;
        if let Some(event) = last_words {
            call.event(event).await;
        }
        answer(&second, model, ALL).await;
        call.closed().await;
        assert_eq!(model.read(&reply.await.unwrap().ok().body), model.expected(CHAT, &body));
    }
}

#[tokio::test]
async fn a_stream_goes_on_with_a_new_pair_where_prefill_is_apart() {
    let model = Model::new(Dialect::Vllm);
    let (prefill, decoders) = (Engine::vllm().prefill().start().await, Engine::vllm().decode().several::<2>().await);
    decoders.iter().for_each(|engine| engine.always(Act::Step));
    let gateway = Gateway::scripted(FIRST, &[&prefill, &decoders[0], &decoders[1]], RESUME).await;
    let body = with(model::request(CHAT, 3), limit_and_usage());
    let reply = gateway.post(CHAT, &body).spawn();
    answer(&decoders[0], model, 6).await;
    let rest = answer(&decoders[1], model, ALL).await;
    assert_eq!(model.read(&reply.await.unwrap().ok().body), model.expected(CHAT, &body));
    assert!(rest.request.json["kv_transfer_params"].is_object());
    assert_eq!((prefill.count(), &prefill.last().json["messages"]), (2, &rest.request.json["messages"]));
}

#[tokio::test]
async fn a_stream_waits_for_its_only_worker_to_restart() {
    let ([engine], model) = (stepped(Dialect::Sglang).await, Model::new(Dialect::Sglang));
    let gateway = Gateway::before(&[&engine], &format!("{RESUME}{QUICK_CHECKS}")).await;
    let body = model::request(CHAT, 3);
    let reply = gateway.post(CHAT, &body).spawn();
    let call = answer(&engine, model, 6).await;
    engine.die().await;
    drop(call);
    gateway.queues(1).await;
    engine.revive();
    answer(&engine, model, ALL).await;
    assert_eq!(model.read(&reply.await.unwrap().ok().body), model.expected(CHAT, &body));
}

#[tokio::test]
async fn a_drains_deadline_moves_a_stream_only_once_another_worker_has_taken_it() {
    let ([first, second], model) = (stepped(Dialect::Vllm).await, Model::new(Dialect::Vllm));
    let config = |extra| pool_of("main", "policy.rhai", &[first.entry(extra), second.entry("")]) + RESUME;
    let gateway = Folder::new().file("policy.rhai", FIRST).start(&config("")).await;
    let body = model::request(CHAT, 3);
    for is_taken in [true, false] {
        let reply = gateway.post(CHAT, &body).spawn();
        let mut call = answer(&first, model, 4).await;
        if !is_taken {
            second.always(Act::error(501));
        }
        let asked = second.count();
        gateway.reconfigure(&config("drain = true, drain_within = '100ms'")).await;
        if is_taken {
            answer(&second, model, ALL).await;
            call.closed().await;
            assert_eq!(model.read(&reply.await.unwrap().ok().body), model.expected(CHAT, &body));
        } else {
            eventually("the move is tried", async || second.count() > asked).await;
            call.finish().await;
            assert_eq!(reply.await.unwrap().ok().events().len(), 5);
        }
        gateway.reconfigure(&config("")).await;
    }
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn what_cannot_be_continued_is_cut_and_goes_to_no_other_worker() {
    let ask = |fields| with(model::request(CHAT, 3), fields);
    let cases = [
        (Dialect::Vllm, RESUME, ask(json!({"n": 2}))),
        (Dialect::Vllm, RESUME, ask(json!({"response_format": {"type": "json_object"}}))),
        (Dialect::Vllm, RESUME, ask(json!({"frequency_penalty": 0.5}))),
        (Dialect::Vllm, RESUME, ask(json!({"temperature": 1, "seed": 7}))),
        (Dialect::Unknown, RESUME, ask(json!({"max_tokens": 12}))),
        (Dialect::Vllm, "resume = true\n[limits]\nresume_bytes = '64B'\n", ask(json!({}))),
        (Dialect::Vllm, "", ask(json!({}))),
    ];
    for (dialect, rules, body) in cases {
        let [first, second] = stepped(dialect).await;
        let gateway = Gateway::scripted(FIRST, &[&first, &second], rules).await;
        let reply = gateway.post(CHAT, &body).spawn();
        assert_eq!(answer(&first, Model::new(dialect), 6).await.request.json, body);
        assert_cut(&reply.await.unwrap());
        assert_eq!(second.count(), 0, "{body}");
    }
}

#[tokio::test]
async fn a_continuation_that_says_something_else_never_reaches_the_client() {
    let ([first, second], model) = (stepped(Dialect::Vllm).await, Model::new(Dialect::Vllm));
    // This one ignores the prefix, and answers in words of its own.
    second.always(Act::Answer);
    let gateway = Gateway::scripted(FIRST, &[&first, &second], RESUME).await;
    let reply = gateway.post(CHAT, model::request(CHAT, 3)).spawn();
    answer(&first, model, 6).await;
    let reply = reply.await.unwrap();
    assert_cut(&reply);
    assert!(reply.events().len() == 7 && second.count() > 0, "{reply:?}");
}

#[tokio::test]
async fn a_stream_moves_only_so_often() {
    let ([engine], model) = (stepped(Dialect::Vllm).await, Model::new(Dialect::Vllm));
    let gateway = Gateway::before(&[&engine], RESUME).await;
    let reply = gateway.post(CHAT, model::request(CHAT, 3)).spawn();
    for _ in 0..4 {
        answer(&engine, model, 3).await;
    }
    assert_cut(&reply.await.unwrap());
    gateway.settles().await;
    assert_eq!((engine.count(), gateway.metric("shunter_resumes_total", &[]).await), (4, 3.0));
}

/// Two of three workers cut streams at any byte, each stream up to twice, and keep dying and returning.
#[tokio::test]
async fn amid_chaos_no_stream_is_cut_while_one_worker_lives() {
    let (engines, model) = (stepped::<3>(Dialect::Vllm).await, Model::new(Dialect::Vllm));
    let rules =
        format!("{RESUME}[retries]\nattempts = 5\nbudget = 1\n[health]\ninterval = '50ms'\neject_for = '20ms'\n");
    let gateway = Gateway::before(&engines.each_ref(), &rules).await;
    let cuts = RefCell::new(HashMap::<String, u8>::new());
    let workers = futures::future::join_all(engines.iter().enumerate().map(async |(at, engine)| {
        let mut random = fastrand::Rng::with_seed(at as u64);
        loop {
            let mut call = engine.call().await;
            let stream = model.stream(&call.request.path, &call.request.json);
            let stream_id = call.request.header("x-request-id").unwrap().to_owned();
            let earlier = cuts.borrow().get(&stream_id).copied().unwrap_or(0);
            call.begin().await;
            if at == 0 || earlier == 2 || random.bool() {
                call.chunk(stream).await;
                call.chunk("").await;
                continue;
            }
            cuts.borrow_mut().insert(stream_id, earlier + 1);
            call.chunk(&stream.as_bytes()[..random.usize(1..stream.len())]).await;
            if random.u8(..8) == 0 {
                engine.die().await;
                drop(call);
                engine.revive();
            }
        }
    }));
    let clients = futures::stream::iter(0..120).for_each_concurrent(8, async |seed| {
        let path = [CHAT, COMPLETIONS][seed as usize % 2];
        let body = with(model::request(path, seed), limit_and_usage());
        let reply = gateway.post(path, &body).send().await.ok();
        assert_eq!(model.read(&reply.body), model.expected(path, &body), "seed {seed}");
    });
    tokio::select! {
        () = clients => {}
        _ = workers => {}
    }
    gateway.settles().await;
    assert!(gateway.metric("shunter_resumes_total", &[]).await > 0.0);
}
