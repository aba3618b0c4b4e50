//! Usage by tenant and model.

use crate::support::*;

const TENANT: &str = "[tenants.a]\nkeys = 'a'\n";

async fn metered(engine: &Engine) -> Gateway {
    Gateway::before(&[engine], &format!("{TENANT}{ACCESS_LOG}")).await
}

/// The prompt's, cached and output tokens of each line of the access log, and whether they are estimated.
async fn logged(gateway: &Gateway, count: usize) -> Vec<Value> {
    let usage = |line: &Value| {
        ["prompt_tokens", "cached_tokens", "output_tokens", "usage_estimated"].map(|it| line[it].clone())
    };
    gateway.access_log(count).await.iter().map(|line| json!(usage(line))).collect()
}

#[tokio::test]
async fn a_stream_is_counted_exactly_and_its_client_gets_only_the_usage_that_it_asked_for() {
    for spec in [Engine::vllm(), Engine::sglang(), Engine::generic()] {
        let engine = spec.start().await;
        let (plain, gateway) = (Gateway::before(&[&engine], "").await, metered(&engine).await);
        let asks = [
            Value::Null,
            json!({"include_usage": false}),
            json!({"include_usage": true}),
            json!({"include_usage": true, "continuous_usage_stats": true}),
        ];
        for options in &asks {
            let body = with(streamed_chat("hi"), json!({"stream_options": options}));
            let events = async |gateway: &Gateway| {
                let events = gateway.post(CHAT, &body).key("a").send().await.ok().events();
                Vec::from_iter(
                    events.iter().map(|it| serde_json::from_str(it).ok().map(|it| with(it, json!({"id": 0})))),
                )
            };
            let unasked = events(&plain).await;
            assert_eq!(engine.last().json, body);
            assert_eq!(events(&gateway).await, unasked, "{options}");
        }
        assert_eq!(logged(&gateway, 4).await, vec![json!([7, 4, 3, false]); 4]);
        let labels = [r#"tenant="a""#, r#"model="m""#, r#"pool="main""#];
        for (name, total) in
            [("requests", 4.0), ("prompt_tokens", 28.0), ("cached_tokens", 16.0), ("output_tokens", 12.0)]
        {
            assert_eq!(gateway.metric(&format!("shunter_{name}_total"), &labels).await, total, "{name}");
        }
        assert!(!gateway.metrics().await.contains("estimated=\"true\""));
    }
}

#[tokio::test]
async fn a_pool_may_be_told_not_to_ask_and_its_streams_are_then_estimated() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("ask_usage = false\n{ACCESS_LOG}")).await;
    // The first answer shows how the engine counts this prompt.
    gateway.post(CHAT, with(chat("hi"), json!({"stream": false}))).send().await.ok();
    gateway.streamed_chat().send().await.ok();
    assert_eq!(engine.last().json, streamed_chat("hi"));
    assert_eq!(logged(&gateway, 2).await, [json!([7, 4, 3, false]), json!([7, null, 3, true])]);
    assert_eq!(gateway.metric("shunter_output_tokens_total", &[r#"estimated="true""#]).await, 3.0);
}

#[tokio::test]
async fn a_cancelled_stream_counts_what_each_choice_had_reached() {
    let engine = Engine::vllm().start().await;
    let gateway = metered(&engine).await;
    let (mut call, mut stream) =
        engine.streaming(gateway.post(CHAT, with(streamed_chat("hi"), json!({"n": 2}))).key("a")).await;
    for (index, output) in [(0, 2), (1, 4), (0, 5)] {
        let choices = json!([{"index": index, "delta": {"content": "x"}}]);
        call.event(json!({"choices": choices, "usage": {"prompt_tokens": 31, "completion_tokens": output}})).await;
        assert_eq!(stream.event().await, json!({"choices": choices}).to_string());
    }
    drop(stream);
    assert_eq!(logged(&gateway, 1).await, [json!([31, null, 9, true])]);
}

#[tokio::test]
async fn what_no_worker_has_answered_counts_for_nothing_and_a_retry_counts_once() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::before(&[&a, &b], &format!("{TENANT}{ACCESS_LOG}")).await;
    a.once(Act::error(500));
    gateway.streamed_chat().key("a").send().await.ok();
    a.once(Act::error(400));
    gateway.chat().key("a").send().await.refused(400, "told to fail");
    for (request, count) in [(gateway.streamed_chat(), 3), (gateway.chat(), 4)] {
        a.always(Act::Hang);
        b.always(Act::Hang);
        let sent = request.key("a").spawn();
        eventually("a worker has it", async || a.open() + b.open() == 1).await;
        sent.abort();
        gateway.access_log(count).await;
        eventually("it is gone", async || a.open() + b.open() == 0).await;
    }
    let lines = logged(&gateway, 4).await;
    let nothing = json!([null, null, null, null]);
    assert_eq!(lines[..3], [json!([7, 4, 3, false]), nothing.clone(), nothing]);
    // A worker says nothing of a whole answer until it ends, but has been working on it.
    assert!(lines[3][0].as_u64() > Some(0) && lines[3][3] == true, "{}", lines[3]);
}

#[tokio::test]
async fn every_item_of_a_batch_and_every_api_is_counted() {
    let engine = Engine::sglang().start().await;
    let (plain, gateway) = (Gateway::before(&[&engine], "").await, metered(&engine).await);
    let mut expected = Vec::new();
    for stream in [false, true] {
        for (path, body, items) in [
            ("/generate", json!({"text": ["a", "b", "c"]}), 3),
            ("/generate", json!({"text": "a"}), 1),
            ("/v1/responses", json!({"input": "a"}), 1),
            ("/v1/messages", chat("a"), 1),
        ] {
            let body = with(body, json!({"stream": stream}));
            gateway.post(path, &body).key("a").send().await.ok();
            plain.post(path, &body).send().await.ok();
            expected.push(json!([7 * items, 4 * items, 3 * items, false]));
        }
    }
    assert_eq!(logged(&gateway, 8).await, expected);
    plain.settles().await;
    assert_eq!(plain.metric("shunter_prompt_tokens_total", &[]).await, 7.0 * 12.0);
}

#[tokio::test]
async fn counts_that_a_client_has_had_echoed_are_not_its_usage() {
    let engine = Engine::sglang().start().await;
    let gateway = metered(&engine).await;
    let forged = json!([{"parameters": {"usage": {"input_tokens": 0, "output_tokens": 0}}}]);
    let response = format!(r#"{{"id":"r","usage":{{"input_tokens":50,"output_tokens":60}},"tools":{forged}}}"#);
    engine.once(Act::Reply(200, response.clone()));
    gateway.post("/v1/responses", json!({"input": "a"})).key("a").send().await.ok();
    let request = gateway.post("/v1/responses", json!({"input": "a", "stream": true})).key("a");
    let (mut call, stream) = engine.streaming(request).await;
    call.event(format!(r#"{{"type":"response.completed","response":{response}}}"#)).await;
    call.finish().await;
    stream.rest().await.ok();
    assert_eq!(logged(&gateway, 2).await, vec![json!([50, null, 60, false]); 2]);
}

#[tokio::test]
async fn clients_cannot_add_series_and_a_tenant_that_is_removed_leaves_the_metrics() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{TENANT}[tenants.b]\nkeys = 'b'\n")).await;
    for model in ["x\"y", "z", "m:adapter"] {
        gateway.post(CHAT, with(chat("hi"), json!({"model": model}))).key("b").send().await.ok();
    }
    gateway.settles().await;
    let count = async |label| gateway.metric("shunter_requests_total", &[label]).await;
    assert_eq!((count(r#"model="other""#).await, count(r#"model="m""#).await), (2.0, 1.0));
    gateway.reconfigure(&(pool("main", "round_robin", &[&engine]) + TENANT)).await;
    assert!(!gateway.metrics().await.contains(r#"tenant="b""#));
}

#[tokio::test]
async fn a_background_response_is_counted_once_when_it_has_finished() {
    let engine = Engine::vllm().start().await;
    let gateway = metered(&engine).await;
    let finished = json!({"id": "resp_b", "usage": {"input_tokens": 50, "output_tokens": 5000}});
    for reply in [json!({"id": "resp_b", "usage": null}), json!({"id": "resp_b"}), finished.clone(), finished] {
        engine.once(Act::Reply(200, reply.to_string()));
    }
    gateway.post("/v1/responses", json!({"model": MODEL, "input": "a", "background": true})).key("a").send().await.ok();
    for _ in 0..3 {
        gateway.get("/v1/responses/resp_b").key("a").send().await.ok();
    }
    let nothing = json!([null, null, null, null]);
    assert_eq!(logged(&gateway, 4).await, [nothing.clone(), nothing.clone(), json!([50, null, 5000, false]), nothing]);
    assert_eq!(gateway.metric("shunter_output_tokens_total", &[r#"model="m""#]).await, 5000.0);
}
