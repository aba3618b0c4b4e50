//! A request's way to a worker and its answer's way back.

use crate::support::*;

#[tokio::test]
async fn a_body_arrives_byte_for_byte() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::start(&pool("main", "cache_aware", &[&engine])).await;
    engine.always(Act::Reply(200, "{}".into()));
    for body in [
        r#"{"model":"m","messages":[],"top_k":3,"cache_salt":"s","x_new":{"a":[1]}}"#,
        r#"{"model":"m","input":"hi"}"#,
        " {\r\n\t\"z\" : 1.50 , \"a\":123456789012345678901234567890, \"e\":\"\\u00e9\\/é\" }\n",
        r#"{"a":NaN,"b":-Infinity,"prompt":"\ud800","a":1e999}"#,
        "{}",
    ] {
        for path in [CHAT, "/v1/responses", "/v1/completions?api-version=1"] {
            gateway.post(path, body).send().await.ok();
            assert_eq!((&*engine.last().path, &*engine.last().text()), (path, body));
        }
    }
}

#[tokio::test]
async fn a_saved_file_is_understood_in_whatever_letter_case_it_is_sent() {
    let engine = Engine::vllm().ranks(2).start().await;
    let gateway = Gateway::before(&[&engine], "[tenants.ann]\nkeys = 'ka'").await;
    let saved = "\u{feff}\r\n{\r\n\t\"user\": \"é\",\r\n\r\n\t\"data_parallel_rank\": 1\r\n}\r\n\r\n";
    let sized = format!("CONTENT-LENGTH: {}", saved.len());
    let chunks = format!("{:X}\r\n{saved}\r\n0\r\n\r\n", saved.len());
    for (headers, body) in [
        (["AUTHORIZATION: BEARER ka", "Content-Type: Application/JSON; charset=UTF-8", &sized], saved),
        (["authorization: bearer  ka ", "Content-Encoding: Identity", &sized], saved),
        (["X-Api-Key: ka", "Content-Encoding:", "Transfer-Encoding: Chunked"], &chunks),
    ] {
        let mut client = gateway.raw_chat(&headers).await;
        client.send(body).await;
        assert!(client.until("\r\n").await.contains(" 200 "), "{headers:?}");
        let got = engine.last();
        assert_eq!((&got.json, got.rank), (&json!({"user": "é", "cache_salt": got.json["cache_salt"]}), Some(1)));
    }
}

#[tokio::test]
async fn a_body_of_any_size_arrives_whole_whether_sized_or_chunked() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::start(&pool("main", "cache_aware", &[&engine])).await;
    for size in [65_535, 65_536, 65_537, 4 << 20] {
        let body = chat(&"x".repeat(size - chat("").to_string().len())).to_string();
        for request in [gateway.post(CHAT, &body), gateway.post(CHAT, &body).http2()] {
            request.send().await.ok();
            assert!(engine.last().body == body);
        }
        let mut client = gateway.raw_chat(&["transfer-encoding: chunked"]).await;
        for chunk in body.as_bytes().chunks(50_000).chain([&[][..]]) {
            client.send([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat()).await;
        }
        assert_eq!(client.until("\r\n").await, "HTTP/1.1 200 OK\r\n");
        assert!(engine.last().body == body);
    }
    gateway.settles().await;
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it_or_the_refusal() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "[limits]\nbody = 100").await;
    let mut client = gateway.raw_chat(&["expect: 100-continue", "content-length: 2"]).await;
    assert!(client.until("\r\n\r\n").await.starts_with("HTTP/1.1 100"));
    client.send("{}").await;
    assert!(client.until("\r\n").await.starts_with("HTTP/1.1 200"));
    assert_eq!(engine.last().header("expect"), None);

    // The connection ends, since the next bytes on it might or might not be that body.
    let mut client = gateway.raw_chat(&["expect: 100-continue", "content-length: 101"]).await;
    assert!(client.rest().await.starts_with("HTTP/1.1 413"));
}

#[tokio::test]
async fn each_event_is_passed_on_as_it_arrives() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for request in [gateway.streamed_chat(), gateway.streamed_chat().http2()] {
        let (mut call, mut stream) = engine.streaming(request).await;
        for word in ["second", "third"] {
            call.event(word).await;
            assert_eq!(stream.event().await, word);
        }
        call.finish().await;
        assert_eq!(stream.rest().await.ok().events(), ["[DONE]"]);
    }
    assert_eq!(gateway.metric("shunter_time_to_first_token_seconds_count", &[]).await, 2.0);
}

#[tokio::test]
async fn connections_are_kept_on_both_sides_and_after_a_refusal() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], NO_CHECKS).await;
    let mut client = gateway.raw().await;
    for (body, status, end) in
        [("{}", 200, "}}}"), ("{", 400, r#""error"}"#), (r#"{"stream":true}"#, 200, "\r\n0\r\n\r\n")].repeat(2)
    {
        client.send(format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())).await;
        assert!(client.until("\r\n").await.starts_with(&format!("HTTP/1.1 {status}")));
        client.until(end).await;
    }
    assert_eq!(engine.last().earlier, engine.received()[0].earlier + 3);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn idle_connections_to_a_worker_are_closed() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    let descriptors = gateway.footprint().1;
    engine.always(Act::Slowly(std::time::Duration::from_millis(500)));
    for reply in [(); 32].map(|()| gateway.chat().spawn()) {
        reply.await.unwrap().ok();
    }
    assert!(engine.received().iter().filter(|request| request.earlier == 0).count() > 4);
    eventually("the burst's connections are closed", async || gateway.footprint().1 <= descriptors + 1).await;
}

#[tokio::test]
async fn an_http_1_0_client_is_served() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let mut client = gateway.raw().await;
    client.send("GET /ready HTTP/1.0\r\n\r\n").await;
    assert!(client.rest().await.contains(" 200 "));

    let mut client = gateway.raw().await;
    client
        .send(format!(
            "POST {CHAT} HTTP/1.0\r\nconnection: keep-alive\r\ncontent-length: 15\r\n\r\n{{\"stream\":true}}"
        ))
        .await;
    let answer = client.rest().await;
    assert!(answer.ends_with("data: [DONE]\n\n") && !answer.contains("chunked"), "{answer}");
}

#[tokio::test]
async fn a_bad_request_gets_an_error_that_names_the_cause() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for body in ["", "[]", "null", "{", r#"{"a":1,}"#, "{} {}", r#"{"a":"\q"}"#, "{\"a\":\"\n\"}", "{'a':1}"] {
        gateway.post(CHAT, body).send().await.refused(400, "JSON");
    }
    gateway.chat().body(&b"{\"a\":\"\xff\"}"[..]).send().await.refused(400, "UTF-8");
    gateway.post(CHAT, json!({"model": 1})).send().await.refused(400, "`model`");
    gateway.post(CHAT, json!({"vllm_xargs": []})).send().await.refused(400, "`vllm_xargs`");
    gateway.chat().header("content-encoding", "br").send().await.refused(415, "compressed");
    gateway.get(CHAT).send().await.refused(405, "POST");
    for chunks in ["zz\r\n{}\r\n0\r\n\r\n", "2\r\n{}xx0\r\n\r\n"] {
        let mut client = gateway.raw_chat(&["transfer-encoding: chunked"]).await;
        client.send(chunks).await;
        assert!(client.rest().await.starts_with("HTTP/1.1 400"));
    }
    assert_eq!(engine.count(), 0);
    gateway.settles().await;
}

#[tokio::test]
async fn a_workers_error_passes_through_unchanged() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let flat = r#"{"error":{"message":"bad","param":"top_p"}}"#;
    for (status, kind, body) in [(400, "application/json", flat), (401, "text/plain", "No."), (500, "text/plain", "")] {
        engine.always(Act::Reply(status, body.into()));
        for request in [gateway.chat(), gateway.streamed_chat()] {
            let reply = request.send().await;
            assert_eq!((reply.status, reply.header("content-type"), &*reply.text()), (status, Some(kind), body));
        }
    }
}

#[tokio::test]
async fn a_worker_may_refuse_a_body_before_reading_it() {
    let engine = Engine::generic().limit(10_000).start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    assert_eq!(gateway.post(CHAT, chat(&"x".repeat(12 << 20))).send().await.status, 413);
    gateway.chat().send().await.ok();
}

/// Java's client makes this offer by default.
#[tokio::test]
async fn an_offer_to_upgrade_is_ignored() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for (framing, body) in [
        ("content-length: 15", r#"{"stream":true}"#),
        ("transfer-encoding: chunked", "f\r\n{\"stream\":true}\r\n0\r\n\r\n"),
    ] {
        let mut client = gateway
            .raw_chat(&["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AA", framing])
            .await;
        client.send(body).await;
        assert!(client.until("[DONE]\n\n\r\n0\r\n\r\n").await.starts_with("HTTP/1.1 200"));
        assert_eq!(["upgrade", "http2-settings"].map(|name| engine.last().headers.contains_key(name)), [false; 2]);
    }
}

#[tokio::test]
async fn headers_cross_unless_they_belong_to_one_connection() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let dropped = [("connection", "x-hop"), ("x-hop", "1"), ("proxy-authorization", "a"), ("accept-encoding", "gzip")];
    let request = gateway.chat().header("traceparent", "t").header("content-type", "application/x-www-form-urlencoded");
    let reply = dropped.iter().fold(request, |request, (name, value)| request.header(name, value)).send().await.ok();
    let got = engine.last();
    assert_eq!(dropped.map(|(name, _)| got.header(name)), [None; 4]);
    assert_eq!((got.header("traceparent"), got.header("host")), (Some("t"), Some(&*engine.address.to_string())));
    assert!(reply.header("x-request-id").is_some_and(|id| Some(id) == got.header("x-request-id")));
    assert_eq!(reply.header("x-shunter-worker"), None);

    let refusal = gateway.post(CHAT, "").header("x-request-id", "mine").send().await;
    assert_eq!(refusal.header("x-request-id"), Some("mine"));
    gateway.reconfigure(&(pool("main", "round_robin", &[&engine]) + "[access]\nshow_workers = true")).await;
    assert_eq!(gateway.chat().send().await.header("x-shunter-worker"), Some(&*engine.url));
}

#[tokio::test]
async fn a_workers_url_may_have_a_name_a_prefix_or_a_trailing_slash() {
    let engine = Engine::sglang().under("/engines/a").start().await;
    for url in [format!("{}/", engine.url), format!("{}/v1", engine.url), engine.url.replace("127.0.0.1", "localhost")]
    {
        let gateway = Folder::new().serve(&["--worker", &url]).await;
        gateway.chat().send().await.ok();
        assert_eq!(engine.last().path, format!("/engines/a{CHAT}"));
        assert_eq!(gateway.column("engine").await, ["sglang"]);
    }
}

#[tokio::test]
async fn clients_cannot_add_series_to_the_metrics() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for number in 0..300 {
        let name = format!("made-up-{number}");
        gateway.post(CHAT, json!({"model": name})).send().await.ok();
        for path in ["", "/v1/models", "/v1/responses"] {
            gateway.get(&format!("{path}/{name}")).send().await;
        }
    }
    assert!(!gateway.metrics().await.contains("made-up"));
    assert_eq!(gateway.metric("shunter_requests_total", &[r#"route="other""#]).await, 300.0);
}

#[tokio::test]
async fn base64_in_any_field_is_not_counted_as_text() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let (media, text) = ("QUJD+/09".repeat(50_000), "word ".repeat(80_000));
    let part = |part| json!({"messages": [{"content": [part]}]});
    for (path, body, is_media) in [
        (CHAT, part(json!({"image_embeds": media})), true),
        (CHAT, part(json!({"image_embeds": {"pixel_values": media}})), true),
        ("/v2/embed", json!({"images": [format!("data:image/png;base64,{media}")]}), true),
        ("/v1/responses", json!({"input": [{"encrypted_content": media}]}), true),
        ("/v1/completions", json!({"prompt_embeds": media}), true),
        (CHAT, part(json!({"text": media})), false),
        (CHAT, part(json!({"new_field": text})), false),
    ] {
        let estimated = async || gateway.metric("shunter_target_estimated_tokens_total", &[]).await;
        let before = estimated().await;
        gateway.post(path, body).send().await.ok();
        assert_eq!(estimated().await - before < 2000.0, is_media, "{path}");
    }
}
