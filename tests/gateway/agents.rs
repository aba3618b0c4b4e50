//! Coding agents, with no set-up: Claude Code, Codex and OpenCode.

use std::io::Write;

use crate::support::*;

const MESSAGES: &str = "/v1/messages";
const TELLS_CACHED: &str = r#"fn pick(req, targets) {
    let cached = targets[0].cached_tokens;
    if req.header("x-tell") == () { targets[0] } else { reject(418, `${cached}`) }
}"#;

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn billing(turn: u32) -> String {
    format!("x-anthropic-billing-header: cc_version=2.1.200.a{turn}; cc_entrypoint=cli; cch={turn:05};")
}

async fn cached(gateway: &Gateway, path: &str, body: &Value) -> f64 {
    let reply = gateway.post(path, body).header("x-tell", 1).send().await.refused(418, "");
    reply.json()["error"]["message"].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn claude_codes_billing_line_reaches_neither_engine_nor_the_index() {
    let rules = "Be brief, \"é\".\n".repeat(500);
    let as_block = |turn| (json!([text(&billing(turn)), text(&rules)]), json!([text(&rules)]));
    let as_line = |turn| (json!([text(&format!("{}\n{rules}", billing(turn)))]), json!([text(&rules)]));
    let as_string = |turn| (json!(format!("{}\n{rules}", billing(turn))), json!(rules));
    for (spec, drops_it) in [(Engine::sglang(), true), (Engine::vllm(), true), (Engine::generic(), false)] {
        let engine = spec.start().await;
        let gateway = Gateway::scripted(TELLS_CACHED, &[&engine], "").await;
        for (turn, (system, clean)) in [as_block(0), as_block(1), as_line(2), as_string(3)].into_iter().enumerate() {
            let body = with(chat("hi"), json!({"system": system}));
            assert_eq!(cached(&gateway, MESSAGES, &body).await > 1500.0, turn > 0, "turn {turn}");
            for path in [MESSAGES, "/v1/messages/count_tokens"] {
                gateway.post(path, &body).send().await.ok();
                assert_eq!(
                    engine.last().json,
                    with(chat("hi"), json!({"system": if drops_it { &clean } else { &system }}))
                );
            }
        }
        for system in [json!([text(&format!("Explain {}", billing(0)))]), json!([1, 2, text(&billing(0))])] {
            let body = with(chat("hi"), json!({"system": system}));
            gateway.post(MESSAGES, &body).send().await.ok();
            assert_eq!(engine.last().json, body);
        }
    }
}

#[tokio::test]
async fn notes_that_the_engines_ignore_do_not_move_a_prompt() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::scripted(TELLS_CACHED, &[&engine], "").await;
    let long = "word ".repeat(2000);
    let marks = json!({"cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}});
    let claude = |notes: &Value, parameter: &str| {
        let tool = json!({"name": "read", "input_schema": {"properties": {parameter: {"type": "string"}}}});
        let parts = [with(text("hi"), notes.clone()), text(&long)];
        json!({"tools": [with(tool, notes.clone())], "messages": [{"role": "user", "content": parts}]})
    };
    gateway.post(MESSAGES, claude(&marks, "cache_control")).send().await.ok();
    assert!(cached(&gateway, MESSAGES, &claude(&json!({}), "cache_control")).await > 2000.0);
    assert_eq!(cached(&gateway, MESSAGES, &claude(&marks, "prompt_cache_breakpoint")).await, 0.0);

    let codex = |id: &str| {
        let notes = json!({"turn_id": id, "count": [1, 2]});
        let item = json!({"id": id, "internal_chat_message_metadata_passthrough": notes, "role": "user", "text": long});
        json!({"input": [item], "client_metadata": {"turn_id": id}})
    };
    gateway.post("/v1/responses", codex("one")).send().await.ok();
    assert!(cached(&gateway, "/v1/responses", &codex("another")).await > 2000.0);
}

#[tokio::test]
async fn each_clients_session_is_known_to_scripts() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { reject(418, `<${req.session}>`) }", &[&engine], "").await;
    for name in ["x-claude-code-session-id", "session-id", "session_id", "x-session-affinity", "x-smg-routing-key"] {
        gateway.chat().header(name, "s").send().await.refused(418, "<s>");
        gateway.chat().header(name, "s").header("x-session-id", "own").send().await.refused(418, "<own>");
    }
    let subagent = gateway.chat().header("x-claude-code-session-id", "s").header("x-claude-code-agent-id", "a");
    subagent.send().await.refused(418, "<s/a>");
}

fn compressed(encoding: &str, body: &[u8]) -> Vec<u8> {
    if encoding == "zstd" {
        return zstd::encode_all(body, 1).unwrap();
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_compressed_body_is_served_within_the_limits() {
    let engine = Engine::vllm().start().await;
    let more = "passthrough = ['/upload']\n[limits]\nbody = '1MiB'\nbuffered = '1400KiB'";
    let gateway = Gateway::before(&[&engine], more).await;
    let body = chat(&"word ".repeat(150_000)).to_string();
    for encoding in ["zstd", "gzip"] {
        let post = |path, bytes: &[u8]| {
            gateway.request("POST", path).body(bytes.to_vec()).header("content-encoding", encoding)
        };
        let packed = compressed(encoding, body.as_bytes());
        engine.once(Act::Step);
        let reply = post(CHAT, &packed).spawn();
        let mut call = engine.call().await;
        assert_eq!((call.request.text(), call.request.header("content-encoding")), (body.clone(), None));
        assert_eq!(gateway.status().await["buffered_bytes"], body.len());
        post(CHAT, &packed).send().await.refused(503, "no room");
        call.reply(200, "application/json", "{}").await;
        reply.await.unwrap().ok();

        // Frames may follow one another.
        let bomb = compressed(encoding, &vec![b' '; 1_000_000]).repeat(20);
        post(CHAT, &bomb).send().await.refused(413, "limit");
        post(CHAT, &packed[..packed.len() - 5]).send().await.refused(400, "decoded");
        post(CHAT, b"{}").send().await.refused(400, "decoded");
        post("/upload", &packed).send().await.ok();
        assert_eq!((&engine.last().body[..], engine.last().header("content-encoding")), (&packed[..], Some(encoding)));
        gateway.settles().await;
    }
}
