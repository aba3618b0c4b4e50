//! What is asked of workers, and what is made of their answers.

use crate::support::*;

const QUICK: &str = "[health]\ninterval = '20ms'\n";

/// Waits until a whole check has used what the engine says now.
async fn checked(engine: &Engine, route: &str) {
    engine.forget();
    eventually("two more checks", async || engine.probes().iter().filter(|path| *path == route).count() > 2).await;
}

/// The entries in the prefix index once the gateway has read `page`, having had some before.
async fn entries_after(gateway: &Gateway, engine: &Engine, route: &str, page: String) -> u64 {
    let entries = async || gateway.status().await["pools"][0]["prefix_blocks"].as_u64().unwrap();
    gateway.post(CHAT, chat(&"word ".repeat(2000))).send().await.ok();
    assert!(entries().await > 0);
    engine.page(route, 200, page);
    checked(engine, route).await;
    entries().await
}

#[tokio::test]
async fn only_a_later_start_time_voids_the_cache() {
    let sglang: fn(u32) -> String = |time| json!({"process_start_time": time, "loads": []}).to_string();
    let vllm: fn(u32) -> String = |time| format!("process_start_time_seconds {time}e+00\n");
    for (spec, route, page) in [(Engine::sglang(), "/v1/loads", sglang), (Engine::vllm(), "/metrics", vllm)] {
        let engine = spec.start().await;
        engine.page(route, 200, page(20));
        let gateway = Gateway::start(&(pool("main", "cache_aware", &[&engine]) + QUICK)).await;
        checked(&engine, route).await;
        for sibling in [19, 20] {
            assert!(entries_after(&gateway, &engine, route, page(sibling)).await > 0);
        }
        engine.page(route, 200, page(90));
        eventually("the index is empty", async || gateway.status().await["pools"][0]["prefix_blocks"] == 0).await;
    }
}

#[tokio::test]
async fn requests_that_sglang_has_yet_to_queue_count_as_load() {
    let engine = Engine::sglang().start().await;
    engine.page(
        "/v1/loads",
        200,
        json!({"loads": [{"num_running_reqs": 1, "num_waiting_reqs": 0, "num_unreceived_reqs": 4}]}),
    );
    let gateway = Gateway::start(&(pool("main", "cache_aware", &[&engine]) + QUICK)).await;
    eventually("the load is read", async || gateway.column("outside").await == [5.0]).await;
}

#[tokio::test]
async fn a_paused_sglang_is_left_in_peace_and_serves_without_load_figures() {
    let engine = Engine::sglang().start().await;
    engine.page("/ready", 503, "");
    engine.page("/v1/loads", 500, "");
    let gateway = Gateway::start(&(pool("main", "cache_aware", &[&engine]) + QUICK)).await;
    checked(&engine, "/ready").await;
    assert!(!engine.probes().contains(&"/server_info".into()));
    engine.page("/ready", 200, "");
    gateway.reaches(&["up"]).await;
}

#[tokio::test]
async fn a_worker_that_limits_our_questions_stays_what_it_was() {
    let engine = Engine::sglang().ranks(2).start().await;
    let config = pool("main", "round_robin", &[&engine]);
    let gateway = Gateway::start(&(config.clone() + QUICK)).await;
    engine.page("/v1/models", 429, "");
    engine.forget();
    // Naming its engine has it described anew.
    gateway.reconfigure(&(config + "engine = 'sglang'\n" + QUICK)).await;
    eventually("it has declined", async || engine.probes().contains(&"/v1/models".into())).await;
    checked(&engine, "/ready").await;
    assert_eq!(gateway.column("state").await, ["up", "up"]);
    assert_eq!(gateway.get("/v1/models").send().await.ok().json()["data"][0]["id"], MODEL);
}

#[tokio::test]
async fn a_worker_that_always_answers_429_on_one_route_serves_and_has_its_load_read() {
    for route in ["/ready", "/server_info"] {
        let engine = Engine::sglang().start().await;
        engine.page(route, 429, "");
        engine.page("/v1/loads", 200, json!({"loads": [{"num_running_reqs": 3, "num_waiting_reqs": 0}]}));
        let gateway = Gateway::before(&[&engine], QUICK).await;
        eventually("the load is read", async || gateway.column("outside").await == [3.0]).await;
        gateway.chat().send().await.ok();
    }
}

#[tokio::test]
async fn a_reload_to_mooncake_sends_nothing_before_the_engine_ids_are_known() {
    let (prefill, decode) = (Engine::vllm().prefill().start().await, Engine::vllm().decode().start().await);
    let config =
        |keys| format!("{}{keys}\n[health]\ninterval = '5s'", pool("main", "round_robin", &[&prefill, &decode]));
    let gateway = Gateway::start(&config("")).await;
    gateway.reconfigure(&config("connector = 'mooncake'")).await;
    gateway.post(CHAT, chat("hi")).send().await.ok();
}

#[tokio::test]
async fn authorities_with_a_key_among_them_are_refused() {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let folder = Folder::new()
        .file("ca.pem", made.cert.pem() + made.signing_key.serialize_pem().as_str())
        .file("c.toml", "[server]\nworker_ca = 'ca.pem'\n[pools.main]\nregistration = true");
    let run = folder.run(&["check", "c.toml"]).await;
    assert!(run.stderr.contains("c.toml:2:13: ca.pem holds more than certificates"), "{run:?}");
}
