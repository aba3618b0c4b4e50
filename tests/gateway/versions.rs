//! Older releases of the engines, and their other front ends.

use crate::support::*;

async fn probed_for(engine: &Engine, path: &str) {
    eventually(&format!("{path} is asked"), async || engine.probes().iter().any(|asked| asked == path)).await;
}

#[tokio::test]
async fn the_status_has_each_version_and_what_it_cannot_do() {
    let [old, new] = Engine::vllm().ranks(2).several().await;
    old.page("/version", 200, json!({"version": "0.11.0"}));
    new.page("/version", 200, json!({"version": "0.36.0+cpu"}));
    let ancient = Engine::sglang().start().await;
    ancient.page("/server_info", 200, json!({"version": "0.4.9.post2"}));
    let gateway = Gateway::before(&[&old, &new, &ancient], QUICK_CHECKS).await;
    assert_eq!(gateway.column("version").await, ["0.11.0", "0.11.0", "0.36.0+cpu", "0.36.0+cpu", "0.4.9.post2"]);
    assert_eq!(gateway.column("shortfalls").await[2], json!([]));

    let printed = gateway.folder.run(&["status", "--admin", &gateway.admin_address]).await.stdout;
    assert!(printed.contains("vllm 0.36.0+cpu"), "{printed}");
    for words in ["vLLM 0.11.0 cannot be told a rank on /v1/chat/completions", "SGLang 0.4.9.post2 is older than 0.5.5"]
    {
        assert!(printed.contains(words), "{printed}");
        gateway.logs(words).await;
    }
}

#[tokio::test]
async fn a_pair_names_the_routes_that_its_release_cannot_split() {
    for (version, routes) in [("0.5.19", "/v1/responses, /v1/messages"), ("0.5.21", "/v1/messages"), ("0.5.22", "")] {
        let (prefill, decode) = Engine::sglang().pair().await;
        prefill.page("/server_info", 200, json!({"version": version}));
        let gateway = Gateway::before(&[&prefill, &decode], "").await;
        let expected = format!("SGLang {version} cannot split prefill and decode on {routes}");
        let expected = if routes.is_empty() { json!([]) } else { json!([expected]) };
        assert_eq!(gateway.column("shortfalls").await[0], expected);
    }
}

#[tokio::test]
async fn the_oldest_sglang_is_described_checked_and_read_by_its_own_routes() {
    let engine = Engine::sglang().ranks(2).start().await;
    for path in ["/ready", "/server_info", "/model_info", "/v1/loads"] {
        engine.page(path, 404, "");
    }
    engine.page("/get_server_info", 200, json!({"version": "0.5.5", "dp_size": 2, "max_total_num_tokens": 1000}));
    let load =
        |rank, requests| json!({"dp_rank": rank, "num_reqs": requests, "num_waiting_reqs": 1, "num_tokens": 250});
    engine.page("/get_load", 200, json!([load(1, 5), load(0, 3)]));
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    eventually("the load is read", async || gateway.column("outside").await == [3.0, 5.0]).await;
    assert_eq!(gateway.column("kv_usage").await, [0.25, 0.25]);
    engine.page("/health", 503, "");
    gateway.reaches(&["down", "down"]).await;
    engine.page("/health", 200, "");
    gateway.reaches(&["up", "up"]).await;
}

#[tokio::test]
async fn sglang_is_made_to_test_itself_when_it_stalls_or_is_not_ready() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "[health]\ninterval = '20ms'\ntimeout = '500ms'").await;
    eventually("it has been idle for longer than the timeout", async || engine.probes().len() > 100).await;
    assert!(!engine.probes().contains(&"/health".into()));

    engine.once(Act::Hang);
    let hung = gateway.chat().spawn();
    probed_for(&engine, "/health").await;
    hung.abort();
    engine.page("/ready", 503, "");
    gateway.reaches(&["down"]).await;
    engine.forget();
    probed_for(&engine, "/health").await;
}

#[tokio::test]
async fn vllm_ranks_that_have_yet_to_step_are_counted() {
    let engine = Engine::vllm().ranks(4).start().await;
    let gauge = |name, rank, value| format!("vllm:{name}{{block_size=\"16\",engine=\"{rank}\"}} {value}\n");
    let mut lines = Vec::from_iter((0..4).map(|rank| gauge("cache_config_info", rank, 1)));
    lines.extend([gauge("num_requests_running", 2, 7), gauge("num_requests_waiting", 2, 0)]);
    engine.page("/metrics", 200, lines.concat());
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    eventually("the load is read", async || gateway.column("outside").await == [0.0, 0.0, 7.0, 0.0]).await;
}

#[tokio::test]
async fn vllms_rust_front_end_is_vllm() {
    let (prefill, decode) = Engine::vllm().pair().await;
    for engine in [&prefill, &decode] {
        engine.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "vllm-frontend-rs"}]}));
    }
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    gateway.chat().send().await.ok();
    assert_eq!(decode.last().json["kv_transfer_params"]["do_remote_prefill"], true);
}

#[tokio::test]
async fn each_listener_of_sglangs_rust_server_is_used() {
    let engines: [_; 3] = Engine::sglang().ranks(3).several().await;
    let listener =
        |rank: usize| json!({"dp_rank": rank, "url": format!("http://0.0.0.0:{}", engines[rank].address.port())});
    for (rank, engine) in engines.iter().enumerate() {
        let info = json!({"dp_size": 3, "dp_rank": rank, "dp_listeners": [listener(0), listener(1), listener(2)]});
        engine.page("/server_info", 200, info);
        let load = |rank| json!({"dp_rank": rank, "num_running_reqs": rank, "num_waiting_reqs": 0});
        engine.page("/v1/loads", 200, json!({"loads": [load(0), load(1), load(2)]}));
    }
    // The second is listed too, and must not count twice.
    let gateway = Gateway::before(&[&engines[0], &engines[1]], QUICK_CHECKS).await;
    eventually("each has its own load", async || gateway.column("outside").await == [0.0, 1.0, 2.0]).await;
    for (rank, engine) in engines.iter().enumerate() {
        assert_eq!(gateway.chat().header(RANK, rank).send().await.ok().engine(), engine.url);
        assert_eq!(engine.last().rank, Some(rank as i64));
    }
}

#[tokio::test]
async fn an_old_sglangs_uncoded_mistake_is_the_clients() {
    let [first, second] = Engine::sglang().several().await;
    let gateway = Gateway::before(&[&first, &second], "").await;
    first.once(Act::Step);
    let reply = gateway.post("/generate", json!({"text": "hi", "stream": true})).spawn();
    let mut call = first.call().await;
    call.begin().await;
    call.event(r#"{"error":{"message":"top_p must be in (0, 1]"}}"#).await;
    call.finish().await;
    let events = reply.await.unwrap().events();
    assert_eq!(events, [r#"{"error":{"code":400,"message":"top_p must be in (0, 1]"}}"#, "[DONE]"]);
    gateway.settles().await;
    assert_eq!((second.count(), gateway.failures().await), (0, 0.0));
}

#[tokio::test]
async fn a_named_rank_that_a_release_would_ignore_is_refused() {
    let engine = Engine::sglang().ranks(2).start().await;
    engine.page("/server_info", 200, json!({"version": "0.5.15", "dp_size": 2}));
    let gateway = Gateway::before(&[&engine], "").await;
    gateway.post("/v1/responses", "{}").header(RANK, 1).send().await.refused(400, "0.5.15 cannot be told a rank");
    gateway.post("/v1/responses", "{}").send().await.ok();
    gateway.chat().header(RANK, 1).send().await.ok();

    let (prefill, decode) = Engine::sglang().ranks(2).pair().await;
    decode.page("/server_info", 200, json!({"version": "0.5.9", "dp_size": 2}));
    let gateway = Gateway::before(&[&prefill, &decode], "").await;
    gateway.chat().header(RANK, 1).send().await.refused(400, "decode rank");
    gateway.chat().send().await.ok();
    assert_eq!(decode.last().json.get("data_parallel_rank"), None);
}

#[tokio::test]
async fn mooncake_is_refused_where_its_legs_could_not_meet() {
    for (version, path, words) in [("0.15.1", CHAT, "by Mooncake"), ("0.32.0", "/v1/responses", "Mooncake needs")] {
        let (prefill, decode) = Engine::vllm().ranks(2).pair().await;
        prefill.page("/version", 200, json!({"version": version}));
        let gateway = Gateway::before(&[&prefill, &decode], "connector = 'mooncake'").await;
        gateway.post(path, "{}").send().await.refused(400, words);
        assert_eq!(prefill.count() + decode.count(), 0);
        gateway.settles().await;
    }
}

#[tokio::test]
async fn an_old_release_keeps_tenants_apart_or_says_that_it_cannot() {
    let engine = Engine::sglang().start().await;
    engine.page("/server_info", 200, json!({"version": "0.5.15"}));
    let tenants = |more| format!("[tenants]\nann = {{ keys = 'ka'{more} }}\nbob = {{ keys = 'kb'{more} }}");
    let gateway = Gateway::before(&[&engine], &tenants("")).await;
    let mut keys = std::collections::HashSet::new();
    for key in ["ka", "kb"] {
        for body in [json!({}), json!({"extra_key": "v1"}), json!({"extra_key": "v2"})] {
            gateway.post("/generate", body).key(key).send().await.ok();
            assert!(keys.insert(engine.last().json["extra_key"].as_str().unwrap().to_owned()));
        }
    }
    gateway.post("/v1/messages", "{}").key("ka").send().await.refused(400, "`cache_group`");
    gateway.reconfigure(&(pool("main", "round_robin", &[&engine]) + &tenants(", cache_group = 'all'"))).await;
    gateway.post("/v1/messages", "{}").key("ka").send().await.ok();
}
