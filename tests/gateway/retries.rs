//! Failures before the first token, which the client never sees.

use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::support::*;

const FIRST: &str = "fn pick(req, targets) { targets[0] }";
const NO_EJECTION: &str = "[health]\neject_after = 99\n";

#[tokio::test]
async fn a_stream_that_fails_before_its_first_token_is_retried_unseen() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], NO_EJECTION).await;
    a.always(Act::Step);
    let role = json!({"id": "lost", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]});
    let start = json!({"type": "message_start", "message": {"id": "lost"}});
    let created = json!({"type": "response.created", "response": {"id": "lost", "instructions": "a delta"}});
    let failed = json!({"type": "response.failed", "response": {"error": {"code": "server_error"}}});
    let cases = [
        (CHAT, vec![]),
        (CHAT, vec![role.clone()]),
        (CHAT, vec![json!({"error": {"message": "lost", "code": 500}})]),
        (CHAT, vec![role, json!({"error": {"message": "lost", "code": 503}})]),
        ("/v1/messages", vec![start.clone()]),
        ("/v1/messages", vec![start, json!({"type": "error", "error": {"type": "overloaded_error"}})]),
        ("/v1/responses", vec![created.clone()]),
        ("/v1/responses", vec![created, failed]),
    ];
    for (path, events) in &cases {
        let reply = gateway.post(path, json!({"stream": true})).spawn();
        let mut call = a.call().await;
        call.begin().await;
        for event in events {
            call.event(event).await;
        }
        drop(call);
        let reply = reply.await.unwrap().ok();
        assert!(reply.engine() == b.url && !reply.text().contains("lost"), "{reply:?}");
        assert_eq!(reply.header("x-accel-buffering"), Some("no"));
    }
    assert_eq!(gateway.failures().await, cases.len() as f64);
}

#[tokio::test]
async fn a_stream_that_stalls_after_its_head_is_retried_and_a_clients_error_is_not() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "[timeouts]\nfirst_byte = '1s'").await;
    a.always(Act::Step);
    let reply = gateway.streamed_chat().spawn();
    let mut call = a.call().await;
    call.begin().await;
    call.event(json!({"error": {"message": "yours", "code": 400}})).await;
    call.finish().await;
    assert!(reply.await.unwrap().ok().text().contains("yours") && b.count() == 0);

    let reply = gateway.streamed_chat().spawn();
    let mut call = a.call().await;
    call.begin().await;
    assert_eq!(reply.await.unwrap().ok().engine(), b.url);
    call.closed().await;
}

#[tokio::test]
async fn what_is_held_back_is_bounded_and_arrives_in_order() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.always(Act::Step);
    for (size, is_background) in [(600 << 10, false), (1, true)] {
        let request = gateway.post("/v1/responses", json!({"stream": true, "background": is_background}));
        let opening = tokio::spawn(request.stream());
        let created = json!({"type": "response.created", "response": {"instructions": "x".repeat(size)}});
        let mut call = engine.call().await;
        call.begin().await;
        call.event(&created).await;
        assert!(opening.await.unwrap().event().await.parse::<Value>().unwrap() == created);
    }
}

#[tokio::test]
async fn a_worker_that_answers_429_rests_once_another_has_served() {
    let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
    for retry_after in ["60", &in_an_hour] {
        let [a, b] = Engine::vllm().ranks(2).several().await;
        let gateway = Gateway::scripted(FIRST, &[&a, &b], "").await;
        [&a, &b].iter().for_each(|engine| engine.once(Act::error(429)));
        gateway.chat().send().await.refused(429, "told to fail");
        assert_eq!(gateway.column("state").await, ["up"; 4]);

        a.once(Act::Step);
        let reply = gateway.chat().spawn();
        let busy = format!("HTTP/1.1 429 \r\nretry-after: {retry_after}\r\ncontent-length: 0\r\n\r\n");
        a.call().await.write(busy).await;
        assert_eq!(reply.await.unwrap().ok().engine(), b.url);
        assert_eq!(gateway.chat().send().await.ok().engine(), b.url);
        assert_eq!((a.count(), gateway.failures().await), (2, 0.0));
    }
}

#[tokio::test]
async fn a_429_spends_no_retry_budget() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "[retries]\nbudget = 0.0").await;
    [&a, &b].iter().for_each(|engine| engine.always(Act::error(429)));
    for _ in 0..110 {
        assert_eq!(gateway.chat().send().await.status, 429);
    }
    b.always(Act::Answer);
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn a_404_makes_the_health_check_look_again() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], NO_CHECKS).await;
    engine.forget();
    engine.once(Act::error(404));
    assert_eq!(gateway.chat().send().await.status, 404);
    eventually("the worker is checked", async || !engine.probes().is_empty()).await;
}

#[tokio::test]
async fn a_request_leaves_a_worker_that_is_out_of_reach() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "[health]\ninterval = '50ms'\ntimeout = '1s'").await;
    a.once(Act::Step);
    let reply = gateway.chat().spawn();
    let left_open = a.call().await;
    a.die().await;
    assert_eq!(reply.await.unwrap().ok().engine(), b.url);
    left_open.closed().await;
}

#[tokio::test]
async fn a_stalled_request_moves_only_if_it_has_somewhere_to_go() {
    let [a, b, lone] = Engine::vllm().several().await;
    let (pair, alone) = (Gateway::scripted(FIRST, &[&a, &b], "").await, Gateway::before(&[&lone], "").await);
    for (gateway, engine) in [(&pair, &a), (&alone, &lone)] {
        gateway.streamed_chat().send().await.ok();
        engine.always(Act::Step);
    }
    let staying = alone.streamed_chat().spawn();
    let mut slow = lone.call().await;
    let moving = pair.streamed_chat().spawn();
    let stalled = a.call().await;
    assert_eq!(moving.await.unwrap().ok().engine(), b.url);
    stalled.closed().await;
    assert_eq!(pair.failures().await, 1.0);

    slow.begin().await;
    slow.finish().await;
    staying.await.unwrap().ok();
    assert_eq!(lone.count(), 2);
}

#[tokio::test]
async fn a_prompt_that_is_too_long_goes_to_a_longer_context() {
    let [short, also_short, long] = Engine::vllm().several().await;
    for (engine, context) in [(&short, 4096), (&also_short, 4096), (&long, 65536)] {
        engine.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": context}]}));
    }
    let gateway = Gateway::scripted(FIRST, &[&short, &also_short, &long], "").await;
    let too_long = |tokens| {
        let message = format!("This model's maximum context length is {tokens} tokens.");
        Act::Reply(400, json!({"error": {"message": message}}).to_string())
    };
    short.always(too_long(4096));
    assert_eq!(gateway.chat().send().await.ok().engine(), long.url);
    long.always(too_long(65536));
    gateway.chat().send().await.refused(400, "65536");
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn a_kept_connection_that_closes_after_work_is_no_reason_to_resend() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("[retries]\nattempts = 1\n{NO_CHECKS}")).await;
    gateway.chat().send().await.ok();
    engine.once(Act::Step);
    let reply = gateway.chat().spawn();
    let call = engine.call().await;
    assert!(call.request.earlier > 0);
    // This is the work, and no wait for the gateway.
    tokio::time::sleep(Duration::from_millis(500)).await;
    drop(call);
    reply.await.unwrap().refused(502, "worker");
    assert_eq!(engine.count(), 2);
}

#[tokio::test]
async fn a_passthrough_routes_server_errors_count_and_its_client_errors_do_not() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "passthrough = ['/upload']").await;
    for (status, failures) in [(400, 0.0), (500, 1.0), (503, 2.0)] {
        engine.once(Act::error(status));
        gateway.post("/upload", "audio").send().await.refused(status, "told to fail");
        assert_eq!(gateway.failures().await, failures);
    }
    gateway.settles().await;
}

#[tokio::test]
async fn running_out_of_descriptors_is_no_workers_fault() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], &format!("passthrough = ['/upload']\n{NO_CHECKS}")).await;
    // This closes the connections that the gateway has kept.
    engine.die().await;
    engine.revive();
    let limit = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Pid::from_raw(gateway.pid() as i32), Resource::Nofile, limit).unwrap().current
    };
    for path in [CHAT, "/upload"] {
        let mut client = gateway.raw().await;
        client.send("GET /health HTTP/1.1\r\nhost: a\r\n\r\n").await;
        client.until("alive\"}").await;
        let former = limit(Some(0));
        client.send(format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{{}}")).await;
        let answer = client.until("}").await;
        limit(former);
        assert!(answer.starts_with("HTTP/1.1 503") && answer.contains("descriptors"), "{answer}");
    }
    gateway.logs("out of file descriptors").await;
    assert_eq!(gateway.failures().await, 0.0);
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn of_two_pools_with_one_model_the_one_that_can_serve_does() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::before(&[&a], &(pool("other", "round_robin", &[&b]) + QUICK_CHECKS)).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), a.url);
    a.die().await;
    assert_eq!(gateway.chat().send().await.ok().engine(), b.url);
    gateway.reaches(&["down", "up"]).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), b.url);
    a.revive();
    gateway.reaches(&["up", "up"]).await;
    assert_eq!(gateway.chat().send().await.ok().engine(), a.url);
}

#[tokio::test]
async fn an_unknown_model_is_looked_for_before_it_is_refused_or_guessed() {
    for has_two_pools in [false, true] {
        let [a, b] = Engine::generic().several().await;
        let pools = match has_two_pools {
            true => pool("one", "round_robin", &[&a]) + &pool("two", "round_robin", &[&b]),
            false => pool("one", "round_robin", &[&a, &b]),
        };
        let gateway = Gateway::start(&(pools + NO_CHECKS)).await;
        b.page("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "new"}]}));
        assert_eq!(gateway.post(CHAT, json!({"model": "new"})).send().await.ok().engine(), b.url);
    }
}

#[tokio::test]
async fn a_reply_with_two_lengths_is_an_error_unless_they_agree() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.always(Act::Step);
    for (second, status) in [(2, 200), (4, 502)] {
        let reply = gateway.chat().spawn();
        let head = format!("HTTP/1.1 200 \r\nconnection: close\r\ncontent-length: 2\r\ncontent-length: {second}");
        engine.call().await.write(head + "\r\n\r\n{}  ").await;
        assert_eq!(reply.await.unwrap().status, status);
    }
}

#[tokio::test]
async fn an_upload_goes_on_after_an_informational_reply() {
    let engine = Engine::generic().sends_hints().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.always(Act::Reply(200, "{}".into()));
    gateway.post(CHAT, format!("{{{}}}", " ".repeat(16 << 20))).send().await.ok();
}

#[tokio::test]
async fn a_chunk_with_only_a_role_ends_prefill_while_it_is_held() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], NO_CHECKS).await;
    engine.once(Act::Step);
    let reply = gateway.post(CHAT, streamed_chat(&"word ".repeat(2_000_000))).spawn();
    let mut call = engine.call().await;
    call.begin().await;
    assert!(gateway.column("queued_tokens").await[0].as_f64() > Some(0.0));
    call.event(json!({"choices": [{"delta": {"role": "assistant"}}]})).await;
    eventually("prefill is over", async || gateway.column("queued_tokens").await == [0.0]).await;
    drop(call);
    reply.await.unwrap().refused(502, "worker");
}

#[tokio::test]
async fn a_connection_to_a_worker_has_keepalive() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let (call, _stream) = engine.streaming(gateway.streamed_chat()).await;
    let ends = [call.socket.peer_addr(), call.socket.local_addr()].map(|end| format!(":{:04X}", end.unwrap().port()));
    // In Linux's table of sockets, timer 2 is keepalive's.
    let is_armed = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, from, to, _, _, timer, ..] => {
            from.ends_with(&ends[0]) && to.ends_with(&ends[1]) && timer.starts_with("02:")
        }
        _ => false,
    };
    eventually("the timer runs", async || std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(is_armed))
        .await;
}
