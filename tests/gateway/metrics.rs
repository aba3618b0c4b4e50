//! `/metrics`, and the files in `monitoring/` that read it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::*;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring");
const ALERTS: &str = include_str!("../../monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../monitoring/grafana.json");

/// One request of each kind that has series of its own.
async fn traffic(gateway: &Gateway, engine: &Engine) {
    engine.once(Act::Slowly(Duration::from_millis(5)));
    gateway.post(CHAT, streamed_chat("hi")).send().await.ok();
    gateway.post(CHAT, chat("hi")).send().await.ok();
    gateway.post(CHAT, "not JSON").send().await.refused(400, "JSON");
    gateway.settles().await;
}

fn series(metrics: &str) -> BTreeSet<&str> {
    metrics.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap().0).collect()
}

fn names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("shunter_")).collect()
}

#[tokio::test]
async fn each_figure_counts_what_happened() {
    let (failing, good) = (Engine::sglang().start().await, Engine::sglang().start().await);
    failing.always(Act::Reset);
    let script = "fn pick(req, targets) { targets.cached_tokens; targets[0] }";
    let config = pool("main", "p.rhai", &[&failing, &good]) + "[health]\neject_after = 1\neject_for = '1h'";
    let gateway = Folder::new().file("p.rhai", script).start(&config).await;
    let prompt = "a long shared prefix ".repeat(500);
    gateway.post(CHAT, chat(&prompt)).send().await.ok();

    good.once(Act::Step);
    let opening = tokio::spawn(gateway.post(CHAT, streamed_chat(&prompt)).stream());
    let mut call = good.call().await;
    call.begin().await;
    assert_eq!(gateway.metric("shunter_time_to_first_token_seconds_count", &[]).await, 0.0, "a head is no token");
    call.event("{}").await;
    let mut stream = opening.await.unwrap();
    stream.event().await;
    for _ in 0..2 {
        call.event("{}").await;
        stream.event().await;
    }
    drop(stream);
    gateway.settles().await;

    let (of_failing, of_good) = (format!("\"{}\"", failing.url), format!("\"{}\"", good.url));
    for (name, labels, expected) in [
        ("requests_total", &[r#"code="200""#, r#"route="/v1/chat/completions""#, r#"pool="main""#][..], 1.0),
        ("requests_total", &[r#"code="499""#], 1.0),
        ("time_to_first_token_seconds_count", &[], 1.0),
        ("inter_token_seconds_count", &[], 2.0),
        ("queue_wait_seconds_bucket", &[r#"le="0""#], 2.0),
        ("request_duration_seconds_count", &[], 2.0),
        ("retries_total", &[], 1.0),
        ("prompt_tokens_total", &[], 14.0),
        ("prompt_tokens_total", &[r#"estimated="true""#], 7.0),
        ("cached_tokens_total", &[], 4.0),
        ("target_reported_cached_tokens_total", &[&*of_good], 4.0),
        ("target_ejections_total", &[&*of_failing], 1.0),
        ("target_up", &[&*of_failing], 0.0),
        ("target_up", &[&*of_good], 1.0),
    ] {
        assert_eq!(gateway.metric(&format!("shunter_{name}"), labels).await, expected, "{name} {labels:?}");
    }
    let predicted = gateway.metric("shunter_target_predicted_cached_tokens_total", &[&of_good]).await;
    let sent = gateway.metric("shunter_target_estimated_tokens_total", &[&of_good]).await;
    assert!((0.4..=0.5).contains(&(predicted / sent)), "{predicted} of {sent}");
}

#[tokio::test]
async fn a_client_cannot_create_a_series() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().models(&["other"]).start().await);
    let gateway = Gateway::start(&(pool("a", "round_robin", &[&a]) + &pool("b", "round_robin", &[&b]))).await;
    b.always(Act::error(404));
    let mut scrapes = Vec::new();
    for word in (0..20).map(|number| format!("coined{number}")) {
        gateway.post(CHAT, with(chat(&word), json!({"model": word}))).send().await;
        gateway.post(CHAT, with(chat(&word), json!({"model": format!("{MODEL}:{word}")}))).send().await;
        gateway.post(&format!("{CHAT}?{word}"), chat(&word)).header("x-request-id", &word).key(&word).send().await;
        for path in ["/", "/v1/models/", "/v1/responses/"] {
            gateway.get(&format!("{path}{word}")).send().await;
        }
        gateway.request(&word, CHAT).send().await;
        gateway.settles().await;
        scrapes.push(gateway.metrics().await);
    }
    assert_eq!(series(&scrapes[0]), series(&scrapes[19]));
    assert!(!scrapes[19].contains("coined"));
}

#[tokio::test]
async fn series_go_with_their_worker_and_their_pool() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().ranks(2).start().await);
    let gateway = Gateway::start(&pool("former", "round_robin", &[&a, &b])).await;
    traffic(&gateway, &a).await;
    assert_eq!(gateway.metric("shunter_target_up", &[]).await, 3.0);
    gateway.reconfigure(&pool("former", "round_robin", &[&a])).await;
    assert!(!gateway.metrics().await.contains(&format!("\"{}\"", b.url)));
    assert_eq!(gateway.metric("shunter_requests_total", &[r#"code="200""#]).await, 2.0);
    gateway.reconfigure(&pool("latter", "round_robin", &[&a])).await;
    assert!(!gateway.metrics().await.contains("former"));
    gateway.reconfigure(&pool("''", "round_robin", &[&a])).await;
    gateway.logs("a pool needs a name").await;
}

#[tokio::test]
async fn the_manual_the_alerts_and_the_dashboard_name_real_metrics() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::start(&pool("main", "round_robin", &[&engine])).await;
    traffic(&gateway, &engine).await;
    let metrics = gateway.metrics().await;
    for text in [ALERTS, DASHBOARD, include_str!("../../docs/monitoring.md")] {
        assert_eq!(&names(text) - &names(&metrics), BTreeSet::new());
    }
}

#[track_caller]
fn promtool(args: &[&str], input: impl Into<Stdio>) {
    let output = Command::new("promtool").args(args).current_dir(MONITORING).stdin(input).output().expect("promtool");
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_metrics_and_the_alerts_pass_their_cases() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::start(&pool(r#""a \"quoted\"\\\n name""#, "round_robin", &[&engine])).await;
    traffic(&gateway, &engine).await;
    gateway.folder.write("metrics", gateway.metrics().await);
    promtool(&["check", "metrics"], File::open(gateway.folder.path("metrics")).unwrap());
    promtool(&["test", "rules", "alerts.test.yml"], Stdio::null());
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn prometheus_scrapes_with_a_token_and_has_data_for_every_panel() {
    let (kept, removed) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let folder = Folder::new().env("SHUNTER_ADMIN_TOKEN", "sesame");
    let gateway = folder.start(&pool("main", "cache_aware", &[&kept, &removed])).await;

    let shipped = fs::read_to_string(format!("{MONITORING}/prometheus.yml")).unwrap();
    let config = shipped.replace("127.0.0.1:9180", &gateway.admin_address).replace("15s", "250ms");
    let files = Folder::new()
        .file("prometheus.yml", config.replace("# authorization", "authorization"))
        .file("alerts.yml", ALERTS)
        .file("shunter.token", "sesame");
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
    let prometheus = Server::start(command, files, "msg=\"Listening on\" address=127.0.0.1:").await;
    let query = async |expression: &str| {
        let query = url::form_urlencoded::Serializer::new(String::new()).append_pair("query", expression).finish();
        let reply = prometheus.request("GET", &format!("/api/v1/query?{query}")).send().await;
        // It answers 503 while it starts.
        let samples = if reply.status == 503 { json!([]) } else { reply.ok().json()["data"]["result"].take() };
        let value = |sample: &Value| sample["value"][1].as_str().unwrap().parse::<f64>().unwrap();
        Vec::from_iter(samples.as_array().unwrap().iter().map(value))
    };

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$pool", ".*").replace("$__rate_interval", "1m");
        eventually(&format!("{expression} has data"), async || {
            traffic(&gateway, &kept).await;
            query(&expression).await.iter().any(|value| value.is_finite())
        })
        .await;
    }

    let of_removed = format!(r#"{{worker="{}"}}"#, removed.url);
    removed.die().await;
    let alert = format!("ALERTS{of_removed}");
    eventually("an alert is pending", async || query(&alert).await == [1.0]).await;
    gateway.reconfigure(&pool("main", "cache_aware", &[&kept])).await;
    eventually("the worker's series and alert go", async || query(&of_removed).await.is_empty()).await;
}
