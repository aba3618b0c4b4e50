//! `on_request`: what it sees, its edits, its limits, its failures, and where it comes from.

use crate::support::*;

const HOOKS: &str = "[hooks]\non_request = 'hook.rhai'\n";

fn script(body: &str) -> String {
    format!("fn on_request(req) {{\n{body}\n}}\n")
}

/// `more` is further keys of the pool, then further tables.
async fn hooked(body: &str, engine: &Engine, more: &str) -> Gateway {
    let config = format!("{}{more}\n{HOOKS}", pool("main", "round_robin", &[engine]));
    Folder::new().file("hook.rhai", script(body)).start(&config).await
}

#[tokio::test]
async fn it_sees_the_request_and_its_own_edits() {
    let engine = Engine::generic().start().await;
    let body = r#"let seen = [req.model, req.path, req.tenant, req.stream, req.session, req.max_tokens, req.tokens, req.header("X-A")];
        req.model = "other"; req.set_field("stream", true); req.set_header("x-a", 2); req.tag = "t"; req.set_field("o", #{ a: [1] });
        seen += [req.model, req.stream, req.header("x-a"), req.tag, req.field("o")];
        reject(418, #{ seen: seen }.to_json());
        throw "a rejection ends the script";"#;
    let gateway = hooked(body, &engine, "[tenants.ann]\nkeys = 'ka'").await;
    let request = gateway.post(CHAT, with(chat("12345678"), json!({"max_tokens": 9, "session_id": "s"})));
    let reply = request.key("ka").header("x-a", 1).send().await.refused(418, "");
    let message: Value = reply.json()["error"]["message"].as_str().unwrap().parse().unwrap();
    assert_eq!(message["seen"], json!(["m", CHAT, "ann", false, "s", 9, 2, "1", "other", true, "2", "t", {"a": [1]}]));
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_errors_total", &["cause=\"rejected_by_hook\""]).await, 1.0);
}

#[tokio::test]
async fn bytes_that_it_does_not_touch_arrive_as_sent() {
    let engine = Engine::generic().start().await;
    let body = r#"req.set_field("top_p", 0.5); req.remove_field("seed"); req.set_field("a\"b", "c\n\"");"#;
    let gateway = hooked(body, &engine, "").await;
    for size in [1, 100_000, 3_000_000] {
        let kept = format!(r#""model" : "m",  "x":1.10e2,"messages":[{{"content":"\u00e9{}"}}]"#, "y".repeat(size));
        gateway.post(CHAT, format!(r#"{{ "seed":1,{kept},"top_p":1,"se\u0065d":2 }}"#)).send().await.ok();
        assert!(engine.last().text() == format!(r#"{{ {kept},"top_p":0.5,"a\"b":"c\n\"" }}"#), "with {size} bytes");
    }
    gateway.settles().await;
}

#[tokio::test]
async fn no_spelling_slips_past_a_cap() {
    let engine = Engine::generic().start().await;
    engine.always(Act::Reply(200, "{}".into()));
    let gateway = Gateway::before(&[&engine], "[hooks]\non_request = 'cap_tokens'\nparams.max_tokens = 50").await;
    let nested = |params: Value| json!({"sampling_params": params});
    for (path, sent, expected) in [
        (CHAT, json!({}), json!({"max_tokens": 50})),
        (CHAT, json!({"max_tokens": 7}), json!({"max_tokens": 7})),
        (CHAT, json!({"max_tokens": null}), json!({"max_tokens": 50})),
        (CHAT, json!({"max_tokens": -1}), json!({"max_tokens": 50})),
        (CHAT, json!({"max_tokens": "9_000"}), json!({"max_tokens": 50})),
        (CHAT, json!({"max_completion_tokens": 0}), json!({"max_completion_tokens": 50})),
        (
            CHAT,
            json!({"max_completion_tokens": 7, "max_tokens": 99}),
            json!({"max_completion_tokens": 50, "max_tokens": 50}),
        ),
        (CHAT, json!({"max_tokens": 7, "n_predict": 99}), json!({"max_tokens": 50, "n_predict": 50})),
        (
            "/v1/completions",
            json!({"max_completion_tokens": 7}),
            json!({"max_completion_tokens": 50, "max_tokens": 50}),
        ),
        ("/v1/messages", json!({"max_tokens": 99}), json!({"max_tokens": 50})),
        ("/v1/responses", json!({"max_output_tokens": 1e3}), json!({"max_output_tokens": 50})),
        ("/generate", json!({"max_tokens": 7}), with(nested(json!({"max_new_tokens": 50})), json!({"max_tokens": 7}))),
        (
            "/generate",
            nested(json!([{"max_new_tokens": 7}, {}])),
            nested(json!([{"max_new_tokens": 50}, {"max_new_tokens": 50}])),
        ),
        ("/inference/v1/generate", nested(json!({"seed": 1})), nested(json!({"seed": 1, "max_tokens": 50}))),
        ("/v1/embeddings", json!({}), json!({})),
    ] {
        gateway.post(path, &sent).send().await.ok();
        assert_eq!(engine.last().json, expected, "{path} {sent}");
    }
    gateway.post("/generate", nested(json!(5))).send().await.refused(400, "must be an object");
}

#[tokio::test]
async fn the_model_that_it_sets_chooses_the_pool() {
    let (small, large) =
        (Engine::vllm().models(&["small"]).start().await, Engine::vllm().models(&["large"]).start().await);
    let more =
        pool("other", "cache_aware", &[&large]) + "[hooks]\non_request = 'choose_model'\nparams.long_tokens = 100";
    let gateway = Gateway::before(&[&small], &more).await;
    let auto = |text: &str| gateway.post(CHAT, with(chat(text), json!({"model": "auto"})));
    assert_eq!(auto("hi").send().await.ok().engine(), small.url);
    assert_eq!(auto(&"word ".repeat(200)).send().await.ok().engine(), large.url);
    assert_eq!(auto("hi").header("x-tier", "best").send().await.ok().engine(), large.url);
    assert_eq!([&small.last().json["model"], &large.last().json["model"]], ["small", "large"]);
}

#[tokio::test]
async fn it_cannot_undo_what_is_stripped_and_a_header_stays_text() {
    let engine = Engine::vllm().start().await;
    let body = r#"for name in ["bootstrap_host", "kv_transfer_params", "priority"] { req.set_field(name, "x"); }
        req.set_header("x-vllm-priority", 1); req.set_header("x-user", req.field("user")); req.remove_header("x-secret");"#;
    let gateway = hooked(body, &engine, "[tenants.ann]\nkeys = 'ka'").await;
    let request = gateway.post(CHAT, json!({"user": "a\r\nx-forged: é"})).key("ka").header("x-secret", 1);
    request.header("connection", "x-user").send().await.ok();
    let got = engine.last();
    assert_eq!(Vec::from_iter(got.json.as_object().unwrap().keys()).len(), 2, "only `user` and the salt: {}", got.json);
    assert_eq!(got.header("x-user"), Some("a%0D%0Ax-forged: %C3%A9"));
    assert_eq!(["x-vllm-priority", "x-forged", "x-secret"].map(|name| got.header(name)), [None; 3]);
}

#[tokio::test]
async fn a_failure_refuses_the_request_and_shows_its_line() {
    let engine = Engine::generic().start().await;
    let failures = [
        r#"throw "oops""#,
        "loop {}",
        "return false",
        r#"req.set_header("Authorization", "Bearer x")"#,
        r#"req.set_header("content-length", 1)"#,
        r#"req.remove_header("transfer-encoding")"#,
        r#"req.set_header("a b", 1)"#,
        r#"req.set_header("x-long", req.field("prompt"))"#,
        r#"req.set_field("prompt", req.field("prompt"))"#,
        r#"req.remove_field("cache_salt")"#,
        "req.model = 5",
        "req.max_tokens = 0",
    ];
    let arms = failures
        .iter()
        .enumerate()
        .map(|(number, line)| format!("if req.header(\"x-fail\") == \"{number}\" {{ {line}; }}"));
    let gateway = hooked(&Vec::from_iter(arms).join("\n"), &engine, "").await;
    for (number, line) in failures.iter().enumerate() {
        let reply = gateway.post(CHAT, json!({"prompt": "x".repeat(70_000)})).header("x-fail", number).send().await;
        assert_eq!(reply.status, 500, "{line}");
    }
    assert_eq!(engine.count(), 0);
    gateway.settles().await;
    assert_eq!(gateway.metric("shunter_errors_total", &["cause=\"hook_failed\""]).await, failures.len() as f64);
    gateway.logs("hook.rhai:2:").await;
    assert_eq!(gateway.status().await["pools"][0]["last_script_error"]["position"][0], 1 + failures.len());
    gateway.chat().send().await.ok();
}

#[tokio::test]
async fn requests_with_no_json_body_go_through_it_too() {
    let engine = Engine::vllm().start().await;
    let body = r#"if req.header("x-deny") != () { try { reject(403, req.path); } catch {} }
        req.set_header("x-seen", req.path); req.set_field("a", 1); req.max_tokens = 5;"#;
    let gateway = hooked(body, &engine, "passthrough = ['/upload']").await;
    let id = gateway.post("/v1/responses", "{}").send().await.ok().json()["id"].as_str().unwrap().to_owned();
    engine.always(Act::Reply(200, "{}".into()));
    let stored = format!("/v1/responses/{id}");
    for (method, path, body) in [("POST", "/upload", "raw"), ("GET", &stored, "")] {
        gateway.request(method, path).body(body).header("x-deny", 1).send().await.refused(403, path);
        gateway.request(method, path).body(body).send().await.ok();
        assert_eq!((engine.last().header("x-seen"), &*engine.last().text()), (Some(path), body));
    }
}

#[tokio::test]
async fn one_file_serves_as_hook_and_policy_and_reloads() {
    let engine = Engine::generic().start().await;
    let pick = "fn pick(req, targets) { reject(418, `<${req.tag}>`) }";
    let folder = Folder::new().file("p.rhai", script(r#"req.tag(req.header("x-team"));"#) + pick);
    let gateway = folder.serve(&["--worker", &engine.url, "--policy", "p.rhai"]).await;
    gateway.chat().header("x-team", "a \"b\"").send().await.refused(418, "<a__b_>");
    gateway.chat().header("x-team", "x".repeat(99)).send().await.refused(418, &format!("<{}>", "x".repeat(64)));
    gateway.edit("p.rhai", script("req.max_tokens = 3;")).await;
    gateway.chat().send().await.ok();
    assert_eq!(engine.last().json["max_tokens"], 3);
}

#[tokio::test]
async fn a_tag_reaches_the_access_log_even_if_the_request_is_rejected() {
    let engine = Engine::generic().start().await;
    let gateway =
        hooked(r#"req.tag("blocked"); reject(403, "no")"#, &engine, "[telemetry]\naccess_log = 'access.log'").await;
    gateway.chat().send().await.refused(403, "no");
    let log = || std::fs::read_to_string(gateway.folder.path("access.log")).unwrap_or_default();
    eventually("the line is written", async || log().contains(r#""tag":"blocked""#)).await;
}

#[tokio::test]
async fn check_finds_a_hooks_mistakes() {
    let pools = |first: &str, second: &str| {
        format!(
            "[pools.a]\nregistration = true\npolicy = '{first}'\n[pools.b]\nregistration = true\npolicy = '{second}'\n"
        )
    };
    let plain = pools("round_robin", "round_robin");
    for (config, body, words) in [
        (plain.clone() + HOOKS, "if req.rank == 7 { req.set_feild(\"a\", 1); }", "did you mean `set_field`?"),
        (plain.clone() + HOOKS, "if req.rank == 7 { req.tenant = \"b\"; }", "hook.rhai:2:24: `tenant` cannot be set"),
        (plain.clone() + HOOKS, "if req.rank == 7 { print(req.queue_length); }", "no property `queue_length`"),
        (plain.clone() + HOOKS, "req.set_header(\"host\", \"x\");", "hook.rhai:2:"),
        (plain.clone() + HOOKS + "params.a = 1", "", "no parameter `a`"),
        (plain.clone() + "[hooks]\non_request = 'round_robin'", "", "no `fn on_request(req)`"),
        (plain.clone() + "[hooks]\nparams.a = 1", "", "`hooks.on_request`"),
        (pools("hook.rhai", "cap_tokens"), "", "name it in `hooks.on_request`"),
    ] {
        let run = Folder::new().file("hook.rhai", script(body)).file("c.toml", config).run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{words}: {run:?}");
    }
    let folder = Folder::new().file("hook.rhai", script("throw 1;"));
    assert_eq!(folder.run(&["check", "hook.rhai"]).await.code, Some(1));
}

#[tokio::test]
async fn a_failing_case_says_what_the_hook_did() {
    let cases = "[[case]]\nname = 'a'\nexpect = 'unchanged'\n[[case]]\nname = 'b'\nexpect.headers.x-a = '2'\n";
    let folder = Folder::new().file("h.rhai", script(r#"req.set_header("x-a", 1);"#)).file("h.test.toml", cases);
    let run = folder.run(&["test", "h.rhai"]).await;
    for words in ["got `set the header `x-a` to `1``", r#"expected `x-a` to be "2", but it is "1""#, "2 failed"] {
        assert!(run.stdout.contains(words), "{run:?}");
    }
}
