//! The prefix index, fed by the engines' own publishers over real ZMQ sockets.

use std::ops::Range;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use zeromq::{PubSocket, Socket, SocketSend, ZmqMessage};

use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";
const ENGINES: [&str; 2] = ["sglang", "vllm"];

/// If asked, refuses with the prompt's tokens and then those that each target has cached.
const SCRIPT: &str = r#"
fn pick(req, targets) {
    if req.header("x-tell") == () {
        return targets.min_by(targets.uncached_tokens);
    }
    let facts = [req.tokens];
    for t in targets { facts.push(t.cached_tokens); }
    reject(418, `${facts}`)
}
"#;

/// A fake engine with real publishers.
struct Worker {
    engine: Engine,
    python: Child,
    answers: Lines<BufReader<ChildStdout>>,
    ranks: i64,
}

impl Worker {
    /// `options` are those of `Publishers`.
    async fn start(name: &str, options: Value) -> Self {
        let ranks = options["ranks"].as_i64().unwrap_or(1);
        let engine = if name == "vllm" { Engine::vllm() } else { Engine::sglang() };
        let engine = engine.ranks(ranks).models(&[MODEL, "adapter"]).start().await;
        let mut command = Command::new("shunter-events-python");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cache_events/publisher.py"));
        command.arg(with(options, json!({"engine": name})).to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut python = command.spawn().expect("shunter-events-python is on the PATH");
        let answers = BufReader::new(python.stdout.take().unwrap()).lines();
        let mut worker = Self { engine, python, answers, ranks };
        let page = worker.call("page", json!({})).await;
        worker.engine.page(page[0].as_str().unwrap(), 200, &page[1]);
        worker
    }

    async fn call(&mut self, method: &str, arguments: impl ToString) -> Value {
        let line = format!("[\"{method}\", {}]\n", arguments.to_string());
        self.python.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        let answer = within("the publisher", self.answers.next_line()).await.unwrap();
        serde_json::from_str(&answer.expect("an answer")).unwrap()
    }

    async fn publish(&mut self, events: &[Value]) {
        self.call("publish", json!({"events": events})).await;
    }

    async fn lose(&mut self, events: &[Value]) {
        self.call("publish", json!({"events": events, "lost": true})).await;
    }

    fn config(&self, cache_events: &str) -> String {
        pool("main", "policy.rhai", &[&self.engine]) + cache_events + "\n[health]\ninterval = '100ms'"
    }

    async fn gateway(&self) -> Gateway {
        self.gateway_in(Folder::new(), "cache_events = {}").await
    }

    async fn gateway_in(&self, folder: Folder, cache_events: &str) -> Gateway {
        let gateway = folder.file("policy.rhai", SCRIPT).start(&self.config(cache_events)).await;
        follows(&gateway, self.ranks).await;
        gateway
    }

    /// Waits until the ranks have these tokens of a prompt cached. A subscription takes effect a moment after it is
    /// made, so the batches here, which change nothing, also show up any that it has missed.
    async fn shows(&mut self, gateway: &Gateway, body: &Value, cached: &[i64]) {
        eventually(&format!("{cached:?} tokens are cached"), async || {
            for rank in 0..self.ranks {
                self.call("publish", json!({"events": [{"type": "NotInventedYet", "x": 1}], "rank": rank})).await;
            }
            facts(gateway, body).await[1..] == *cached
        })
        .await;
    }
}

async fn follows(gateway: &Gateway, ranks: i64) {
    let what = format!("{ranks} ranks are followed");
    eventually(&what, async || gateway.status().await["pools"][0]["cache_event_ranks"] == ranks).await;
}

async fn facts(gateway: &Gateway, body: &Value) -> Vec<i64> {
    // `json!` sorts keys, so a body whose order matters comes as a string.
    let text = body.as_str().map_or_else(|| body.to_string(), String::from);
    let path = if text.contains("\"messages\"") { CHAT } else { COMPLETIONS };
    let reply = gateway.post(path, text).header("x-tell", 1).send().await.refused(418, "[");
    serde_json::from_str(reply.json()["error"]["message"].as_str().unwrap()).unwrap()
}

fn prompt(ids: Range<u32>) -> Value {
    json!({"model": MODEL, "prompt": Vec::from_iter(ids)})
}

/// In pages of `size`, each named by its last id.
fn stored(ids: Range<u32>, size: usize) -> Value {
    let hashes = Vec::from_iter(ids.clone().skip(size - 1).step_by(size));
    json!({"type": "BlockStored", "block_hashes": hashes, "token_ids": Vec::from_iter(ids), "block_size": size})
}

fn removed(hashes: &[u32]) -> Value {
    json!({"type": "BlockRemoved", "block_hashes": hashes})
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn stores_evictions_and_flushes_reach_the_index_of_their_own_rank() {
    for (engine, size) in [("sglang", 1), ("sglang", 64), ("vllm", 16)] {
        let mut worker = Worker::start(engine, json!({"ranks": 2})).await;
        // Before the gateway starts, so that only a replay can tell it.
        worker.call("publish", json!({"events": [stored(0..64, size)], "rank": 1})).await;
        let (gateway, body) = (worker.gateway().await, prompt(0..300));
        worker.shows(&gateway, &body, &[0, 64]).await;
        gateway.post(COMPLETIONS, prompt(0..65)).send().await.ok();
        assert_eq!(worker.engine.last().rank, Some(1));

        let rest = with(stored(128..256, size), json!({"parent_block_hash": 127}));
        worker.publish(&[stored(0..128, size), rest.clone(), rest]).await;
        worker.shows(&gateway, &body, &[256, 64]).await;
        worker.publish(&[removed(&Vec::from_iter(192..256))]).await;
        worker.shows(&gateway, &body, &[192, 64]).await;
        worker.publish(&[json!({"type": "AllBlocksCleared"})]).await;
        worker.shows(&gateway, &body, &[0, 64]).await;
        assert!(!gateway.log().contains("WARN"), "{}", gateway.log());
    }
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn what_the_gateway_sent_is_a_guess_until_events_remove_it() {
    let mut worker = Worker::start("vllm", json!({})).await;
    let (gateway, text) = (worker.gateway().await, chat(&"no tokenizer reads this ".repeat(11)));
    gateway.post(COMPLETIONS, prompt(0..64)).send().await.ok();
    gateway.post(CHAT, &text).send().await.ok();
    worker.shows(&gateway, &prompt(0..64), &[64]).await;
    worker.publish(&[stored(0..64, 16), removed(&[63, 47])]).await;
    worker.shows(&gateway, &prompt(0..64), &[32]).await;
    worker.shows(&gateway, &text, &[64]).await;
    worker.publish(&[json!({"type": "AllBlocksCleared"})]).await;
    worker.shows(&gateway, &text, &[0]).await;
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn a_block_is_held_while_any_fast_tier_group_or_copy_has_it() {
    let mut worker = Worker::start("vllm", json!({})).await;
    let gateway = worker.gateway().await;
    let offloaded = with(stored(0..32, 16), json!({"medium": "CPU", "token_ids": []}));
    let (in_group, in_storage) = (json!({"group_idx": 1}), json!({"medium": "STORAGE"}));
    worker.publish(&[stored(0..64, 16), offloaded, with(stored(0..48, 16), in_group.clone())]).await;
    worker.publish(&[with(stored(0..64, 16), in_storage), removed(&[15, 31, 47, 63])]).await;
    worker.shows(&gateway, &prompt(0..64), &[48]).await;
    worker.publish(&[with(removed(&[15, 31, 47]), in_group)]).await;
    worker.shows(&gateway, &prompt(0..64), &[32]).await;
    worker.publish(&[with(removed(&[31]), json!({"medium": "CPU"}))]).await;
    worker.shows(&gateway, &prompt(0..64), &[16]).await;

    // Two requests compute the same two blocks, and a third reuses them.
    let in_group = |event| with(event, json!({"group_idx": 0}));
    let computed = in_group(with(stored(16..48, 16), json!({"parent_block_hash": 15})));
    let reused = in_group(stored(0..48, 16));
    worker.publish(&[computed.clone(), computed, reused, in_group(removed(&[31, 47, 47]))]).await;
    worker.shows(&gateway, &prompt(0..64), &[32]).await;
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn salts_adapters_and_media_match_only_their_own_kind() {
    let pairs = Vec::from_iter((0..32).map(|id| [id, id + 1]));
    let (salted, adapted) = (json!({"cache_salt": "s"}), json!({"model": "adapter"}));
    for (engine, fields, request) in [
        ("sglang", json!({"cache_salt": "s", "token_ids": pairs}), salted.clone()),
        ("sglang", json!({"lora_name": "adapter"}), json!({"model": format!("{MODEL}:adapter")})),
        ("vllm", json!({"extra_keys": [["s"], null]}), salted.clone()),
        ("vllm", json!({"lora_name": "adapter", "extra_keys": [["adapter", "s"], ["adapter"]]}), with(salted, adapted)),
    ] {
        let mut worker = Worker::start(engine, json!({})).await;
        let gateway = worker.gateway().await;
        if engine == "vllm" {
            let image = json!({"block_hashes": [1], "extra_keys": [[["image", 3]]]});
            worker.publish(&[with(stored(0..16, 16), image)]).await;
        }
        worker.publish(&[with(stored(0..32, 16), fields)]).await;
        worker.shows(&gateway, &with(prompt(0..32), request), &[32]).await;
        worker.shows(&gateway, &prompt(0..32), &[0]).await;
    }
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn a_gap_is_repaired_by_replay() {
    for engine in ENGINES {
        let mut worker = Worker::start(engine, json!({})).await;
        let gateway = worker.gateway().await;
        worker.publish(&[stored(0..64, 16)]).await;
        worker.shows(&gateway, &prompt(0..64), &[64]).await;
        worker.lose(&[removed(&[63])]).await;
        worker.shows(&gateway, &prompt(0..64), &[48]).await;
        assert!(!gateway.log().contains("dropped"));
    }
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn a_gap_beyond_replay_an_unreadable_batch_or_a_restart_drops_the_ranks_entries() {
    for (engine, options) in [("sglang", json!({"replay": false})), ("vllm", json!({"buffer_steps": 50}))] {
        let mut worker = Worker::start(engine, options).await;
        let gateway = worker.gateway().await;
        for fault in ["gap", "unreadable", "restart"] {
            eventually("the store is heard", async || {
                worker.publish(&[stored(0..64, 16)]).await;
                facts(&gateway, &prompt(0..64)).await == [64, 64]
            })
            .await;
            match fault {
                "gap" => {
                    for _ in 0..60 {
                        worker.lose(&[]).await;
                    }
                }
                "unreadable" => worker.publish(&[with(stored(0..16, 16), json!({"block_size": "large"}))]).await,
                _ => _ = (worker.call("stop", "{}").await, worker.call("start", "{}").await),
            }
            worker.shows(&gateway, &prompt(0..64), &[0]).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn a_rank_with_no_feed_is_left_to_guesses() {
    let mut worker = Worker::start("sglang", json!({})).await;
    let gateway = worker.gateway().await;
    gateway.post(COMPLETIONS, prompt(0..32)).send().await.ok();
    worker.publish(&[stored(0..64, 16)]).await;
    worker.shows(&gateway, &prompt(0..64), &[64]).await;
    worker.call("stop", "{}").await;
    follows(&gateway, 0).await;
    eventually("only the guess is left", async || facts(&gateway, &prompt(0..64)).await == [64, 32]).await;

    worker.call("start", "{}").await;
    follows(&gateway, 1).await;
    worker.publish(&[stored(0..48, 16)]).await;
    worker.shows(&gateway, &prompt(0..64), &[48]).await;
    gateway.reconfigure(&worker.config("")).await;
    follows(&gateway, 0).await;
}

impl Worker {
    /// Asserts that the gateway reads `body` as `transformers` reads `reference`, to the last whole block.
    async fn agrees(&mut self, gateway: &Gateway, body: Value, reference: impl ToString) {
        let ids = self.call("ids", reference).await;
        let count = ids.as_array().unwrap().len() as i64;
        assert_eq!(facts(gateway, &body).await[0], count, "{body}");
        gateway.post(COMPLETIONS, json!({"model": MODEL, "prompt": ids})).send().await.ok();
        let as_ids = facts(gateway, &json!({"model": MODEL, "prompt": ids})).await;
        assert!(as_ids[1] > count / 2);
        assert_eq!(facts(gateway, &body).await, as_ids, "{body}");
    }
}

#[tokio::test]
#[ignore = "needs shunter-events-python"]
async fn texts_and_chats_become_the_ids_that_transformers_gives() {
    let mut worker = Worker::start("vllm", json!({})).await;
    let (model, folder) = (worker.call("model_folder", "{}").await, Folder::new());
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        folder.write(&format!("model/{file}"), std::fs::read(format!("{}/{file}", model.as_str().unwrap())).unwrap());
    }
    // Recording reads the prompt too, and must not come first.
    let gateway =
        worker.gateway_in(folder, "cache_events = { tokenizer = 'model' }\n[telemetry]\nrecord = 't.jsonl'").await;

    let text = "Zürich, 東京 🙂 \"quoted\"\n\tand   spaced 12345 <|im_end|>. ".repeat(9);
    worker.agrees(&gateway, json!({"prompt": text}), json!({"text": text})).await;
    worker.agrees(&gateway, chat(&text), json!({"conversation": chat(&text)["messages"]})).await;
    let parts = json!({"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]});
    worker.agrees(&gateway, parts, json!({"conversation": chat(&text)["messages"]})).await;

    let template = include_str!("../cache_events/tools.jinja");
    gateway.edit("model/chat_template.jinja", template).await;
    let tools = r#"[{"type": "function", "function": {"name": "f", "description": "a < b & 'é' \\u003c",
        "parameters": {"type": "object", "properties": {"z": {"maximum": 1.5}, "a": {}}}}}]"#
        .replace('\n', "");
    let messages = |content: Value, arguments: String| {
        let call = format!(r#"[{{"function": {{"name": "f", "arguments": {arguments}}}}}]"#);
        let answer = format!(r#"{{"role": "assistant", "content": {content}, "tool_calls": {call}}}"#);
        format!("[{answer}, {}]", json!({"role": "tool", "content": format!("x</think> {text}")}))
    };
    let arguments = r#"{"z": [1, true], "a": null}"#;
    let (sent, seen) = (messages(Value::Null, json!(arguments).to_string()), messages(json!(""), arguments.into()));
    let extra = r#""enable_thinking": false"#;
    let body = format!(r#"{{"messages": {sent}, "tools": {tools}, "chat_template_kwargs": {{{extra}}}}}"#);
    let reference =
        format!(r#"{{"conversation": {seen}, "tools": {tools}, {extra}, "chat_template": {}}}"#, json!(template));
    worker.agrees(&gateway, body.into(), reference).await;

    // What cannot be tokenised is hashed as text, and still follows its own prefix.
    let image = json!([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    for message in [json!({"role": "user", "content": image}), json!({"role": "unknown", "content": text.repeat(2)})] {
        let body = json!({"model": MODEL, "messages": [message]});
        gateway.post(CHAT, &body).send().await.ok();
        assert!(facts(&gateway, &body).await[1] > 100);
    }
}

#[tokio::test]
async fn a_worker_that_publishes_nothing_is_named_and_still_routed_to() {
    let engine = Engine::sglang().start().await;
    let config = pool("main", "policy.rhai", &[&engine]) + "cache_events = {}\n[health]\ninterval = '100ms'";
    let gateway = Folder::new().file("policy.rhai", SCRIPT).start(&config).await;
    gateway.logs("start it with --kv-events-config").await;
    gateway.post(COMPLETIONS, prompt(0..70)).send().await.ok();
    assert_eq!(facts(&gateway, &prompt(0..70)).await, [70, 64]);
}

#[tokio::test]
async fn a_missing_or_bad_tokenizer_fails_the_check() {
    let config = "[pools.main]\nworkers = [{ url = 'http://127.0.0.1:1' }]\ncache_events = { tokenizer = 'model' }";
    for folder in [Folder::new(), Folder::new().file("model/tokenizer.json", "{}")] {
        let run = folder.file("c.toml", config).run(&["check", "c.toml"]).await;
        let said = run.stdout + &run.stderr;
        assert!(run.code == Some(1) && said.contains("c.toml:3") && said.contains("tokenizer.json"), "{said}");
    }
}

#[tokio::test]
async fn a_changed_tokenizer_is_loaded_again() {
    let engine = Engine::generic().start().await;
    let empty = json!({"version": "1.0", "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}).to_string();
    let folder = Folder::new().file("model/tokenizer.json", &empty).file("model/tokenizer_config.json", "{}");
    let gateway = folder.start(&(pool("main", "round_robin", &[&engine]) + "cache_events.tokenizer = 'model'")).await;
    gateway.edit("model/tokenizer.json", "{").await;
    assert!(gateway.status().await["reloads"]["error"].to_string().contains("tokenizer.json"));
    gateway.edit("model/tokenizer.json", empty).await;
    assert_eq!(gateway.status().await["reloads"]["error"], Value::Null);
}

#[tokio::test]
async fn events_that_come_as_arrays_are_read_from_stated_ports() {
    let (salted, adapted) = (json!({"cache_salt": "s"}), json!({"model": "adapter"}));
    // Each case has the fields that follow `block_size`, and those of the only request that matches.
    for (spec, tail, matching) in [
        (Engine::sglang(), json!([null]), Some(json!({}))),
        (Engine::sglang(), json!([null, "GPU", {"cache_salt": "s"}]), Some(salted.clone())),
        (Engine::sglang(), json!([null, "DISK"]), None),
        (Engine::vllm(), json!([7, "GPU"]), None),
        (Engine::vllm(), json!([7, "GPU", "adapter"]), Some(adapted)),
        (Engine::vllm(), json!([null, "GPU", null, [["s"], null], 0, "full_attention", null]), Some(salted)),
    ] {
        let engine = spec.models(&[MODEL, "adapter"]).start().await;
        let mut socket = PubSocket::new();
        let endpoint = socket.bind("tcp://127.0.0.1:0").await.unwrap().to_string();
        let stated = format!("cache_events.port = {}\n", endpoint.rsplit_once(':').unwrap().1);
        let gateway = Gateway::scripted(SCRIPT, &[&engine], &(stated + QUICK_CHECKS)).await;
        let mut sequence = 0u64;
        let mut shows = async |events: Value, body: Value, cached: i64| {
            eventually(&format!("{cached} tokens are cached after {events}"), async || {
                let mut message = ZmqMessage::from("");
                message.push_back(sequence.to_be_bytes().to_vec().into());
                message.push_back(rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap().into());
                sequence += 1;
                socket.send(message).await.unwrap();
                facts(&gateway, &body).await[1] == cached
            })
            .await;
        };
        let mut store = json!(["BlockStored", [1, 2], null, Vec::from_iter(0..32), 16]);
        store.as_array_mut().unwrap().extend(tail.as_array().unwrap().clone());
        let marker = json!(["BlockStored", [9], null, Vec::from_iter(100..116), 16, null]);
        shows(json!([store, ["NotInventedYet", 1], marker]), prompt(100..116), 16).await;
        assert_eq!(facts(&gateway, &prompt(0..32)).await[1], if matching == Some(json!({})) { 32 } else { 0 });
        if let Some(fields) = matching {
            let body = with(prompt(0..32), fields);
            shows(json!([]), body.clone(), 32).await;
            shows(json!([["BlockRemoved", [2], "GPU"]]), body.clone(), 16).await;
            shows(json!([["AllBlocksCleared"]]), body, 0).await;
        }
        assert!(!gateway.log().contains("unreadable"));
    }
}

#[tokio::test]
async fn a_chat_is_rendered_as_its_engine_renders_it() {
    const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}";
    const OF_PARTS: &str =
        "{% for m in messages %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endfor %}";
    let say = |role, content: Value| json!({"role": role, "content": content});
    let parts = json!([say("user", json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]))]);
    let answered = json!([say("user", json!("a")), say("assistant", json!("b"))]);
    let instructed = json!([say("system", json!("a")), say("user", json!("b")), say("developer", json!("c"))]);
    let with_developer = format!("{{# 'developer' #}}{PLAIN}");
    let letters = ('\n'..='~').zip(0..).map(|(letter, id)| (letter.to_string(), json!(id)));
    let vocabulary =
        json!({"version": "1.0", "model": {"type": "BPE", "vocab": Value::from_iter(letters), "merges": []}});

    for (spec, template, messages, rendered) in [
        (Engine::sglang(), PLAIN, &parts, "<user>a b"),
        (Engine::vllm(), PLAIN, &parts, "<user>a\nb"),
        (Engine::vllm(), OF_PARTS, &parts, "(a)(b)"),
        (Engine::sglang(), PLAIN, &answered, "<user>a<user>b"),
        (Engine::vllm(), PLAIN, &answered, "<user>a<assistant>b"),
        (Engine::sglang(), PLAIN, &instructed, "<system>a<user>b<developer>c"),
        (Engine::vllm(), PLAIN, &instructed, "<system>a\n\nc<user>b"),
        (Engine::vllm(), &with_developer, &instructed, "<system>a<user>b<developer>c"),
    ] {
        // The padding makes the whole of the chat fall within whole blocks.
        let padding = ".".repeat(64 - rendered.len());
        let engine = spec.start().await;
        let folder = Folder::new()
            .file("policy.rhai", SCRIPT)
            .file("model/tokenizer.json", vocabulary.to_string())
            .file("model/tokenizer_config.json", json!({"chat_template": format!("{template}{padding}")}).to_string());
        let gateway =
            folder.start(&(pool("main", "policy.rhai", &[&engine]) + "cache_events.tokenizer = 'model'")).await;
        gateway.post(COMPLETIONS, json!({"model": MODEL, "prompt": format!("{rendered}{padding}")})).send().await.ok();
        assert_eq!(facts(&gateway, &json!({"model": MODEL, "messages": messages})).await, [64, 64], "{rendered}");
    }
}
