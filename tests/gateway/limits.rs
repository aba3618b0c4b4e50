//! Each limit refuses the client that exceeds it, while others go on. Each gateway here dies if it asks for more
//! memory than its cap.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::*;

const UPLOAD: &str = "/v1/audio/transcriptions";

/// Memory that is only reserved counts too.
fn capped() -> Folder {
    Folder::new().through(&["sh", "-c", r#"ulimit -d 393216 && exec "$@""#, "sh"])
}

/// Threads are fixed, since each has a stack under the cap.
fn config(policy: &str, engine: &Engine, more: &str) -> String {
    format!("server.threads = 2\n{}{more}", pool("main", policy, &[engine]))
}

async fn start(more: &str) -> (Engine, Gateway) {
    let engine = Engine::generic().start().await;
    let gateway = capped().start(&config("round_robin", &engine, more)).await;
    (engine, gateway)
}

/// Sends `start`, then a space at a time, and gives what comes back before the gateway hangs up.
async fn trickle(address: &str, start: String) -> String {
    let mut client = Raw::connect(address).await;
    client.send(start).await;
    let closed = async {
        let mut byte = [0];
        loop {
            tokio::select! {
                _ = client.socket.peek(&mut byte) => return client.rest().await,
                () = tokio::time::sleep(Duration::from_millis(20)) => client.send(" ").await,
            };
        }
    };
    within("the gateway to hang up", closed).await
}

/// Posts over HTTP/2 a body that never comes, and gives the answer's status.
async fn withhold_body(gateway: &Gateway, path: &str) -> u16 {
    let socket = TokioIo::new(gateway.raw().await.socket);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let body = StreamBody::new(futures::stream::pending::<std::io::Result<Frame<Bytes>>>());
    let request = http::Request::post(format!("http://gateway{path}")).body(body).unwrap();
    within("an answer's head", sender.send_request(request)).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn an_oversize_body_is_refused_however_it_is_sent() {
    let (engine, gateway) = start("[limits]\nbody = 1000").await;
    let padded = |size: usize| gateway.post(CHAT, format!("{{{}}}", " ".repeat(size - 2)));
    padded(1000).send().await.ok();
    for request in [padded(1001), padded(4 << 20), padded(4 << 20).http2()] {
        request.send().await.refused(413, "limit");
    }
    for (header, body) in [
        ("content-length: 99999999999999", String::new()),
        ("transfer-encoding: chunked", format!("ffffff\r\n{:2000}", "")),
    ] {
        let mut client = gateway.raw_chat(&[header]).await;
        client.send(body).await;
        assert!(client.until("\r\n").await.contains(" 413 "));
    }
    assert_eq!(engine.count(), 1);
    gateway.settles().await;
}

#[tokio::test]
async fn bodies_share_a_budget_that_only_bytes_received_and_still_needed_use() {
    let (engine, gateway) = start("[limits]\nbody = 100_000\nbuffered = 150_000").await;
    let large = || gateway.post(CHAT, streamed_chat(&"x".repeat(90_000)));
    let mut uploading = gateway.raw_chat(&["content-length: 100000"]).await;
    let _answering = engine.streaming(large()).await;
    large().send().await.ok();

    uploading.send([b' '; 99_000]).await;
    eventually("the upload is counted", async || gateway.status().await["buffered_bytes"] == 99_000).await;
    large().send().await.refused(503, "no room");
    gateway.chat().send().await.ok();
    drop(uploading);
    eventually("there is room again", async || large().send().await.status == 200).await;
}

#[tokio::test]
async fn bodies_that_are_only_declared_take_no_room() {
    let (_engine, gateway) = start("").await;
    let mut clients = Vec::new();
    for _ in 0..100 {
        let mut client = gateway.raw_chat(&["content-length: 60000000", "expect: 100-continue"]).await;
        client.until("100 Continue").await;
        client.send("{").await;
        clients.push(client);
    }
    eventually("their first bytes are read", async || gateway.status().await["buffered_bytes"] == 100).await;
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn large_bodies_past_the_budget_are_refused_however_many_come_at_once() {
    let (_engine, gateway) = start("[limits]\nbody = '16MiB'\nbuffered = '33MiB'").await;
    let most = vec![b' '; 15 << 20];
    // None ever ends. Together they are more than the cap.
    let uploads = ["content-length: 16777216\r\n\r\n", "transfer-encoding: chunked\r\n\r\nffffff\r\n"].repeat(16);
    let mut answers = FuturesUnordered::from_iter(uploads.iter().map(async |framing| {
        let mut client = gateway.raw().await;
        client.send(format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\n{framing}")).await;
        client.send(&most).await;
        client.until("\r\n").await
    }));
    for _ in 2..uploads.len() {
        assert!(answers.next().await.unwrap().contains(" 503 "));
    }
    eventually("a small request is served", async || gateway.chat().send().await.status == 200).await;
    drop(answers);
    gateway.settles().await;
}

#[tokio::test]
async fn a_full_queue_keeps_no_more_bodies_than_its_limit() {
    let engine = Engine::generic().start().await;
    let script = "fn pick(req, targets) { if req.tokens > 1000 { hold(0) } else { targets.next() } }";
    let config = config("policy.rhai", &engine, "[limits]\nqueue_bytes = '9MiB'");
    let gateway = capped().file("policy.rhai", script).start(&config).await;
    let large = Bytes::from(chat(&"x".repeat(4 << 20)).to_string());
    let _held = [(); 2].map(|()| gateway.chat().body(large.clone()).spawn());
    gateway.queues(2).await;
    for _ in 0..4 {
        gateway.chat().body(large.clone()).send().await.refused(429, "queue is full");
        gateway.chat().send().await.ok();
    }
    eventually("only the held bodies remain", async || gateway.status().await["buffered_bytes"] == 2 * large.len())
        .await;
}

#[tokio::test]
async fn json_that_is_too_deep_or_too_wide_is_refused() {
    let engine = Engine::generic().start().await;
    let gateway = capped().start(&config("cache_aware", &engine, "")).await;
    engine.always(Act::Reply(200, "{}".into()));
    let nested = |depth| gateway.post(CHAT, format!("{{\"messages\":{}{}}}", "[".repeat(depth), "]".repeat(depth)));
    nested(1_000_000).send().await.refused(400, "nest");
    nested(512).send().await.refused(400, "nest");
    nested(511).send().await.ok();
    gateway.post(CHAT, format!("{{{}\"a\":1}}", "\"a\":1,".repeat(100_000))).send().await.refused(400, "fields");
    gateway.post(CHAT, format!("{{{}\"a\":1}}", "\"a\":1,\"lora_id\":1,".repeat(2000))).send().await.ok();
    assert_eq!(engine.last().json, json!({"a": 1}));
}

#[tokio::test]
async fn a_head_that_is_too_large_is_refused_and_harms_no_worker() {
    let (engine, gateway) = start("").await;
    for headers in
        [["a: b"; 300].join("\r\n"), format!("a: {}", "x".repeat(70_000)), format!("a: {}", "x".repeat(3 << 20))]
    {
        let mut client = gateway.raw_chat(&[&headers, "connection: close", "content-length: 2"]).await;
        client.send("{}").await;
        let answer = client.rest().await;
        assert!(answer.is_empty() || answer.starts_with("HTTP/1.1 4"), "{answer}");
    }
    let half = "x".repeat(20_000);
    gateway.post(&format!("{CHAT}?{half}"), "{}").header("a", half).send().await.refused(431, "head");
    assert_eq!(engine.count(), 0);
    gateway.chat().header("cookie", "x".repeat(16_000)).send().await.ok();
}

#[tokio::test]
async fn a_slow_head_or_upload_is_ended() {
    let (engine, gateway) = start(&format!("passthrough = ['{UPLOAD}']\n[timeouts]\nclient = '300ms'")).await;
    let (mut call, stream) = engine.streaming(gateway.streamed_chat()).await;
    let head = trickle(&gateway.address, format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-endless:"));
    let uploads = [CHAT, UPLOAD].map(async |path| {
        let head = format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: 99999\r\n\r\n");
        let mut silent = gateway.raw().await;
        silent.send(&head).await;
        let (silence, trickling) = tokio::join!(silent.rest(), trickle(&gateway.address, head));
        assert!(silence.contains(" 408 ") && trickling.contains(" 408 "), "{path}: {silence}{trickling}");
    });
    let (head, _, over_http2) = tokio::join!(head, join_all(uploads), withhold_body(&gateway, CHAT));
    let mut half_a_preface = gateway.raw().await;
    half_a_preface.send("PRI * HTTP/2.0").await;
    assert_eq!((&*head, over_http2, &*half_a_preface.rest().await), ("", 408, ""));
    call.finish().await;
    stream.rest().await.ok();
    gateway.settles().await;
}

#[tokio::test]
async fn a_slow_head_or_body_is_ended_on_the_admin_listener_too() {
    let (_engine, gateway) = start("[timeouts]\nclient = '300ms'").await;
    let starts = ["x-endless:", "content-length: 99999\r\n\r\n"]
        .map(|rest| trickle(&gateway.admin_address, format!("POST /explain HTTP/1.1\r\nhost: localhost\r\n{rest}")));
    assert_eq!(join_all(starts).await, ["", ""]);
}

#[tokio::test]
async fn a_worker_is_not_blamed_for_an_upload_that_never_comes() {
    let (_engine, gateway) = start(&format!("passthrough = ['{UPLOAD}']\n[timeouts]\nwhole_answer = '300ms'")).await;
    assert_eq!(withhold_body(&gateway, UPLOAD).await, 408);
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_target_failures_total", &[]).await, 0.0);
}

#[tokio::test]
async fn a_client_that_does_not_read_slows_its_worker_and_is_dropped() {
    let (engine, gateway) = start("[timeouts]\nclient = '500ms'").await;
    for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
        let (call, _unread) = engine.streaming(request).await;
        let (mut worker, chunk, mut sent) =
            (Raw::from(call.socket), format!("100000\r\n{}\r\n", "x".repeat(1 << 20)), 0);
        while worker.send(&chunk).await {
            sent += 1;
            assert!(sent < 100, "the gateway took {sent} MiB, far more than the sockets hold");
        }
        gateway.settles().await;
    }
    assert_eq!(gateway.metric("shunter_target_failures_total", &[]).await, 0.0);
}

#[tokio::test]
async fn a_script_that_never_ends_is_stopped_and_counted() {
    let runaways = [
        "loop {}",
        "loop { try { loop {} } catch {} }",
        "deeper(0);",
        "let f = |f| f.call(f); f.call(f);",
        "let s = \"x\"; loop { s += s; }",
        "let a = [1]; loop { a = [a, a]; }",
        "let a = []; loop { a = [take(a)]; }",
        "let m = #{}; loop { m = #{ m: take(m) }; }",
        "let a = []; for i in 0..100 { a = [[[[[[[[take(a)]]]]]]]]; } loop { a.to_string(); }",
        "let s = \"{a:\"; s.pad(60000, '['); parse_json(s);",
        "let m = #{}; let i = 0; loop { m[`${i}`] = i; i += 1; }",
        "let a = []; a.pad(2000000000, 0);",
        "let s = \"\"; s.pad(2000000000, 'x');",
        "blob(2000000000);",
        "let s = \"\"; s.pad(60000, 'x'); s.replace(\"x\", s);",
        "let a = []; loop { a.push(targets.inflight + 1); }",
        "let a = []; a.pad(9000, 0); a.map(|x| { let b = []; b.pad(9000, 0); b.map(|y| y + 1).len() });",
        "let a = []; a.pad(9000, 0); a.dedup(|x, y| { loop {} });",
        "let k = \"\"; k.pad(60000, 'x'); let m = #{}; m[k] = 1; let a = []; a.pad(200, m); loop { let b = a; }",
        "sleep(100);",
        "loop { print(\"again\"); debug(\"again\"); }",
    ];
    let arms = runaways.iter().enumerate().map(|(number, code)| format!("if which == {number} {{ {code} }}\n"));
    let script = format!(
        "fn deeper(n) {{ deeper(n + 1) + 1 }}\nfn pick(req, targets) {{ let which = req.max_tokens;\n{} targets.next() }}",
        String::from_iter(arms)
    );
    let engine = Engine::generic().start().await;
    let started = Instant::now();
    let gateway = capped().file("policy.rhai", script).start(&config("policy.rhai", &engine, "")).await;
    for (number, code) in runaways.iter().enumerate() {
        gateway.post(CHAT, json!({"max_tokens": number})).send().await.ok();
        gateway.chat().send().await.ok();
        assert_eq!(gateway.metric("shunter_script_errors_total", &[]).await, number as f64 + 1.0, "{code}");
    }
    assert!(gateway.log().matches("again").count() as u64 <= 20 * (started.elapsed().as_secs() + 2));
}

#[tokio::test]
async fn hashing_makes_no_copy_of_a_body() {
    const SIZE: usize = 12 << 20;
    let engine = Engine::generic().limit(SIZE / 2).start().await;
    let gateway = capped().start(&config("cache_aware", &engine, "")).await;
    let peak = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    gateway.chat().send().await.ok();
    let before = peak();
    // Each id takes two bytes here, and would take four in a copy.
    let ids = format!(r#"{{"prompt":[{}1]}}"#, "1,".repeat(SIZE / 2));
    assert_eq!(gateway.post("/v1/completions", ids).send().await.status, 413);
    assert!(peak() - before < 5 * SIZE / 2, "it took {} MiB", (peak() - before) >> 20);
}
