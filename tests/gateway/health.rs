//! What takes a worker out of use, and what does not.

use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::stub::{NEVER, Response, Stub, compatible, respond};
use crate::support::*;

const HTML: &str = "\n<!doctype html><title>Dashboard</title>";
/// A silent worker is down after 0.9 s.
const SHORT_TIMEOUT: &str = "[health]\ninterval = '50ms'\ntimeout = '300ms'\n";

async fn before(stubs: &[&Stub], more: &str) -> Gateway {
    let workers = Vec::from_iter(stubs.iter().map(|stub| stub.entry()));
    Gateway::start(&(pool_of("main", "least_loaded", &workers) + more)).await
}

async fn is_down_because(gateway: &Gateway, words: &str) {
    let what = format!("the first worker is down because of `{words}`");
    eventually(&what, async || gateway.column("cause").await[0].as_str().is_some_and(|cause| cause.contains(words)))
        .await;
    assert_eq!(gateway.column("state").await[0], "down");
}

fn with_slow_probes(delay: Duration) -> impl Fn(&str) -> Response {
    move |request| compatible(request).after(if request.starts_with("GET") { delay } else { Duration::ZERO })
}

#[tokio::test]
async fn a_server_that_is_not_an_llms_is_down_with_the_cause() {
    let good = Stub::start(compatible);
    for (status, body, cause) in [
        (404, "", "404 Not Found"),
        (403, "{}", "403 Forbidden"),
        (302, "", "302 Found"),
        (405, "", "405 Method Not Allowed"),
        (200, HTML, "something other than a list of models"),
        (200, r#"{"status": "ok"}"#, "something other than a list of models"),
    ] {
        for stated in ["", "engine = 'sglang'", "engine = 'vllm'\nmodels = ['m']"] {
            let wrong = Stub::start(move |_| respond(status, body));
            let gateway = before(&[&wrong, &good], stated).await;
            is_down_because(&gateway, &format!("not an LLM server: /v1/models answered {cause}")).await;
            gateway.chat().send().await.ok();
            assert_eq!(wrong.count("POST"), 0);
        }
    }
}

#[tokio::test]
async fn compatible_servers_that_lack_or_hide_a_route_serve() {
    let servers: [fn(&str) -> Option<Response>; 7] = [
        |request| (request == "GET /health").then(|| respond(404, "")),
        |request| (request == "GET /health").then(|| respond(200, HTML)),
        |request| (request == "GET /v1/models").then(|| respond(401, "")),
        |request| (request == "GET /v1/models").then(|| respond(403, "")),
        |request| (request == "GET /v1/models").then(|| respond(404, "")),
        |request| request.starts_with("GET").then(|| respond(401, "")),
        |request| {
            request.starts_with("GET").then(|| respond(if request.ends_with("embeddings") { 405 } else { 404 }, ""))
        },
    ];
    for server in servers {
        let stub = Stub::start(move |request| server(request).unwrap_or_else(|| compatible(request)));
        let gateway = before(&[&stub], QUICK_CHECKS).await;
        stub.gets(3, "GET").await;
        gateway.chat().send().await.ok();
        assert!(!gateway.log().contains("is down"));
    }
}

#[tokio::test]
async fn another_server_at_a_workers_address_is_noticed() {
    for (status, body) in [(404, ""), (200, HTML)] {
        let stub = Stub::start(compatible);
        let gateway = before(&[&stub], QUICK_CHECKS).await;
        stub.set(move |_| respond(status, body));
        is_down_because(&gateway, "not an LLM server").await;

        // A health route of its own does not make it the worker.
        stub.set(|request| respond(if request == "GET /health" { 200 } else { 404 }, ""));
        stub.gets(3, "GET /health").await;
        is_down_because(&gateway, "not an LLM server").await;
        stub.set(compatible);
        gateway.reaches(&["up"]).await;
    }
}

#[tokio::test]
async fn a_sleeping_vllm_gets_nothing_until_it_wakes() {
    let [sleeper, other] = Engine::vllm().several().await;
    let set_awake = |awake: u8| {
        let state = |name, value| format!("vllm:engine_sleep_state{{engine=\"0\",sleep_state=\"{name}\"}} {value}.0\n");
        sleeper.page("/metrics", 200, state("weights_offloaded", 1 - awake) + state("awake", awake).as_str());
    };
    set_awake(0);
    let gateway = Gateway::before(&[&sleeper, &other], QUICK_CHECKS).await;
    for _ in 0..2 {
        is_down_because(&gateway, "it is asleep").await;
        for _ in 0..4 {
            assert_eq!(gateway.chat().send().await.ok().engine(), other.url);
        }
        set_awake(1);
        gateway.reaches(&["up", "up"]).await;
        set_awake(0);
    }
}

#[tokio::test]
async fn a_worker_whose_probes_outlast_the_timeout_stays_up_from_the_start_and_while_idle() {
    let stub = Stub::start(with_slow_probes(Duration::from_millis(600)));
    let gateway = before(&[&stub], "[health]\ninterval = '50ms'\ntimeout = '500ms'").await;
    stub.gets(3, "GET").await;
    stub.set(compatible);
    stub.gets(3, "GET").await;
    stub.set(with_slow_probes(Duration::from_millis(600)));
    stub.gets(5, "GET").await;
    gateway.chat().send().await.ok();
    assert!(!gateway.log().contains("is down"));
}

#[tokio::test]
async fn a_worker_that_answers_no_probe_is_in_use_for_as_long_as_it_answers_requests() {
    let stub = Stub::start(compatible);
    let gateway = before(&[&stub], "[health]\ninterval = '50ms'\ntimeout = '300ms'\ndown_after = 4").await;
    stub.set(with_slow_probes(NEVER));
    let enough = stub.count("GET") + 3;
    eventually("two probes have timed out", async || {
        gateway.chat().send().await.ok();
        stub.count("GET") >= enough
    })
    .await;
    // It is idle for longer than a silent worker would get.
    stub.gets(2, "GET").await;
    gateway.chat().send().await.ok();
    assert!(!gateway.log().contains("is down"));
}

#[tokio::test]
async fn a_worker_that_answers_nothing_is_down() {
    let stub = Stub::start(compatible);
    let gateway = before(&[&stub], SHORT_TIMEOUT).await;
    gateway.chat().send().await.ok();
    stub.set(|_| respond(200, "").after(NEVER));
    is_down_because(&gateway, "no answer in time").await;
    stub.set(compatible);
    gateway.reaches(&["up"]).await;
}

#[tokio::test]
async fn a_host_that_is_out_of_reach_is_down_long_before_a_probe_times_out() {
    let stub = Stub::start(compatible);
    let gateway = before(&[&stub], "[health]\ntimeout = '1h'").await;
    let _backlog = stub.vanish().await;
    is_down_because(&gateway, "out of reach").await;
}

#[tokio::test]
async fn a_paused_worker_keeps_its_open_requests() {
    let [paused, other] = Engine::sglang().several().await;
    let first = "fn pick(req, targets) { targets[0] }";
    let gateway = Gateway::scripted(first, &[&paused, &other], SHORT_TIMEOUT).await;
    paused.once(Act::Step);
    let open = gateway.chat().spawn();
    let mut call = paused.call().await;
    paused.page("/ready", 503, "");
    is_down_because(&gateway, "/ready answered 503").await;
    paused.forget();
    eventually("many checks have failed", async || paused.probes().len() > 80).await;
    call.reply(200, "application/json", "{}").await;
    assert_eq!(open.await.unwrap().ok().engine(), paused.url);
}

#[tokio::test]
async fn the_gateways_own_lack_of_descriptors_is_no_workers_fault() {
    let stub = Stub::start(compatible);
    let gateway = before(&[&stub], QUICK_CHECKS).await;
    let pid = Pid::from_raw(gateway.pid() as i32);
    let none = Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) };
    let usual = prlimit(pid, Resource::Nofile, none).unwrap();
    eventually("five checks have failed", async || gateway.log().matches("cannot be checked").count() >= 5).await;
    prlimit(pid, Resource::Nofile, usual).unwrap();
    assert!(!gateway.log().contains("is down"));
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn each_engine_tells_its_context_length() {
    let list = |owner, card| json!({"data": [with(json!({"id": MODEL, "owned_by": owner}), card)]});
    let (vllm, sglang, other) =
        (Engine::vllm().start().await, Engine::sglang().start().await, Engine::generic().start().await);
    vllm.page("/v1/models", 200, list("vllm", json!({"max_model_len": 4096})));
    sglang.page("/v1/models", 200, list("sglang", json!({"max_model_len": 65536})));
    sglang.page("/server_info", 200, json!({"max_total_num_tokens": 50000}));
    other.page("/v1/models", 200, list("someone", json!({"context_length": 8192})));
    let gateway = Gateway::before(&[&vllm, &sglang, &other], "").await;
    assert_eq!(gateway.column("context_tokens").await, [4096, 50000, 8192]);
}

#[tokio::test]
async fn the_gateway_is_no_worker_of_its_own() {
    let stub = Stub::start(compatible);
    let gateway = before(&[&stub], "").await;
    let own = format!("{{ url = 'http://{}' }}", gateway.address.replace("127.0.0.1", "localhost"));
    gateway.reconfigure(&pool_of("main", "round_robin", &[own, stub.entry()])).await;
    is_down_because(&gateway, "this gateway itself").await;
}

#[tokio::test]
async fn an_unanswered_request_moves_off_a_host_that_is_out_of_reach() {
    let lost = Stub::start(|request| {
        compatible(request).after(if request.starts_with("POST") { NEVER } else { Duration::ZERO })
    });
    let other = Stub::start(compatible);
    let config = pool_of("main", "policy.rhai", &[lost.entry(), other.entry()]);
    let gateway = Folder::new().file("policy.rhai", "fn pick(req, targets) { targets[0] }").start(&config).await;
    let open = gateway.chat().spawn();
    eventually("the request has arrived", async || lost.count("POST") == 1).await;
    let _backlog = lost.vanish().await;
    open.await.unwrap().ok();
    assert_eq!(other.count("POST"), 1);
}
