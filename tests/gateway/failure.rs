//! Workers that fail and clients that leave.

use std::time::Duration;

use crate::support::*;

const FIRST: &str = "fn pick(req, targets) { targets[0] }";

#[tokio::test]
async fn start_up_waits_for_no_worker_and_readiness_needs_one() {
    let ([a, b], (prefill, decode)) = (Engine::vllm().several().await, Engine::sglang().pair().await);
    for (first, second, ready_with_one) in [(&a, &b, 200), (&prefill, &decode, 503)] {
        tokio::join!(first.die(), second.die());
        let gateway = Gateway::before(&[first, second], QUICK_CHECKS).await;
        gateway.get("/health").send().await.ok();
        gateway.get("/ready").send().await.refused(503, "worker");
        gateway.chat().send().await.refused(503, "worker");
        first.revive();
        gateway.reaches(&["up", "down"]).await;
        assert_eq!(gateway.get("/ready").send().await.status, ready_with_one);
        second.revive();
        gateway.reaches(&["up", "up"]).await;
        gateway.get("/ready").send().await.ok();
        gateway.chat().send().await.ok();
    }
}

#[tokio::test]
async fn a_name_that_does_not_resolve_is_a_worker_that_is_down() {
    let engine = Engine::generic().start().await;
    // Too long for a DNS label, so no name server is asked.
    let nameless = format!("http://{}.invalid", "x".repeat(70));
    let gateway = Folder::new().serve(&["--worker", &nameless, "--worker", &engine.url]).await;
    gateway.reaches(&["down", "up"]).await;
    gateway.logs("does not resolve").await;
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn health_checks_generate_nothing_and_leave_the_load_alone() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "[health]\ninterval = '10ms'").await;
    let mut streams = Vec::new();
    for _ in 0..8 {
        streams.push(engine.streaming(gateway.streamed_chat()).await);
    }
    let checks = || engine.probes().iter().filter(|path| *path == "/ready").count();
    let enough = checks() + 20;
    eventually("twenty checks have passed", async || checks() > enough).await;
    assert!(!engine.probes().iter().any(|path| path.starts_with("/health")));
    engine.page("/ready", 503, "");
    gateway.reaches(&["down"]).await;
    engine.page("/ready", 200, "");
    gateway.reaches(&["up"]).await;
    assert_eq!(gateway.column("inflight").await, [8]);
    for (mut call, stream) in streams {
        call.finish().await;
        stream.rest().await.ok();
    }
    gateway.settles().await;
}

#[tokio::test]
async fn a_client_that_leaves_frees_every_leg_and_costs_no_worker_anything() {
    let ([a, b], (prefill, decode)) = (Engine::vllm().several().await, Engine::sglang().pair().await);
    for (engines, legs) in [([&a, &b], &[&a][..]), ([&prefill, &decode], &[&prefill, &decode])] {
        let gateway = Gateway::scripted(FIRST, &engines, "").await;
        legs.iter().for_each(|engine| engine.always(Act::Hang));
        let clients = Vec::from_iter((0..25).flat_map(|_| [gateway.chat().spawn(), gateway.chat().http2().spawn()]));
        futures::future::join_all(legs.iter().map(|engine| engine.has_open(50))).await;
        clients.iter().for_each(|client| client.abort());

        for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
            let (call, stream) = legs.last().unwrap().streaming(request).await;
            drop(stream);
            call.closed().await;
        }
        futures::future::join_all(legs.iter().map(|engine| engine.has_open(0))).await;
        gateway.settles().await;
        assert_eq!(gateway.metric("shunter_requests_total", &[r#"code="499""#]).await, 52.0);
        assert_eq!((gateway.failures().await, b.count()), (0.0, 0));
    }
}

#[tokio::test]
async fn a_clients_4xx_is_not_retried_or_held_against_the_worker() {
    let [a, b] = Engine::generic().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "").await;
    for status in [400, 401, 404, 422].repeat(10) {
        a.once(Act::error(status));
        assert_eq!(gateway.chat().send().await.status, status);
    }
    assert_eq!(gateway.chat().send().await.ok().engine(), a.url);
    assert_eq!((gateway.failures().await, b.count()), (0.0, 0));
}

#[tokio::test]
async fn each_attempt_carries_its_own_targets_fields_at_any_size() {
    let (a, b) = (Engine::sglang().ranks(2).start().await, Engine::vllm().ranks(2).start().await);
    let c = Engine::sglang().ranks(12).start().await;
    let script = "fn pick(req, targets) { targets[[0, 2, -1][req.attempt - 1]] }";
    let gateway = Gateway::scripted(script, &[&a, &b, &c], "").await;
    for body in [chat("hi"), chat(&"x".repeat(2 << 20))] {
        a.once(Act::error(503));
        b.once(Act::error(503));
        assert_eq!(gateway.post(CHAT, &body).send().await.ok().engine(), c.url);
        assert_eq!([&a, &b, &c].map(|engine| engine.last().rank), [Some(0), Some(1), Some(11)]);
        assert!(b.last().json == body && c.last().json == with(body, json!({"routed_dp_rank": 11})));
    }
    assert_eq!(gateway.metric("shunter_retries_total", &[]).await, 4.0);
}

#[tokio::test]
async fn a_retry_leaves_a_dead_worker_however_warm_it_is_and_however_many_ranks_it_has() {
    for policy in ["cache_aware", "round_robin"] {
        let [a, b] = Engine::vllm().ranks(8).several().await;
        let gateway = Gateway::start(&(pool("main", policy, &[&a, &b]) + NO_CHECKS)).await;
        let body = chat(&"warm ".repeat(500));
        assert_eq!(gateway.post(CHAT, &body).send().await.ok().engine(), a.url);
        a.die().await;
        assert_eq!(gateway.post(CHAT, &body).send().await.ok().engine(), b.url);
        assert!(gateway.metric("shunter_retries_total", &[]).await <= 1.0);
    }
}

#[tokio::test]
async fn a_failure_is_retried_until_the_client_has_a_byte() {
    let [a, b] = Engine::generic().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "[health]\neject_after = 99").await;
    for act in [Act::Reset, Act::error(500), Act::error(502), Act::error(504)] {
        a.always(act);
        assert_eq!(gateway.streamed_chat().send().await.ok().engine(), b.url);
    }
    a.always(Act::Step);
    for start in ["nonsense\r\n\r\n", "HTTP/1.1 200 OK\r\n", "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"] {
        let reply = gateway.chat().spawn();
        a.call().await.write(start).await;
        assert_eq!(reply.await.unwrap().ok().engine(), b.url);
    }
}

#[tokio::test]
async fn retries_stay_within_their_budget_and_a_request_that_fails_everywhere_ejects_nobody() {
    let engine = Engine::sglang().ranks(4).start().await;
    let gateway = Gateway::before(&[&engine], "[retries]\nbudget = 0.1").await;
    engine.always(Act::error(500));
    for sent in 0..300 {
        gateway.chat().send().await.refused(500, "told to fail");
        assert!(sent > 0 || engine.count() == 3);
    }
    // A pool starts with a hundred retries saved up.
    assert!((425..=430).contains(&engine.count()), "{}", engine.count());
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn a_stale_connection_costs_no_request() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "[retries]\nattempts = 1").await;
    engine.behave(|request| if request.earlier > 0 { Act::Reset } else { Act::Answer });
    for body in [chat("hi"), chat("hi"), chat(&"x".repeat(1 << 20))] {
        gateway.post(CHAT, body).send().await.ok();
    }
    assert!(engine.count() > 3);
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn a_stuck_rank_is_set_aside_alone_and_comes_back_gradually() {
    let engine = Engine::sglang().ranks(4).start().await;
    let script = "fn pick(req, targets) { targets.prefer(targets.rank == 2).next() }";
    let config = |patience| {
        pool("main", "policy.rhai", &[&engine])
            + &format!("[health]\neject_for = '3s'\n[timeouts]\nwhole_answer = '{patience}'")
    };
    let gateway = Folder::new().file("policy.rhai", script).start(&config("500ms")).await;
    engine.behave(|request| if request.rank == Some(2) { Act::Hang } else { Act::Answer });
    for reply in [(); 3].map(|()| gateway.chat().spawn()) {
        reply.await.unwrap().ok();
    }
    assert_eq!(gateway.column("state").await, ["up", "up", "ejected", "up"]);
    gateway.reconfigure(&config("1h")).await;
    gateway.reaches(&["up"; 4]).await;

    engine.once(Act::Step);
    let trial = gateway.chat().spawn();
    let mut call = engine.call().await;
    gateway.chat().send().await.ok();
    assert!(call.request.rank == Some(2) && engine.last().rank != Some(2));
    call.reply(200, "application/json", "{}").await;
    trial.await.unwrap().ok();
    engine.always(Act::Answer);
    gateway.chat().send().await.ok();
    assert_eq!(engine.last().rank, Some(2));
}

#[tokio::test]
async fn a_cut_answer_never_looks_complete_and_is_not_replayed() {
    let [a, b] = Engine::generic().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "[health]\neject_after = 99").await;
    a.always(Act::Cut(2));
    for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
        let reply = request.send().await;
        assert!(reply.is_cut && !reply.text().contains("[DONE]"), "{reply:?}");
        assert!(reply.events().len() == 3 && reply.events()[2].contains("worker_failed"), "{reply:?}");
    }
    for request in [gateway.chat(), gateway.chat().http2()] {
        assert!(request.send().await.is_cut);
    }

    // This worker ends its streams by closing, so only `[DONE]` marks the end.
    a.always(Act::Step);
    for (events, is_cut) in
        [("data: {\"a\":\"data: [DONE]\"}\n\n", true), ("data: a\n\ndata: {\"a", true), ("data: [DONE]\n\n", false)]
    {
        let reply = gateway.streamed_chat().spawn();
        a.call().await.write(format!("HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{events}")).await;
        assert_eq!(reply.await.unwrap().is_cut, is_cut, "{events}");
    }
    gateway.settles().await;
    assert_eq!((gateway.metric("shunter_requests_total", &[r#"code="502""#]).await, b.count()), (6.0, 0));
}

#[tokio::test]
async fn a_silent_worker_times_out_but_a_long_stream_does_not() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "[timeouts]\nfirst_byte = '1s'\nwhole_answer = '1s'\nidle = '1s'").await;
    engine.behave(|request| match request.json["user"].as_str() {
        Some("mute") => Act::Hang,
        Some("long") => Act::Slowly(Duration::from_millis(50)),
        _ => Act::Step,
    });
    let (stalled, stream) = engine.streaming(gateway.streamed_chat()).await;
    let only_head = gateway.streamed_chat().spawn();
    let mut headed = engine.call().await;
    headed.begin().await;
    let long = gateway.post(CHAT, json!({"user": "long", "stream": true, "max_tokens": 30})).spawn();
    for mute in [false, true].map(|stream| gateway.post(CHAT, json!({"user": "mute", "stream": stream})).spawn()) {
        mute.await.unwrap().refused(504, "in time");
    }
    only_head.await.unwrap().refused(504, "in time");
    let reply = stream.rest().await;
    assert!(reply.is_cut && reply.text().contains("worker_timeout"), "{reply:?}");
    tokio::join!(stalled.closed(), headed.closed(), engine.has_open(0));
    assert_eq!(long.await.unwrap().ok().events().len(), 31);
}

#[tokio::test]
async fn a_worker_that_accepts_no_connection_times_out() {
    // Once a listener's backlog is full, the kernel ignores further attempts to connect.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, _listener) = (socket.local_addr().unwrap(), socket.listen(0).unwrap());
    let _fills_backlog = tokio::net::TcpStream::connect(address).await.unwrap();
    let workers = pool_of("main", "round_robin", &[format!("{{ url = 'http://{address}' }}")]);
    let gateway = Gateway::start(&(workers + "[timeouts]\nconnect = '100ms'")).await;
    gateway.logs("cannot connect: timed out").await;
}

#[tokio::test]
async fn an_error_within_a_good_stream_is_passed_on_and_held_against_the_target() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for (code, blamed) in [(400, 0.0), (500, 1.0)] {
        engine.once(Act::Step);
        let reply = gateway.post(CHAT, streamed_chat(&format!("{code} ").repeat(9000))).spawn();
        let mut call = engine.call().await;
        call.begin().await;
        call.event(json!({"error": {"message": "no", "code": code}})).await;
        call.finish().await;
        assert!(reply.await.unwrap().text().contains(r#""message":"no""#));
        gateway.settles().await;
        assert_eq!(gateway.failures().await, blamed);
        assert_eq!(gateway.metric("shunter_requests_total", &[&format!("code=\"{code}\"")]).await, 1.0);
    }
    assert_eq!(gateway.column("prefill_rate").await, [10_000.0]);
}

#[tokio::test]
async fn an_http_1_0_client_is_told_of_a_cut_even_within_an_event() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.once(Act::Step);
    let (mut raw, body) = (gateway.raw().await, streamed_chat("hi").to_string());
    raw.send(format!("POST {CHAT} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len())).await;
    let mut call = engine.call().await;
    call.begin().await;
    call.chunk("data: first\n\ndata: {\"half").await;
    raw.until("half").await;
    call.reset();
    assert!(raw.rest().await.starts_with("\n\nevent: error\ndata: {"));
}

#[tokio::test]
async fn a_named_error_event_is_counted_but_blames_nobody() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for (path, name, errors) in [
        ("/v1/messages", "error", 1.0),
        ("/v1/responses", "response.failed", 2.0),
        ("/v1/responses", "response.completed", 2.0),
    ] {
        engine.once(Act::Step);
        let reply = gateway.post(path, json!({"stream": true})).spawn();
        let mut call = engine.call().await;
        call.begin().await;
        call.chunk(format!("event: {name}\ndata: {}\n\n", json!({"delta": "event: error\n"}))).await;
        call.finish().await;
        assert!(reply.await.unwrap().text().contains(name));
        gateway.settles().await;
        assert_eq!(gateway.metric("shunter_errors_total", &["stream_error"]).await, errors);
    }
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn bytes_after_the_body_do_not_cost_the_answer() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.once(Act::Step);
    let (mut raw, body) = (gateway.raw().await, streamed_chat("hi").to_string());
    raw.send(format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}", body.len())).await;
    let mut call = engine.call().await;
    raw.send("\r\n").await;
    call.begin().await;
    call.event("first").await;
    raw.until("first").await;
    call.finish().await;
    assert!(raw.rest().await.ends_with("0\r\n\r\n"));

    for size in [10, 10_000] {
        let (mut raw, body) = (gateway.raw().await, streamed_chat(&"a".repeat(size)).to_string());
        raw.send(format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}x", body.len())).await;
        assert!(raw.rest().await.ends_with("[DONE]\n\n\r\n0\r\n\r\n"));
        assert_eq!(engine.last().text(), body);
    }
}

#[tokio::test]
async fn what_costs_the_engine_nothing_is_never_held() {
    let engine = Engine::vllm().start().await;
    let gateway =
        Gateway::scripted("fn pick(req, targets) { targets.min_by(targets.inflight); hold(0) }", &[&engine], "").await;
    gateway.post("/tokenize", json!({"model": MODEL, "prompt": "hi"})).send().await.ok();
}
