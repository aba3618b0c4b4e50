//! The `/workers` API, called as RL frameworks call SGLang's router.

use crate::support::*;

const OPEN: &str = "[pools.main]\npolicy = 'round_robin'\nregistration = true\n";

async fn call(gateway: &Gateway, method: &str, path: &str, body: Value) -> Reply {
    gateway.admin(method, path).body(body.to_string()).send().await
}

/// Gives its path.
async fn register(gateway: &Gateway, worker: Value) -> String {
    let reply = call(gateway, "POST", "/workers", worker).await;
    assert_eq!(reply.status, 202, "{reply:?}");
    reply.json()["location"].as_str().unwrap().into()
}

async fn get(gateway: &Gateway, path: &str) -> Value {
    gateway.admin("GET", path).send().await.ok().json()
}

#[tokio::test]
async fn a_rollout_registers_a_pair_generates_and_removes_it() {
    let (prefill, decode) = (Engine::sglang().prefill().start().await, Engine::sglang().decode().start().await);
    let gateway = Gateway::start(OPEN).await;
    gateway.get("/ready").send().await.refused(503, "No pool");

    let port = prefill.bootstrap_port();
    register(&gateway, json!({"url": prefill.url, "worker_type": "prefill", "bootstrap_port": port})).await;
    register(&gateway, json!({"url": decode.url, "worker_type": "decode"})).await;
    // With no pause: a request waits for a worker's first probe.
    assert_eq!(gateway.post("/generate", json!({"input_ids": [1, 2]})).send().await.ok().engine(), decode.url);

    let listed = get(&gateway, "/workers").await;
    assert_eq!(listed["stats"], json!({"prefill_count": 1, "decode_count": 1, "regular_count": 0}));
    for (worker, engine) in listed["workers"].as_array().unwrap().iter().zip([&prefill, &decode]) {
        assert_eq!([&worker["url"], &worker["model_id"]], [&engine.url, MODEL]);
        assert_eq!(worker["is_healthy"], true);
        let path = format!("/workers/{}", worker["id"].as_str().unwrap());
        assert_eq!(gateway.admin("DELETE", &path).send().await.status, 202);
        gateway.admin("GET", &path).send().await.refused(404, "no worker");
    }
    let _waiting = gateway.post("/generate", json!({"text": "hi"})).spawn();
    gateway.queues(1).await;
}

#[tokio::test]
async fn a_removed_worker_ends_its_stream_and_gets_no_more() {
    let (going, staying) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let gateway = Gateway::start(OPEN).await;
    let path = register(&gateway, json!({"url": going.url})).await;
    going.once(Act::Step);
    let open = gateway.post(CHAT, chat("hi")).spawn();
    let mut held = going.call().await;
    assert_eq!(get(&gateway, &path).await["load"], 1);

    register(&gateway, json!({"url": staying.url})).await;
    let by_url = format!("/workers/{}", going.url.replace(':', "%3A").replace('/', "%2F"));
    assert_eq!(gateway.admin("DELETE", &by_url).send().await.status, 202);
    for _ in 0..3 {
        assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), staying.url);
    }
    held.reply(200, "application/json", "{}").await;
    open.await.unwrap().ok();
}

#[tokio::test]
async fn registered_workers_outlive_a_reload_until_the_pool_opts_out() {
    let (listed, added) = (Engine::vllm().start().await, Engine::vllm().start().await);
    let config = |policy, is_open| format!("{}registration = {is_open}", pool("main", policy, &[&listed]));
    let gateway = Gateway::start(&config("round_robin", true)).await;
    let path = register(&gateway, json!({"url": added.url, "labels": {"zone": "a"}})).await;
    assert_eq!(call(&gateway, "PUT", &path, json!({"priority": 7, "drain": true})).await.status, 202);
    call(&gateway, "PUT", &path, json!({"drain_within": "soon"})).await.refused(400, "not a time");

    gateway.reconfigure(&config("cache_aware", true)).await;
    gateway.reaches(&["up", "drained"]).await;
    assert_eq!(get(&gateway, &path).await["metadata"], json!({"zone": "a", "priority": "7"}));
    assert_eq!(register(&gateway, json!({"url": added.url})).await, path);
    gateway.reaches(&["up", "up"]).await;
    let from_file = format!("/workers/{}", get(&gateway, "/workers").await["workers"][0]["id"].as_str().unwrap());
    gateway.admin("DELETE", &from_file).send().await.refused(409, "config file");

    gateway.reconfigure(&config("cache_aware", false)).await;
    gateway.admin("GET", "/workers").send().await.refused(404, "registration = true");
    gateway.reconfigure(&config("cache_aware", true)).await;
    assert_eq!(gateway.column("url").await, [listed.url.as_str()]);
}

#[tokio::test]
async fn registered_workers_outlive_a_crash_where_there_is_a_state_folder() {
    let ([kept, removed], state) = (Engine::vllm().several().await, Folder::new());
    let folder = || Folder::new().env("SHUNTER_STATE_DIR", state.path("new").to_str().unwrap());
    let gateway = folder().start(OPEN).await;
    let worker = json!({"url": kept.url, "worker_type": "prefill", "bootstrap_port": 9, "labels": {"a.b": "\"\n"}});
    register(&gateway, worker).await;
    gateway.probed().await;
    let before = get(&gateway, "/workers").await;
    let path = register(&gateway, json!({"url": removed.url})).await;
    assert_eq!(gateway.admin("DELETE", &path).send().await.status, 202);
    drop(gateway);
    assert_eq!(get(&folder().start(OPEN).await, "/workers").await, before);

    state.write("new/workers.toml", "version = 2\npools = {}");
    let serve = ["serve", "--config", "c.toml", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"];
    let run = folder().file("c.toml", OPEN).run(&serve).await;
    assert!(run.code == Some(1) && run.stderr.contains("workers.toml has version 2"), "{run:?}");
}

#[tokio::test]
async fn a_worker_joins_the_pool_that_is_named_or_has_its_model() {
    let engine = Engine::generic().start().await;
    let pools = "[pools.a]\nregistration = true\n[pools.b]\nregistration = true\nmodels = ['large']\n";
    let gateway = Gateway::start(pools).await;
    call(&gateway, "POST", "/workers", json!({"url": engine.url})).await.refused(400, "?pool=");
    call(&gateway, "POST", "/workers?pool=c", json!({"url": engine.url})).await.refused(404, "named `c`");
    let path = register(&gateway, json!({"url": engine.url, "model_id": "large"})).await;
    assert_eq!(get(&gateway, &path).await["pool"], "b");
    assert_eq!(get(&gateway, "/workers?pool=a").await["total"], 0);
    assert_eq!(call(&gateway, "POST", "/workers?pool=a", json!({"url": engine.url})).await.status, 202);
    assert_eq!(get(&gateway, "/workers").await["total"], 2);
}

#[tokio::test]
async fn a_bad_or_unauthorised_registration_changes_nothing() {
    let engine = Engine::sglang().start().await;
    let gateway = Folder::new().env("SHUNTER_ADMIN_TOKEN", "secret").start(OPEN).await;
    let worker = json!({"url": engine.url});
    for (fields, words) in [
        (json!({"url": null}), "needs a `url`"),
        (json!({"url": engine.url.replace("http", "grpc")}), "http://host:port"),
        (json!({"worker_type": "encoder"}), "`prefill`"),
        (json!({"api_key": "its own"}), "pool's `api_key`"),
        (json!({"labels": {"long": "x".repeat(20_000)}}), "at most"),
    ] {
        call(&gateway, "POST", "/workers", with(worker.clone(), fields)).await.refused(400, words);
    }
    let anonymous = Request::new(&gateway.admin_address, "POST", "/workers").body(worker.to_string());
    anonymous.send().await.refused(401, "admin token");
    gateway.post("/workers", &worker).send().await.refused(404, "no route");
    assert_eq!(get(&gateway, "/workers").await["total"], 0);
}

#[tokio::test]
async fn edits_cannot_grow_a_workers_labels_without_end() {
    let (engine, gateway) = (Engine::sglang().start().await, Gateway::start(OPEN).await);
    let labels = |name: &str| json!({"labels": {name: "x".repeat(10_000)}});
    let path = register(&gateway, with(labels("a"), json!({"url": engine.url}))).await;
    assert_eq!(call(&gateway, "PATCH", &path, labels("a")).await.status, 202);
    call(&gateway, "PATCH", &path, labels("b")).await.refused(400, "at most");
}

#[tokio::test]
async fn a_change_that_cannot_be_saved_is_refused_and_has_no_effect() {
    let ([kept, refused], state) = (Engine::vllm().several().await, Folder::new());
    let folder = || Folder::new().env("SHUNTER_STATE_DIR", state.path("state").to_str().unwrap());
    let gateway = folder().start(OPEN).await;
    let path = register(&gateway, json!({"url": kept.url})).await;

    // A file in the folder's place fails every write, even for root.
    std::fs::rename(state.path("state"), state.path("aside")).unwrap();
    state.write("state", "");
    let attempts = (0..5).map(|_| call(&gateway, "POST", "/workers", json!({"url": refused.url})));
    for reply in futures::future::join_all(attempts).await {
        reply.refused(503, "cannot be saved");
    }
    gateway.admin("DELETE", &path).send().await.refused(503, "cannot be saved");
    assert_eq!(gateway.column("url").await, [kept.url.as_str()]);

    std::fs::remove_file(state.path("state")).unwrap();
    assert_eq!(call(&gateway, "PATCH", &path, json!({"priority": 1})).await.status, 202);
    drop(gateway);
    assert_eq!(folder().start(OPEN).await.column("url").await, [kept.url.as_str()]);
}
