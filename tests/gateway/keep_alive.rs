//! Comments that keep a silent stream's connection open, and errors that come after them.

use std::process::Command;
use std::time::Duration;

use tokio::net::UnixStream;

use crate::support::*;

const QUICK: &str = "[timeouts]\nkeep_alive = '30ms'\n";
const COMMENT: &str = ": keep-alive\n\n";
const STREAMS: [&str; 5] = [CHAT, "/v1/completions", "/generate", "/v1/responses", "/v1/messages"];

/// The error that a stream ends in, as SDKs look for it.
fn error_of(reply: &Reply) -> Value {
    let text = reply.text().replace(COMMENT, "");
    let data = text.strip_prefix("event: error\ndata: ").unwrap_or_else(|| panic!("{reply:?}"));
    let event: Value = data.parse().unwrap();
    assert!(reply.status == 200 && reply.is_cut && event["type"] == "error", "{reply:?}");
    event["error"].clone()
}

#[tokio::test]
async fn a_stream_gets_comments_before_its_first_token_and_is_still_retried() {
    let engines = Engine::sglang().several::<2>().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { targets[0] }", &engines.each_ref(), QUICK).await;
    for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
        engines[0].once(Act::Step);
        let mut stream = request.stream().await;
        assert_eq!((stream.status, stream.event().await, stream.event().await), (200, "".into(), "".into()));
        assert_eq!(stream.headers["x-accel-buffering"], "no");
        assert!(stream.headers.contains_key("x-request-id"));
        engines[0].call().await.reply(503, "text/plain", "busy").await;
        assert_eq!(stream.rest().await.ok().events().len(), 4);
    }
}

#[tokio::test]
async fn a_queued_stream_gets_comments_and_then_the_gateways_error_as_an_event() {
    let engine = Engine::sglang().start().await;
    let rules = format!("{QUICK}queue = '300ms'\n");
    let gateway = Gateway::scripted("fn pick(req, targets) { hold(0) }", &[&engine], &rules).await;
    for reply in STREAMS.map(|path| gateway.post(path, streamed_chat("hi")).spawn()) {
        assert_eq!(error_of(&reply.await.unwrap())["code"], "queue_timeout");
    }
    gateway.chat().send().await.refused(503, "No worker became free");
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_requests_total", &["code=\"503\""]).await, 6.0);
}

#[tokio::test]
async fn a_workers_late_error_keeps_its_words_in_every_shape() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], QUICK).await;
    for (status, body, words) in [
        (400, "{\n\"error\": {\"message\": \"too\\nlong\"}}", "too\nlong"),
        (400, r#"{"object":"error","message":"too long"}"#, "too long"),
        (400, r#"{"error":"too long"}"#, "too long"),
        (404, "<html>", "404"),
        (200, r#"{"choices":[]}"#, "not with a stream"),
    ] {
        engine.once(Act::Step);
        let stream = gateway.streamed_chat().stream().await;
        engine.call().await.reply(status, "application/json", body).await;
        let error = error_of(&stream.rest().await);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_requests_total", &["code=\"400\""]).await, 3.0);
    assert_eq!(gateway.failures().await, 0.0);
}

#[tokio::test]
async fn a_pause_gets_comments_between_events_only() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], QUICK).await;
    let (mut call, mut stream) = engine.streaming(gateway.streamed_chat()).await;
    let (_other_call, mut other) = engine.streaming(gateway.streamed_chat()).await;
    assert_eq!(stream.event().await, "");
    call.chunk("data: half").await;
    // The other stream's comments show that some were due meanwhile.
    for _ in 0..10 {
        other.event().await;
    }
    call.chunk(" and half\n\n").await;
    call.finish().await;
    assert_eq!(stream.rest().await.ok().events(), ["half and half", "[DONE]"]);
}

#[tokio::test]
async fn an_error_event_with_no_code_is_not_held_against_the_worker() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.once(Act::Step);
    let reply = gateway.post("/generate", json!({"text": "hi", "stream": true})).spawn();
    let mut call = engine.call().await;
    call.begin().await;
    call.event(r#"{"error":{"message":"top_p must be in (0, 1]"}}"#).await;
    call.finish().await;
    assert!(reply.await.unwrap().text().contains("top_p must be"));
    gateway.settles().await;
    assert_eq!(gateway.failures().await, 0.0);
}

/// Both sides have their defaults, so the silence must outlast nginx's minute.
#[tokio::test]
#[ignore = "needs nginx, and over a minute"]
async fn a_long_silence_outlasts_nginx() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let folder = Folder::new();
    let (socket, address) = (folder.path("socket"), &gateway.address);
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};"));
    let site = format!("server {{ listen unix:{}; location / {{ proxy_pass http://{address}; }} }}", socket.display());
    let http = format!("http {{ access_log off; {} {site} }}", temporary.concat());
    folder.write("nginx.conf", format!("daemon off; master_process off; pid pid; events {{}} {http}"));
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path(""));
    let _nginx = tokio::process::Command::from(command).kill_on_drop(true).spawn().expect("nginx is on the PATH");
    eventually("nginx listens", async || UnixStream::connect(&socket).await.is_ok()).await;

    engine.once(Act::Step);
    let started = std::time::Instant::now();
    let mut stream = gateway.streamed_chat().stream_over(UnixStream::connect(&socket).await.unwrap()).await;
    while started.elapsed() < Duration::from_secs(65) {
        assert_eq!(stream.event().await, "");
    }
    let mut call = engine.call().await;
    call.begin().await;
    call.event("at last").await;
    call.finish().await;
    assert_eq!(stream.rest().await.ok().events(), ["at last", "[DONE]"]);
}
