//! What one client must not learn of another or of the fleet, and must not take from it.

use crate::support::*;

const TENANTS: &str = "[tenants]\nann.keys = 'ann'\nbob.keys = 'bob'\nteam.keys = 'team'\n\
    cy = { keys = 'cy', cache_group = 'team' }\ndi = { keys = 'di', cache_group = 'team' }\n";

async fn salt(gateway: &Gateway, engine: &Engine, key: &str, own: Value) -> Value {
    gateway.post(CHAT, json!({"cache_salt": own})).key(key).send().await.ok();
    engine.last().json["cache_salt"].clone()
}

#[tokio::test]
async fn only_tenants_of_one_group_share_a_salt_and_no_client_can_choose_anothers() {
    let engine = Engine::vllm().start().await;
    let (gateway, replica) = (Gateway::before(&[&engine], TENANTS).await, Gateway::before(&[&engine], TENANTS).await);
    let mut salts = Vec::new();
    for key in ["ann", "bob", "team", "cy"] {
        salts.push(salt(&gateway, &engine, key, Value::Null).await);
    }
    assert_eq!(salt(&replica, &engine, "ann", json!("")).await, salts[0]);
    assert_eq!(salt(&gateway, &engine, "di", Value::Null).await, salts[3]);
    for (key, own) in [("bob", salts[0].clone()), ("bob", json!([salts[0]])), ("ann", json!("s")), ("bob", json!("s"))]
    {
        salts.push(salt(&gateway, &engine, key, own).await);
    }
    for (at, salt) in salts.iter().enumerate() {
        assert!(salt.as_str().unwrap().bytes().all(|digit| digit.is_ascii_hexdigit()) && !salts[..at].contains(salt));
    }
}

#[tokio::test]
async fn a_salt_goes_only_where_the_engine_takes_it() {
    for (engine, expected) in [
        (Engine::vllm(), [true, true, false]),
        (Engine::sglang(), [true, false, false]),
        (Engine::generic(), [false; 3]),
    ] {
        let engine = engine.start().await;
        let gateway = Gateway::before(&[&engine], TENANTS).await;
        for (path, is_salted) in ["/v1/messages", "/v1/embeddings", "/tokenize"].into_iter().zip(expected) {
            gateway.post(path, "{}").key("ann").send().await.ok();
            assert_eq!(engine.last().json["cache_salt"].is_string(), is_salted, "{path}");
        }
        assert_ne!(salt(&gateway, &engine, "ann", json!("own")).await, "own");
    }
}

#[tokio::test]
async fn routing_expects_no_hit_in_another_tenants_cache() {
    let engine = Engine::vllm().start().await;
    let script =
        "fn pick(req, targets) { if targets[0].cached_tokens > 0 { reject(409, \"warm\") } else { targets[0] } }";
    let gateway = Gateway::scripted(script, &[&engine], TENANTS).await;
    let body = chat(&"a secret ".repeat(300));
    for (key, status) in [("ann", 200), ("ann", 409), ("bob", 200), ("cy", 200), ("di", 409)] {
        assert_eq!(gateway.post(CHAT, &body).key(key).send().await.status, status, "{key}");
    }
    for (tenant, is_warm) in [("ann", true), ("team", false)] {
        let explained = gateway.admin("POST", &format!("/explain?tenant={tenant}")).body(body.to_string()).send().await;
        assert_eq!(explained.ok().text().contains("warm"), is_warm);
    }
}

#[tokio::test]
async fn an_engines_error_shows_nothing_that_the_gateway_added() {
    for (engine, connector) in
        [(Engine::sglang(), ""), (Engine::vllm(), ""), (Engine::vllm(), "connector = 'mooncake'\n")]
    {
        let (prefill, decode) = engine.ranks(2).pair().await;
        let gateway = Gateway::before(&[&prefill, &decode], &[connector, TENANTS].concat()).await;
        decode.always(Act::Step);
        for form in ["python", "json", "first event", "later event"] {
            let reply =
                gateway.post(CHAT, json!({"stream": true, "a": "x".repeat(9000), "user": "mine"})).key("ann").spawn();
            let mut call = decode.call().await;
            let sent = call.request.json.clone();
            let quoted = sent.to_string().replace('"', "'").replace("':", "': ").replace(",'", ", '");
            let message = format!("bad input {quoted} in room {}", sent["bootstrap_room"]);
            let error = json!({"error": {"message": message, "code": 400}});
            match form {
                "python" => call.reply(400, "application/json", &error.to_string()).await,
                "json" => call.reply(422, "application/json", &json!({"input": sent}).to_string()).await,
                _ => {
                    call.begin().await;
                    if form == "later event" {
                        call.event("token").await;
                    }
                    call.event(error).await;
                    call.finish().await;
                }
            }
            let text = reply.await.unwrap().text();
            let values = [&sent["cache_salt"], &sent["bootstrap_room"]].map(|it| it.to_string().replace('"', ""));
            let names = ["bootstrap", "127.0.0.1", "dp_rank", "remote_", "transfer", "salt"];
            let mut secrets = values.iter().map(String::as_str).filter(|value| *value != "null").chain(names);
            assert!(text.contains("mine") && !secrets.any(|secret| text.contains(secret)), "{form}: {text}");
        }
    }
}

#[tokio::test]
async fn tensorrt_llms_internal_fields_need_trust() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{TENANTS}ops = {{ keys = 'ops', trusted = true }}")).await;
    let body = json!({"disaggregated_params": {}, "lora_request": {}});
    for (key, expected) in [("ann", json!({})), ("ops", body.clone())] {
        gateway.post(CHAT, &body).key(key).send().await.ok();
        assert_eq!(engine.last().json, expected);
    }
}

#[tokio::test]
async fn one_tenants_uploads_leave_room_for_another() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{TENANTS}[limits]\nbody = '2MiB'\nbuffered = '2MiB'")).await;
    let mut uploads = Vec::new();
    for count in 1..=5 {
        let mut client = gateway.raw_chat(&["authorization: Bearer ann", "content-length: 2000000"]).await;
        client.send(vec![b' '; 200_000]).await;
        eventually("what has arrived is counted", async || gateway.status().await["buffered_bytes"] == count * 200_000)
            .await;
        uploads.push(client);
    }
    let large = || gateway.post(CHAT, chat(&"x".repeat(500_000)));
    large().key("ann").send().await.refused(503, "no room");
    large().key("bob").send().await.ok();
    drop(uploads);
    gateway.settles().await;
    large().key("ann").send().await.ok();
}

#[tokio::test]
async fn one_tenants_responses_do_not_push_out_anothers() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{TENANTS}[limits]\nsessions = 4")).await;
    let create = async |key, store| {
        let created = gateway.post("/v1/responses", json!({"store": store})).key(key).send().await.ok();
        gateway.get(&format!("/v1/responses/{}", created.json()["id"].as_str().unwrap())).key(key)
    };
    let (bobs, anns) = (create("bob", true).await, create("ann", true).await);
    for _ in 0..8 {
        create("ann", false).await.send().await.refused(404, "no response");
    }
    anns.send().await.ok();
    for _ in 0..8 {
        create("ann", true).await.send().await.ok();
    }
    bobs.send().await.ok();
}

#[tokio::test]
async fn a_clients_key_goes_only_to_its_models_pool_and_a_miss_is_remembered() {
    let (own, other) = (Engine::vllm().start().await, Engine::vllm().models(&["other"]).start().await);
    let gateway = Gateway::before(&[&own], &pool("other", "round_robin", &[&other])).await;
    [&own, &other].iter().for_each(|engine| engine.always(Act::error(404)));
    for _ in 0..3 {
        let follow_up = json!({"model": MODEL, "previous_response_id": "resp_x"});
        assert_eq!(gateway.post("/v1/responses", follow_up).key("secret").send().await.status, 404);
    }
    assert_eq!((own.count(), other.count()), (4, 0));
    assert!(own.received().iter().all(|got| got.header("authorization") == Some("Bearer secret")));
    for _ in 0..3 {
        gateway.get("/v1/responses/resp_y").key("secret").send().await.refused(404, "resp_y");
    }
    assert_eq!((other.count(), other.last().header("authorization")), (1, None));
}

#[tokio::test]
async fn an_older_sglang_gets_the_salt_and_the_rank_in_the_fields_that_it_reads() {
    let engine = Engine::sglang().start().await;
    engine.page("/server_info", 200, json!({"version": "0.5.9", "dp_size": 2}));
    let gateway = Gateway::before(&[&engine], TENANTS).await;
    gateway.post("/generate", "{}").header(RANK, 1).key("ann").send().await.ok();
    let sent = engine.last().json.clone();
    assert_eq!(sent, json!({"data_parallel_rank": 1, "extra_key": salt(&gateway, &engine, "ann", Value::Null).await}));
}
