//! The access log and traces.

use rustix::process::Signal;

use crate::support::*;

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const PARENT: &str = "00000000000000ab";

fn traceparent(flags: &str) -> String {
    format!("00-{TRACE}-{PARENT}-{flags}")
}

async fn exporting_to(url: &str, more: &str) -> (Engine, Gateway) {
    let engine = Engine::generic().start().await;
    let config = pool("main", "round_robin", &[&engine]) + &format!("[telemetry.otlp]\nurl = '{url}'\n{more}");
    (engine, Gateway::start(&config).await)
}

/// A fake engine serves as one.
async fn collector(act: Act) -> Engine {
    let collector = Engine::generic().start().await;
    collector.always(act);
    collector
}

fn spans(collector: &Engine) -> Vec<Value> {
    let posted = |post: &Received| post.json["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone();
    collector.received().iter().flat_map(|post| posted(post)).collect()
}

#[tokio::test]
async fn the_access_log_says_where_a_request_went_and_holds_no_secret() {
    let (prefill, decode) = (Engine::sglang().prefill().start().await, Engine::sglang().decode().start().await);
    let config =
        pool("main", "round_robin", &[&prefill, &decode]) + "[tenants.lab]\nkeys = 'secret-key'\n" + ACCESS_LOG;
    let gateway = Gateway::start(&config).await;
    gateway.get("/health").send().await.ok();
    let request = gateway.post(&format!("{CHAT}?secret=1"), streamed_chat("secret prompt")).key("secret-key");
    request.header("x-request-id", r#"a"b\c"#).header("traceparent", traceparent("01")).send().await.ok();
    gateway.access_log(1).await;
    gateway.post(CHAT, chat("hi")).key("secret-guess").send().await.refused(401, "not valid");

    let [served, refused] = gateway.access_log(2).await.try_into().unwrap();
    let expected = json!({
        "request_id": r#"a"b\c"#, "trace_id": TRACE, "client": "127.0.0.1", "tenant": "lab", "method": "POST",
        "route": CHAT, "status": 200, "cause": null, "pool": "main", "policy": "round_robin", "attempts": 1,
        "resumes": 0,
        "worker": decode.url, "rank": 0, "prefill_worker": prefill.url, "prefill_rank": 0,
    });
    assert_eq!(served, with(served.clone(), expected));
    assert!(served["first_token_ms"].as_f64().unwrap() <= served["duration_ms"].as_f64().unwrap());
    humantime::parse_rfc3339(served["time"].as_str().unwrap()).unwrap();
    assert_eq!(refused, with(refused.clone(), json!({"status": 401, "cause": "invalid_api_key", "worker": null})));
    assert!(!format!("{served}{refused}").contains("secret"));
    assert_eq!(decode.last().header("traceparent"), Some(&*traceparent("01")));
}

#[tokio::test]
async fn the_access_log_follows_a_reload_and_a_rotation_and_is_whole_at_exit() {
    let engine = Engine::generic().start().await;
    let config = pool("main", "round_robin", &[&engine]);
    let mut gateway = Gateway::start(&format!("{config}[telemetry]\naccess_log = '-'")).await;
    gateway.post(CHAT, chat("hi")).header("x-request-id", "first").send().await.ok();
    gateway.logs(r#""request_id":"first""#).await;
    gateway.reconfigure(&(config + ACCESS_LOG)).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
    gateway.access_log(1).await;
    std::fs::rename(gateway.folder.path("logs/access"), gateway.folder.path("logs/access.1")).unwrap();
    for _ in 0..3 {
        gateway.post(CHAT, chat("hi")).send().await.ok();
    }
    gateway.signal(Signal::TERM);
    assert!(gateway.exit().await.success());
    gateway.access_log(3).await;
}

#[tokio::test]
async fn a_stalled_disk_and_collector_hold_up_no_request_and_no_exit() {
    let (engine, collector) = (Engine::generic().start().await, collector(Act::Hang).await);
    let otlp = format!("otlp.url = '{}'", collector.url);
    let mut gateway = Gateway::start(&(pool("main", "round_robin", &[&engine]) + ACCESS_LOG + &otlp)).await;
    // A pipe that nobody reads blocks whoever opens it.
    rustix::fs::mkfifoat(rustix::fs::CWD, gateway.folder.path("logs/access"), rustix::fs::Mode::RWXU).unwrap();
    gateway.post(CHAT, chat("hi")).send().await.ok();
    collector.has_open(1).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
    gateway.signal(Signal::TERM);
    assert!(gateway.exit().await.success());
}

#[tokio::test]
async fn trace_context_passes_through_when_nothing_is_exported() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::start(&pool("main", "round_robin", &[&engine])).await;
    let request = gateway.post(CHAT, chat("hi")).header("traceparent", traceparent("01"));
    request.header("tracestate", "a=b").send().await.ok();
    let sent = engine.last();
    assert_eq!([sent.header("traceparent"), sent.header("tracestate")], [Some(&*traceparent("01")), Some("a=b")]);
}

#[tokio::test]
async fn a_span_sits_between_the_clients_and_the_workers() {
    let collector = collector(Act::Reply(200, "{}".into())).await;
    let (engine, gateway) = exporting_to(&collector.url, "sample = 0\napi_key = 'k'\nheaders.x-team = 'Basic t'").await;
    gateway.post(CHAT, chat("hi")).header("traceparent", "junk").header("tracestate", "a=b").send().await.ok();
    assert!(engine.last().header("traceparent").unwrap().ends_with("-00"));
    assert_eq!(engine.last().header("tracestate"), None);
    let line = format!("traceparent: {}", traceparent("01"));
    let body = chat("hi").to_string();
    let mut twice = gateway.raw_chat(&[&line, &line, &format!("content-length: {}", body.len())]).await;
    twice.send(body).await;
    eventually("it is sent on", async || engine.count() == 2).await;
    assert!(!engine.last().header("traceparent").unwrap().contains(TRACE));
    gateway.post(CHAT, chat("hi")).header("traceparent", traceparent("00")).send().await.ok();
    assert_eq!(engine.last().header("traceparent"), Some(&*traceparent("00")));
    gateway.post(CHAT, chat("hi")).header("traceparent", traceparent("07")).send().await.ok();

    eventually("a span is exported", async || collector.count() > 0).await;
    let ([span], post) = (<[Value; 1]>::try_from(spans(&collector)).unwrap(), collector.last());
    assert_eq!([&span["traceId"], &span["parentSpanId"]], [TRACE, PARENT]);
    let own = span["spanId"].as_str().unwrap();
    assert_eq!(engine.last().header("traceparent"), Some(&*format!("00-{TRACE}-{own}-03")));
    assert_eq!(post.path, "/v1/traces");
    assert_eq!([post.header("authorization"), post.header("x-team")], [Some("Bearer k"), Some("Basic t")]);
}

#[tokio::test]
async fn spans_outlast_a_busy_collector_and_any_loss_is_logged() {
    let collector = collector(Act::Reply(200, "{}".into())).await;
    let (engine, gateway) = exporting_to(&format!("{}/v1/traces", collector.url), "").await;
    let partly = json!({"partialSuccess": {"rejectedSpans": "1", "errorMessage": "too old"}}).to_string();
    for (act, words) in [(Act::error(400), "it answered 400"), (Act::Reply(200, partly), "too old")] {
        collector.once(act);
        gateway.chat().send().await.ok();
        gateway.logs(words).await;
    }
    collector.once(Act::error(503));
    engine.always(Act::error(500));
    gateway.chat().send().await;
    gateway.logs("the OTLP export works again").await;

    let [_, _, refused, taken] = spans(&collector).try_into().unwrap();
    assert_eq!((&refused, &*collector.last().path), (&taken, "/v1/traces"));
    assert_eq!(taken["status"]["code"], 2);
    let error = json!({"key": "error.type", "value": {"stringValue": "500"}});
    assert!(taken["attributes"].as_array().unwrap().contains(&error), "{taken}");
}

#[tokio::test]
async fn a_stream_that_outlasts_a_reload_is_logged_where_the_config_now_says() {
    let engine = Engine::generic().start().await;
    let config = pool("main", "round_robin", &[&engine]);
    let gateway = Gateway::start(&format!("{config}[telemetry]\naccess_log = 'former'")).await;
    let (mut call, _stream) = engine.streaming(gateway.streamed_chat()).await;
    gateway.reconfigure(&(config + ACCESS_LOG)).await;
    call.finish().await;
    gateway.access_log(1).await;
    assert!(!gateway.folder.path("former").exists());
}

#[tokio::test]
async fn bad_settings_are_pinned_to_their_line() {
    for (table, expected) in [
        ("access_log = 'missing/access'", "is not a file in a folder that exists"),
        ("otlp = { url = 'http://127.0.0.1:4318', sample = 2 }", "between 0 and 1"),
        ("otlp = { url = 'http://127.0.0.1:4318', headers = { \"a\\r\\nb\" = 'c' } }", "is no header name"),
    ] {
        let config = format!("[telemetry]\n{table}\n[pools.main]\nworkers = [{{ url = 'http://127.0.0.1:1' }}]");
        let run = Folder::new().file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.stderr.starts_with("c.toml:2:") && run.stderr.contains(expected), "{run:?}");
    }
}
