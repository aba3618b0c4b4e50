//! Keys, tenants, what a client may tell an engine, and who may use the admin listener.

use crate::support::*;

#[tokio::test]
async fn keys_come_from_a_file_or_the_environment_and_change_live() {
    let engine = Engine::generic().start().await;
    let tenants = "[tenants]\nann.keys = { file = 'ann.keys' }\nbob.keys = { env = 'BOB' }";
    let folder = Folder::new()
        .file("ann.keys", "\u{feff}secret-1\r\n\r\n# spare\r\n  secret-2 # old\r\n")
        .env("BOB", "secret-3");
    let gateway = folder.start(&(pool("main", "round_robin", &[&engine]) + tenants)).await;
    for (name, value) in
        [("authorization", "Bearer secret-1"), ("authorization", "bearer secret-2"), ("x-api-key", "secret-3")]
    {
        gateway.chat().header(name, value).send().await.ok();
        assert!(!format!("{:?}", engine.last()).contains("secret-"));
    }
    for request in
        [gateway.chat(), gateway.chat().key("secret-"), gateway.chat().key("spare"), gateway.get("/v1/models")]
    {
        assert_eq!(request.send().await.refused(401, "key").header("www-authenticate"), Some("Bearer"));
    }
    gateway.get("/health").send().await.ok();
    gateway.get("/ready").send().await.ok();

    gateway.edit("ann.keys", "secret-4").await;
    gateway.chat().key("secret-1").send().await.refused(401, "not valid");
    gateway.post(CHAT, chat("secret-prompt")).key("secret-4").send().await.ok();
    gateway.edit("ann.keys", "secret-5 secret-6").await;
    gateway.chat().key("secret-4").send().await.ok();
    assert!(![gateway.log(), gateway.metrics().await, gateway.status().await.to_string()].concat().contains("secret-"));
}

#[tokio::test]
async fn workers_get_the_pools_key_or_with_no_keys_at_all_the_clients() {
    let engine = Engine::sglang().ranks(2).key("worker").start().await;
    let gateway = Gateway::before(&[&engine], "api_key = 'worker'").await;
    gateway.chat().key("mine").send().await.ok();
    assert_eq!(gateway.column("rank").await, [0, 1]);

    let gateway = Gateway::before(&[&engine], "").await;
    gateway.chat().key("worker").send().await.ok();
    gateway.chat().header("x-api-key", "worker").send().await.ok();
    gateway.chat().send().await.refused(401, "Unauthorized");

    Gateway::before(&[&engine], "api_key = 'wrong'").await.logs("refuses the pool's `api_key`").await;
}

#[tokio::test]
async fn a_tenants_limit_holds_across_a_reload_and_spares_the_others() {
    let engine = Engine::generic().start().await;
    let tenants = "[tenants]\nann = { keys = ['k1', 'k2'], max_concurrent = 1 }\nbob.keys = 'kb'";
    let gateway = Gateway::before(&[&engine], tenants).await;
    let open = engine.streaming(gateway.streamed_chat().key("k1")).await;
    gateway.reconfigure(&(pool("main", "cache_aware", &[&engine]) + tenants)).await;
    assert!(gateway.chat().key("k2").send().await.refused(429, "1 requests").header("retry-after").is_some());
    gateway.chat().key("kb").send().await.ok();
    drop(open);
    gateway.settles().await;
    for _ in 0..20 {
        gateway.post(CHAT, "{").key("k1").send().await.refused(400, "JSON");
        gateway.streamed_chat().key("k1").send().await.ok();
    }
}

#[tokio::test]
async fn what_steers_an_engine_is_stripped_and_what_tunes_it_needs_trust() {
    let engine = Engine::vllm().start().await;
    let gateway =
        Gateway::before(&[&engine], "[tenants]\nann = { keys = 'ka', trusted = true }\nbob.keys = 'kb'").await;
    let body = r#"{"rid":"r","bootstrap_host":"h","kv_transfer\u005fparams":{},"ec_transfer_params":{},"lora_id":1,
        "encoder_urls":[],"top_k":3,"priority":9,"custom_logit_processor":"p","request_id":"i","rid":"again",
        "vllm_xargs":{"kv_transfer_params":{},"x":1,"\u0065c_transfer_params":{}}}"#;
    let tuning = json!({"rid": "again", "priority": 9, "custom_logit_processor": "p", "request_id": "i", "vllm_xargs": {"x": 1}});
    let always = ["x-override-rid", "x-sgl-supernode-peer", "x-body-compressed"];
    let unless_trusted =
        ["x-sgl-a", "x-sglext-a", "x-custom-labels", "x-vllm-priority", "x-session-id", "x-request-id"];
    for (key, is_trusted, kept) in [("ka", true, tuning), ("kb", false, json!({}))] {
        let request = gateway.post(CHAT, body).key(key);
        always.iter().chain(&unless_trusted).fold(request, |request, name| request.header(name, 1)).send().await.ok();
        let got = engine.last();
        assert_eq!(got.json, with(kept, json!({"top_k": 3, "cache_salt": got.json["cache_salt"]})));
        assert_eq!(always.map(|name| got.header(name)), [None; 3]);
        assert_eq!(unless_trusted.map(|name| got.header(name).is_some()), [is_trusted; 6]);

        let custom = json!({"top_k": 3, "custom_params": {"x": 1}});
        for params in [json!([1, 2, [3], {}, custom]), custom] {
            let reply = gateway.post("/generate", json!({"sampling_params": params})).key(key).send().await;
            assert_eq!(reply.text().contains("needs a trusted key"), !is_trusted, "{reply:?}");
        }
    }
}

#[tokio::test]
async fn the_admin_listener_refuses_other_origins_and_names() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let status = || gateway.admin("GET", "/status");
    status().header("origin", format!("http://{}", gateway.admin_address)).send().await.ok();
    status().header("host", "localhost:1").send().await.ok();
    for (name, value) in [
        ("origin", "http://elsewhere.test"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("host", "rebound.test"),
    ] {
        assert_eq!(status().header(name, value).send().await.status, 403, "{name}: {value}");
    }
    gateway.get("/status").send().await.refused(404, "no route");
}

#[tokio::test]
async fn an_admin_token_guards_every_fact() {
    let engine = Engine::generic().start().await;
    let gateway = Folder::new().env("SHUNTER_ADMIN_TOKEN", "token").serve(&["--worker", &engine.url]).await;
    for (method, path) in [("GET", "/status"), ("GET", "/metrics"), ("POST", "/explain")] {
        let request = || Request::new(&gateway.admin_address, method, path).body("{}");
        request().send().await.refused(401, "token");
        request().key("toke").send().await.refused(401, "token");
        request().key("token").send().await.ok();
    }
}
