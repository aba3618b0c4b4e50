//! Which paths and models lead where.

use crate::support::*;

#[tokio::test]
async fn each_route_has_its_prompt_followed() {
    let [a, b] = Engine::sglang().several().await;
    let script = "fn pick(req, targets) { if targets[1].cached_tokens > 100 || req.header(\"x-warm\") != () { targets[1] } else { targets[0] } }";
    let gateway = Gateway::scripted(script, &[&a, &b], "").await;
    let routes = [
        (CHAT, r#""messages":[{"role":"user","content":[{"type":"text","text":"$"}]}]"#),
        (CHAT, r#""tools":[{"function":{"description":"$"}}]"#),
        ("/v1/completions", r#""prompt":["$"]"#),
        ("/generate", r#""text":"$""#),
        ("/v1/responses", r#""instructions":"$","input":"hi""#),
        ("/v1/messages", r#""system":"$","messages":[]"#),
        ("/v1/embeddings", r#""input":"$""#),
        ("/v2/embed", r#""texts":["$"]"#),
        ("/v1/rerank", r#""query":"$","documents":["d"]"#),
        ("/v2/rerank", r#""query":"q","documents":["$"]"#),
        ("/rerank", r#""query":"$""#),
        ("/v1/score", r#""query":"$","items":["i"]"#),
        ("/score", r#""text_1":"$","text_2":"t""#),
        ("/v1/classify", r#""input":"$""#),
        ("/classify", r#""input":"$""#),
        ("/encode", r#""text":"$""#),
        ("/pooling", r#""input":"$""#),
    ];
    for (number, (path, fields)) in routes.iter().enumerate() {
        let request = |word: &str| {
            gateway.post(path, format!("{{{}}}", fields.replace('$', &format!("{number} {word} ").repeat(200))))
        };
        request("same").header("x-warm", 1).send().await.ok();
        assert_eq!(request("same").send().await.ok().engine(), b.url, "{path}");
        assert_eq!(request("other").send().await.ok().engine(), a.url, "{path}");
    }
    for path in ["/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize", "/v1/messages/count_tokens"] {
        assert_eq!(gateway.post(path, chat("hi")).send().await.ok().json()["path"], path);
    }
}

#[tokio::test]
async fn no_spelling_reaches_an_engines_administrative_routes() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], &format!("passthrough = ['/v1/audio/speech']\n{NO_CHECKS}")).await;
    engine.forget();
    for path in [
        "/flush_cache",
        "/metrics",
        "/server_info",
        "/v1/loads",
        "/v1/load_lora_adapter",
        "//flush_cache",
        "/generate/../flush_cache",
        "/generate/",
        "/generate;/flush_cache",
        "/GENERATE",
        "/v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/flush_cache",
        "/v1/responses/../../flush_cache",
        "/v1/responses/..%2f..%2fflush_cache",
        "/v1/responses/../cancel",
        "/v1/models/../../flush_cache",
        "/v1/audio/speech/../../../flush_cache",
        "/flush_cache?/generate",
        "/flush_cache#/generate",
        "http://gateway/flush_cache",
    ] {
        for method in ["GET", "POST", "PUT"] {
            let mut client = gateway.raw().await;
            client.send(format!("{method} {path} HTTP/1.1\r\nhost: gateway\r\ncontent-length: 2\r\n\r\n{{}}")).await;
            let status = client.until("\r\n").await;
            assert!(status.contains(" 404 ") || status.contains(" 400 "), "{method} {path}: {status}");
        }
    }
    assert_eq!((engine.count(), engine.probes()), (0, vec![]));
}

#[tokio::test]
async fn a_model_selects_its_pool_and_the_workers_that_have_it() {
    let plain = Engine::vllm().models(&["qwen"]).start().await;
    let tuned = Engine::vllm().models(&["qwen", "sql"]).start().await;
    let llama = Engine::sglang().models(&["meta/llama"]).start().await;
    let pools = pool("a", "round_robin", &[&plain, &tuned]) + &pool("b", "round_robin", &[&llama]);
    let gateway = Gateway::start(&pools).await;
    let ask = async |model: Value| gateway.post(CHAT, json!({"model": model})).send().await;
    for (model, engine) in
        [("qwen", &plain), ("sql", &tuned), ("sql", &tuned), ("meta/llama", &llama), ("meta/llama:x", &llama)]
    {
        assert_eq!(ask(model.into()).await.ok().engine(), engine.url);
    }
    ask("gpt".into()).await.refused(404, "`gpt`");
    ask(Value::Null).await.refused(400, "`model`");

    let listed = gateway.get("/v1/models").send().await.ok().json();
    assert!(listed["data"].as_array().unwrap().iter().map(|card| &card["id"]).eq(["meta/llama", "qwen", "sql"]));
    assert_eq!(gateway.get("/v1/models/meta%2Fllama").send().await.ok().json()["id"], "meta/llama");

    gateway.reconfigure(&(pools + "default = true\nmodels = ['alias']")).await;
    assert_eq!(ask(Value::Null).await.ok().engine(), llama.url);
    assert_eq!(ask("alias".into()).await.ok().engine(), llama.url);
    ask("meta/llama".into()).await.refused(404, "does not exist");
}

#[tokio::test]
async fn a_stored_response_is_found_on_its_worker_by_its_tenant_alone() {
    let [a, b, c] = Engine::vllm().several().await;
    let gateway = Gateway::before(&[&a, &b, &c], "[tenants]\nann.keys = 'ka'\nbob.keys = 'kb'").await;
    for stream in [false, true] {
        let created =
            gateway.post("/v1/responses", json!({"input": "hi", "stream": stream})).key("ka").send().await.ok();
        let id = format!("resp_{}", created.text().split_once("resp_").unwrap().1.split_once('"').unwrap().0);
        let follow_ups = || {
            [
                gateway.get(&format!("/v1/responses/{id}")),
                gateway.request("POST", &format!("/v1/responses/{id}/cancel")),
                gateway.post("/v1/responses", json!({"input": "more", "previous_response_id": id})),
            ]
        };
        for (own, foreign) in follow_ups().into_iter().zip(follow_ups()) {
            assert_eq!(own.key("ka").send().await.ok().engine(), created.engine());
            foreign.key("kb").send().await.refused(404, &id);
        }
    }
}

#[tokio::test]
async fn a_response_that_another_gateway_made_is_found_in_any_pool_and_then_remembered() {
    let [a, b, holder] = Engine::vllm().several().await;
    let gateway = Gateway::before(&[&a], &pool("other", "round_robin", &[&b, &holder])).await;
    [&a, &b].iter().for_each(|engine| engine.always(Act::error(404)));
    assert_eq!(gateway.get("/v1/responses/resp_x").send().await.ok().engine(), holder.url);
    let follow_up = gateway.post("/v1/responses", json!({"input": "more", "previous_response_id": "resp_x"}));
    assert_eq!(follow_up.send().await.ok().engine(), holder.url);
    assert_eq!(holder.count(), 3);
    assert!(a.count() <= 1 && b.count() <= 1);
}

#[tokio::test]
async fn an_unknown_response_is_not_found_even_with_several_pools() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::before(&[&a], &pool("other", "round_robin", &[&b])).await;
    [&a, &b].iter().for_each(|engine| engine.always(Act::error(404)));
    gateway.get("/v1/responses/resp_x").send().await.refused(404, "resp_x");
}

#[tokio::test]
async fn tokens_are_counted_only_where_the_model_ran() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.always(Act::Reply(200, json!({"id": "r", "usage": {"input_tokens": 7}}).to_string()));
    for request in [
        gateway.post("/v1/responses", "{}"),
        gateway.get("/v1/responses/r"),
        gateway.post("/v1/messages/count_tokens", "{}"),
    ] {
        request.send().await.ok();
    }
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_prompt_tokens_total", &[]).await, 7.0);
}

#[tokio::test]
async fn an_upload_passes_through_where_the_config_opts_in() {
    const PATH: &str = "/v1/audio/transcriptions";
    let engine = Engine::vllm().ranks(2).key("worker").start().await;
    let more = format!(
        "passthrough = ['{PATH}']\napi_key = 'worker'\n[tenants.ann]\nkeys = 'ka'\n[limits]\nbody = '1MiB'\n{NO_CHECKS}"
    );
    let gateway = Gateway::before(&[&engine], &more).await;
    let audio = Vec::from_iter((0..300_000).map(|at| at as u8));
    let upload =
        || gateway.request("POST", PATH).body(audio.clone()).header("content-type", "multipart/form-data; boundary=b");
    for request in [upload(), upload().http2()] {
        request.key("ka").header(RANK, 1).header("x-override-rid", "r").send().await.ok();
        let got = engine.last();
        assert!(got.body == audio);
        assert_eq!(
            ["content-type", RANK, "x-override-rid"].map(|name| got.header(name)),
            [Some("multipart/form-data; boundary=b"), Some("1"), None]
        );
    }
    upload().send().await.refused(401, "key");
    upload().key("ka").body(vec![0; (1 << 20) + 1]).send().await.refused(413, "limit");
    let mut endless = gateway.raw().await;
    let headers = "authorization: Bearer ka\r\nconnection: upgrade\r\nupgrade: h2c\r\ntransfer-encoding: chunked";
    endless
        .send(format!("POST {PATH} HTTP/1.1\r\nhost: a\r\n{headers}\r\n\r\nffffff\r\n{}", "x".repeat(2 << 20)))
        .await;
    assert!(endless.until("\r\n").await.contains(" 413 "));
    gateway.post("/v1/audio/speech", "{}").key("ka").send().await.refused(404, "no route");
    engine.once(Act::Reset);
    upload().key("ka").send().await.refused(502, "worker");
    gateway.settles().await;
}

#[tokio::test]
async fn a_websocket_passes_through_where_the_config_opts_in() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "passthrough = ['/v1/realtime']").await;
    engine.once(Act::Step);
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let mut client = gateway.raw().await;
    client.send(format!("GET /v1/realtime?model=m HTTP/1.1\r\nhost: a\r\nsec-websocket-key: k\r\n{upgrade}")).await;
    let mut call = engine.call().await;
    assert_eq!((&*call.request.path, call.request.header("sec-websocket-key")), ("/v1/realtime?model=m", Some("k")));
    call.write(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}hello")).await;
    assert!(client.until("hello").await.starts_with("HTTP/1.1 101"));

    let mut worker = Raw::from(call.socket);
    client.send("ping").await;
    assert_eq!(worker.until("ping").await, "ping");
    assert_eq!(gateway.column("inflight").await, [1]);
    drop(client);
    worker.rest().await;
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_target_failures_total", &[]).await, 0.0);
}

#[tokio::test]
async fn sglangs_client_gets_the_models_description_and_not_the_servers() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for path in ["/get_model_info", "/model_info"] {
        assert_eq!(gateway.get(path).send().await.ok().json()["served_model_name"], MODEL);
    }
    gateway.get("/server_info").send().await.refused(404, "no route");
}

#[tokio::test]
async fn a_base_url_may_have_another_name_for_v1() {
    for (spec, root) in
        [(Engine::generic().in_place_of_v1("/v1beta/openai"), ""), (Engine::generic().under("/v1beta/openai"), "/v1")]
    {
        let engine = spec.start().await;
        let gateway = Gateway::before(&[&engine], "passthrough = ['/v1/audio/speech']").await;
        assert_eq!(gateway.get("/v1/models").send().await.ok().json()["data"][0]["id"], MODEL);
        for route in ["/chat/completions", "/audio/speech"] {
            gateway.post(&format!("/v1{route}"), chat("hi")).send().await.ok();
            assert_eq!(engine.last().path, format!("/v1beta/openai{root}{route}"));
        }
    }
}
