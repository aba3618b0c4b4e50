//! What browsers are told, and whose address a request has.

use crate::support::*;

const APP: &str = "https://app.example";
const ORIGINS: &str = "[access]\nallow_origins = ['HTTPS://App.example:443/', 'chrome-extension://abc']\n";
const TENANT: &str = "[tenants.ann]\nkeys = 'ka'\nrequests_per_minute = 3\n";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";

fn preflight(gateway: &Gateway, origin: &str) -> Request {
    gateway.request("OPTIONS", CHAT).header("origin", origin).header("access-control-request-method", "POST")
}

/// Answers as vLLM and SGLang do by default, which is to allow every origin.
async fn answer_to_all(engine: &Engine) {
    let cors = "Access-Control-Allow-Origin: *\r\naccess-control-allow-credentials: true\r\nvary: Accept";
    let head = format!("HTTP/1.1 200 \r\n{cors}\r\nconnection: close\r\ncontent-length: 2\r\n\r\n");
    engine.call().await.write(head + "{}").await;
}

#[tokio::test]
async fn a_preflight_needs_no_key_but_a_listed_origin() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{ORIGINS}{TENANT}")).await;
    let asked = "authorization,content-type,x-stainless-os";
    for request in [preflight(&gateway, APP), preflight(&gateway, APP).http2()] {
        let reply = request.header("access-control-request-headers", asked).send().await.ok();
        assert_eq!(reply.header(ALLOW_ORIGIN), Some(APP));
        assert_eq!(reply.header("access-control-allow-headers"), Some(asked));
        assert_eq!(reply.header("access-control-allow-methods"), Some("POST"));
    }
    preflight(&gateway, "chrome-extension://abc").send().await.ok();
    for origin in ["http://app.example", "https://app.example:8443", "https://app.example.evil.test", "null"] {
        let reply = preflight(&gateway, origin).send().await.refused(403, "allow_origins");
        assert_eq!(reply.header(ALLOW_ORIGIN), None);
    }
    assert_eq!(engine.count(), 0);

    gateway
        .reconfigure(&format!("{}[access]\nallow_origins = ['*']\n{TENANT}", pool("main", "round_robin", &[&engine])))
        .await;
    assert_eq!(preflight(&gateway, "https://any.test").send().await.ok().header(ALLOW_ORIGIN), Some("*"));
}

#[tokio::test]
async fn every_kind_of_answer_names_a_listed_origin() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], &format!("{ORIGINS}{TENANT}[timeouts]\nkeep_alive = '50ms'")).await;
    let mut heads = Vec::new();
    engine.once(Act::Hang);
    for (request, status) in [
        (gateway.streamed_chat().key("ka"), 200),
        (gateway.streamed_chat().key("ka"), 200),
        (gateway.chat().key("ka"), 200),
        (gateway.chat().key("ka"), 429),
        (gateway.chat(), 401),
        (gateway.get("/nowhere"), 404),
        (gateway.get("/v1/models").key("ka"), 200),
    ] {
        let stream = request.header("origin", APP).stream().await;
        assert_eq!(stream.status, status);
        eventually("the first request has arrived", async || engine.count() > 0).await;
        heads.push(stream.headers);
    }
    for headers in heads {
        assert_eq!([&headers[ALLOW_ORIGIN], &headers["vary"]], [APP, "Origin"]);
        let exposed = headers["access-control-expose-headers"].to_str().unwrap();
        let mut ours = headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-r"));
        assert!(ours.all(|name| exposed.contains(name)) && exposed.contains("retry-after"), "{headers:?}");
    }
}

#[tokio::test]
async fn a_worker_cannot_widen_the_list() {
    let engine = Engine::generic().start().await;
    engine.always(Act::Step);
    for (access, origin, allowed, vary) in [
        ("", APP, None, &["Accept"][..]),
        (ORIGINS, "https://other.example", None, &["Accept", "Origin"]),
        (ORIGINS, APP, Some(APP), &["Accept", "Origin"]),
    ] {
        let gateway = Gateway::before(&[&engine], &format!("passthrough = ['/upload']\n{access}")).await;
        for request in [gateway.chat(), gateway.post("/upload", "x")] {
            let (reply, ()) = tokio::join!(request.header("origin", origin).send(), answer_to_all(&engine));
            assert_eq!(Vec::from_iter(reply.headers.get_all(ALLOW_ORIGIN)), Vec::from_iter(allowed));
            assert_eq!(reply.header("access-control-allow-credentials"), None);
            assert_eq!(Vec::from_iter(reply.headers.get_all("vary")), vary);
        }
    }
}

#[tokio::test]
async fn what_no_browser_sends_as_an_origin_is_a_mistake() {
    for origin in ["app.example", "https://app.example/chat", "https://*.example", "null", "https://me@app.example"] {
        let config = format!("[pools.main]\nregistration = true\n[access]\nallow_origins = ['{origin}']");
        let run = Folder::new().file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && (run.stdout.clone() + &run.stderr).contains("is not an origin"), "{run:?}");
    }
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_browser_lets_a_listed_page_read_answers_and_no_other() {
    let [engine, listed, unlisted] = Engine::generic().several().await;
    let gateway = Gateway::before(&[&engine], &format!("[access]\nallow_origins = ['{}']\n{TENANT}", listed.url)).await;
    for site in [&listed, &unlisted] {
        site.page("/app", 200, "{}");
    }
    let browser = Browser::open(&format!("{}/app", listed.url)).await;
    let fetch = async |path: &str, headers: &Value, body: Value| {
        let options = json!({"method": "POST", "headers": headers, "body": body.to_string()});
        let read = "async (reply) => ({status: reply.status, headers: Object.fromEntries(reply.headers), \
                    body: await reply.text()})";
        let call = format!("fetch('http://{}{path}', {options}).then({read}, () => 'blocked')", gateway.address);
        browser.evaluate(&call).await
    };
    let common = json!({"content-type": "application/json", "x-stainless-lang": "js", "x-stainless-retry-count": "0"});
    let openai = with(common.clone(), json!({"authorization": "Bearer ka", "openai-organization": "o"}));
    let anthropic = json!({"x-api-key": "ka", "anthropic-version": "2023-06-01", "anthropic-dangerous-direct-browser-access": "true"});

    let whole = fetch("/v1/messages", &with(common.clone(), anthropic), chat("hi")).await;
    assert_eq!(whole["headers"]["x-ratelimit-remaining-requests"], "2", "{whole}");
    assert!(whole["headers"]["x-request-id"].is_string());
    let streamed = fetch(CHAT, &openai, streamed_chat("hi")).await;
    assert!(streamed["body"].as_str().unwrap().ends_with("data: [DONE]\n\n"), "{streamed}");
    assert_eq!(fetch(CHAT, &common, chat("hi")).await["status"], 401);
    assert_eq!(fetch(CHAT, &openai, chat("hi")).await["status"], 200);
    let refused = fetch(CHAT, &openai, chat("hi")).await;
    assert!(refused["status"] == 429 && refused["headers"]["retry-after"].is_string(), "{refused}");

    browser.command("/url", json!({"url": format!("{}/app", unlisted.url)})).await;
    assert_eq!(fetch(CHAT, &openai, chat("hi")).await, "blocked");
    assert_eq!(fetch(CHAT, &json!({}), chat("hi")).await, "blocked");
}

#[tokio::test]
async fn the_log_has_the_last_address_that_a_trusted_proxy_saw() {
    let engine = Engine::generic().start().await;
    let proxies = "[access]\ntrusted_proxies = ['127.0.0.1', '10.0.0.0/8', 'fd00::/8']\n";
    let cases: [(&str, &[&str], &str); 11] = [
        ("", &["192.0.2.1"], "127.0.0.1"),
        ("[access]\ntrusted_proxies = ['10.0.0.0/8']\n", &["192.0.2.1, 10.0.0.1"], "127.0.0.1"),
        (proxies, &[], "127.0.0.1"),
        (proxies, &["198.51.100.6, 192.0.2.1, 10.0.0.1"], "192.0.2.1"),
        (proxies, &["198.51.100.6", "192.0.2.1,10.0.0.2", "fd00::1"], "192.0.2.1"),
        (proxies, &["192.0.2.1:4711, ::ffff:10.0.0.1,"], "192.0.2.1"),
        (proxies, &["[2001:db8::1]:4711, [fd00::1]"], "2001:db8::1"),
        (proxies, &["::ffff:192.0.2.1"], "192.0.2.1"),
        (proxies, &["10.0.0.3, 10.0.0.1"], "10.0.0.3"),
        (proxies, &["192.0.2.1, unknown, 10.0.0.1"], "10.0.0.1"),
        (proxies, &["caf\u{e9}, 192.0.2.1"], "192.0.2.1"),
    ];
    for cases in cases.chunk_by(|a, b| a.0 == b.0) {
        let gateway = Gateway::before(&[&engine], &format!("{}[telemetry]\naccess_log = '-'", cases[0].0)).await;
        for (number, (_, lines, client)) in cases.iter().enumerate() {
            let lines = String::from_iter(lines.iter().map(|line| format!("X-Forwarded-For: {line}\r\n")));
            let mut raw = gateway.raw().await;
            raw.send(format!("GET /v1/models HTTP/1.1\r\nhost: g\r\nx-request-id: case-{number}.\r\n{lines}\r\n"))
                .await;
            gateway.logs(&format!("case-{number}.")).await;
            let log = gateway.log();
            let line = log.lines().find(|line| line.contains(&format!("case-{number}."))).unwrap();
            assert!(line.contains(&format!("\"client\":\"{client}\"")), "{lines} gave {line}");
        }
    }
}

#[tokio::test]
async fn no_claim_of_an_address_reaches_a_worker() {
    let engine = Engine::generic().start().await;
    engine.always(Act::Reply(200, "{}".into()));
    let names = ["x-forwarded-for", "forwarded", "x-real-ip", "x-forwarded-host", "true-client-ip"];
    for access in ["", "[access]\ntrusted_proxies = ['127.0.0.1']"] {
        let gateway = Gateway::before(&[&engine], &format!("passthrough = ['/upload']\n{access}")).await;
        for request in [gateway.chat(), gateway.post("/upload", "x")] {
            names.iter().fold(request, |request, name| request.header(name, "192.0.2.1")).send().await.ok();
            assert_eq!(names.map(|name| engine.last().headers.contains_key(name)), [false; 5]);
        }
    }
}

#[tokio::test]
async fn a_trainer_may_call_through_a_trusted_proxy_only() {
    let engine = Engine::sglang().start().await;
    let more = "registration = true\ntrainers = ['192.0.2.1', '127.0.0.1']\n[access]\ntrusted_proxies = ['127.0.0.1']";
    let gateway = Gateway::before(&[&engine], more).await;
    let from = |hops| gateway.get("/workers").header("x-forwarded-for", hops).header("via", "1.1 proxy").send();
    from("192.0.2.1").await.ok();
    from("198.51.100.6").await.refused(403, "`trainers`");
    from("192.0.2.1, 198.51.100.6").await.refused(403, "`trainers`");
    from("198.51.100.6, 192.0.2.1").await.refused(403, "proxy");
    from("unknown").await.refused(403, "proxy");
    gateway.get("/workers").header("x-real-ip", "192.0.2.1").send().await.refused(403, "proxy");
}
