//! Each guide in docs/guides keeps its promise. Its config and scripts come from its own text, with only the addresses,
//! the log's path and the secrets replaced.

use std::collections::BTreeSet;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::manual::Page;
use crate::support::*;

const WORKERS: [&str; 2] = ["http://10.0.0.1:8000", "http://10.0.0.2:8000"];

struct Guide(Page);

impl Guide {
    fn read(name: &str) -> Self {
        Self(Page::read(format!("docs/guides/{name}.md")))
    }

    /// The guide with these engines in place of its workers.
    fn before(name: &str, engines: &[Engine; 2]) -> Self {
        Self::read(name).swap(WORKERS[0], &engines[0].url).swap(WORKERS[1], &engines[1].url)
    }

    #[track_caller]
    fn swap(mut self, written: &str, real: &str) -> Self {
        assert!(self.0.text.contains(written), "the guide has no `{written}`");
        self.0.text = self.0.text.replace(written, real);
        self
    }

    fn block(&self, language: &str, index: usize) -> &str {
        self.0.blocks().filter(|block| block.0 == language).nth(index).unwrap().1
    }

    /// A TOML block, which must lead to no host but this one.
    fn config(&self, index: usize) -> &str {
        let config = self.block("toml", index);
        assert!(config.split("://").skip(1).all(|rest| rest.starts_with("127.0.0.1:")), "{config}");
        config
    }

    /// The words of each command that has `word` among them.
    fn commands(&self, word: &str) -> Vec<Vec<String>> {
        let found = Vec::from_iter(self.0.commands().into_iter().filter(|words| words.iter().any(|it| it == word)));
        assert!(!found.is_empty(), "no command has `{word}`");
        found
    }

    /// Runs the guide's `shunter VERB` with further flags, and gives what it printed.
    async fn run(&self, folder: &Folder, verb: &str, flags: &[&str]) -> String {
        let words = self.commands(verb).remove(0);
        let arguments = Vec::from_iter(words[1..].iter().map(String::as_str).chain(flags.iter().copied()));
        let run = folder.run(&arguments).await;
        assert_eq!(run.code, Some(0), "{run:?}");
        run.stdout
    }

    /// The requests that the guide's `curl` commands make to this path.
    fn curls(&self, gateway: &Gateway, path: &str) -> Vec<Request> {
        let request = |words: Vec<String>| {
            let after = |flag| words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1].as_str());
            let request = gateway.post(path, after("--json").unwrap());
            match after("-H").and_then(|header| header.split_once(": ")) {
                Some((name, value)) => request.header(name, value),
                None => request,
            }
        };
        self.commands(&format!("http://gateway:30000{path}")).into_iter().map(request).collect()
    }
}

/// A chat whose turns alternate between the user and the assistant.
fn conversation(model: &str, turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = Vec::from_iter(roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text})));
    json!({"model": model, "messages": messages})
}

#[tokio::test]
async fn each_coding_agent_returns_to_the_worker_that_has_its_context() {
    let engines = Engine::vllm().models(&["Qwen/Qwen3-Coder-30B-A3B-Instruct"]).several().await;
    let guide = Guide::before("coding-agents", &engines);
    let gateway = Folder::new().file("developers.keys", "key").start(guide.config(0)).await;
    let mut used = BTreeSet::new();
    for (path, field) in [("/v1/messages", "messages"), ("/v1/responses", "input"), (CHAT, "messages")] {
        assert!(guide.0.text.contains(path));
        let task = format!("Mend {path}. ").repeat(2000);
        let turns = [task.as_str(), "Which file?", "This one.", "Done.", "Test it.", "It passes.", "Commit it."];
        let mut workers = BTreeSet::new();
        for length in [1, 3, 5, 7] {
            let mut body = json!({"model": "coder", field: conversation("", &turns[..length])["messages"]});
            if path == "/v1/messages" {
                body["system"] = format!("x-anthropic-billing-header: cch={length:05};\nBe brief.").into();
            }
            workers.insert(gateway.post(path, body).key("key").send().await.ok().engine());
        }
        assert_eq!(workers.len(), 1, "{path}");
        used.extend(workers);
    }
    assert_eq!(used.len(), 2, "new sessions are spread over the workers");
}

#[tokio::test]
async fn each_team_has_its_own_models_limits_cache_and_bill() {
    let engines =
        [Engine::vllm().models(&["llama-8b"]).start().await, Engine::vllm().models(&["llama-70b"]).start().await];
    let guide = Guide::before("teams", &engines).swap("access.log", "logs/access");
    let gateway = Folder::new().file("product.keys", "p").file("research.keys", "r").start(guide.config(0)).await;
    let ask = |key, model| gateway.post(CHAT, conversation(model, &["hi"])).key(key);

    ask("unknown", "llama-8b").send().await.refused(401, "key");
    ask("r", "llama-70b").send().await.refused(403, "llama-70b");
    for _ in 0..60 {
        ask("r", "llama-8b").send().await.ok();
    }
    let salt = engines[0].last().json["cache_salt"].clone();
    assert!(ask("r", "llama-8b").send().await.refused(429, "").header("retry-after").is_some());
    ask("p", "llama-70b").send().await.ok();
    ask("p", "llama-8b").header("x-priority", "batch").send().await.ok();
    assert_ne!(engines[0].last().json["cache_salt"], salt);

    let lines = gateway.access_log(65).await;
    let tokens = |line: &Value| ["prompt_tokens", "output_tokens"].map(|field| line[field].as_u64().unwrap_or(0));
    let bill = |team: &str| lines.iter().filter(|line| line["tenant"] == team).flat_map(tokens).sum::<u64>();
    assert_eq!([bill("research"), bill("product")], [600, 20]);
    assert_eq!(lines.iter().filter(|line| line["tag"] == "batch").count(), 1);
}

#[tokio::test]
async fn a_rollout_moves_whole_conversations_one_way_and_survives_the_new_models_workers() {
    const CONVERSATIONS: usize = 100;
    let engines =
        [Engine::vllm().models(&["llama-v1"]).start().await, Engine::vllm().models(&["llama-v2"]).start().await];
    let guide = Guide::before("model-rollout", &engines).swap("access.log", "logs/access");
    let gateway = Gateway::start(guide.config(0)).await;
    let on_new_model = async |length: usize| {
        let mut found = BTreeSet::new();
        for number in 0..CONVERSATIONS {
            let turns = [&format!("Question {number}"), "An answer.", "Why?"];
            let reply = gateway.post(CHAT, conversation("chat", &turns[..length])).send().await.ok();
            assert_eq!(reply.json()["model"], "chat");
            if reply.engine() == engines[1].url {
                found.insert(number);
            }
        }
        found
    };
    let weigh = async |old: u32, new: u32| {
        let config = guide.config(0).replace("= 90 }", &format!("= {old} }}"));
        gateway.reconfigure(&config.replace("= 10 }", &format!("= {new} }}"))).await;
    };

    let early = on_new_model(1).await;
    assert!((2..=22).contains(&early.len()), "{early:?}");
    assert_eq!(on_new_model(3).await, early);
    weigh(50, 50).await;
    let half = on_new_model(3).await;
    assert!(half.is_superset(&early) && (30..=70).contains(&half.len()), "{half:?}");
    weigh(0, 50).await;
    assert_eq!(on_new_model(3).await.len(), CONVERSATIONS);
    weigh(50, 0).await;
    assert_eq!(on_new_model(3).await.len(), 0);
    weigh(50, 50).await;
    engines[1].die().await;
    assert_eq!(on_new_model(3).await.len(), 0);
}

/// Sends one word of a chat as vLLM does, with the tokens counted so far.
async fn say(call: &mut Call, word: &str, prompt_tokens: u32, finish_reason: Option<&str>) {
    let choice = json!({"index": 0, "delta": {"content": word}, "finish_reason": finish_reason});
    let usage = json!({"prompt_tokens": prompt_tokens, "completion_tokens": 1});
    call.event(json!({"id": "answer", "choices": [choice], "usage": usage})).await;
}

#[tokio::test]
async fn a_stream_outlives_its_spot_instance_with_or_without_notice() {
    for has_notice in [false, true] {
        let engines = Engine::vllm().several().await;
        let [spot, other] = &engines;
        let guide = Guide::before("spot-instances", &engines);
        let gateway = Gateway::start(guide.config(0)).await;
        spot.once(Act::Step);
        let reply = gateway.streamed_chat().spawn();
        let mut call = spot.call().await;
        call.begin().await;
        say(&mut call, "Hello", 5, None).await;

        if has_notice {
            gateway.reconfigure(guide.config(1)).await;
            for _ in 0..3 {
                assert_eq!(gateway.chat().send().await.ok().engine(), other.url);
            }
            assert_eq!(gateway.column("state").await, ["draining", "up"]);
        }
        other.once(Act::Step);
        spot.die().await;
        drop(call);
        let mut call = other.call().await;
        assert_eq!(call.request.json["messages"][1]["content"], "Hello");
        call.begin().await;
        say(&mut call, " world", 6, Some("stop")).await;
        call.finish().await;

        let events = reply.await.unwrap().ok().events();
        let events = Vec::from_iter(events.iter().filter_map(|event| serde_json::from_str::<Value>(event).ok()));
        let words = events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str());
        assert_eq!(String::from_iter(words), "Hello world");
        gateway.settles().await;
        assert_eq!(gateway.metric("shunter_resumes_total", &[]).await, 1.0);
        if has_notice {
            guide.run(&gateway.folder, "--wait-drained", &["--admin", &gateway.admin_address]).await;
        }
    }
}

/// Plays Kubernetes' API server: takes the next request, and begins an answer that ends when the socket is dropped.
async fn answer_as_kubernetes(listener: &TcpListener) -> TcpStream {
    let mut socket = BufReader::new(within("a request for pods", listener.accept()).await.unwrap().0);
    let mut head = String::new();
    while socket.read_line(&mut head).await.unwrap() > 2 {}
    assert!(head.starts_with("GET /api/v1/namespaces/llm/pods?labelSelector=app%3Dllama&"), "{head}");
    socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    socket.into_inner()
}

#[tokio::test]
async fn a_request_shows_as_demand_and_waits_for_the_first_pod() {
    let guide = Guide::read("scale-from-zero");
    let cluster = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = format!("{}[kubernetes]\nurl = 'http://{}'", guide.config(0), cluster.local_addr().unwrap());
    let gateway = Folder::new().env("ADMIN_TOKEN", "token").env("SHUNTER_ADMIN_TOKEN", "token").start(&config).await;
    let no_pods = json!({"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": []});
    answer_as_kubernetes(&cluster).await.write_all(no_pods.to_string().as_bytes()).await.unwrap();
    let mut watch = answer_as_kubernetes(&cluster).await;

    let series = guide.block("yaml", 0).split_once("query: sum(").unwrap().1.split_once(')').unwrap().0;
    let demand_is = async |count: u32| gateway.metrics().await.contains(&format!("{series} {count}\n"));
    assert!(demand_is(0).await);
    assert_eq!(gateway.get("/ready").send().await.status, 503);
    gateway.get("/health").send().await.ok();
    let waiting = gateway.post(CHAT, conversation("llama", &["hi"])).spawn();
    gateway.queues(1).await;
    assert!(demand_is(1).await);

    // The pod has the annotation that the guide to spot instances gives, with which it must still be taken.
    let spot = Guide::read("spot-instances");
    let (name, value) = spot.block("yaml", 0).lines().last().unwrap().trim().split_once(": ").unwrap();
    let engine = Engine::vllm().models(&["llama"]).start().await;
    let pod = json!({
        "metadata": {"name": "llama-0", "resourceVersion": "2", "annotations": {name: value.trim_matches('"')}},
        "spec": {"containers": [{"ports": [{"name": "http", "containerPort": engine.address.port()}]}]},
        "status": {"phase": "Running", "podIP": engine.address.ip(), "conditions": [{"type": "Ready", "status": "True"}]},
    });
    watch.write_all(format!("{}\n", json!({"type": "ADDED", "object": pod})).as_bytes()).await.unwrap();
    assert_eq!(waiting.await.unwrap().ok().engine(), engine.url);
    gateway.settles().await;
    assert!(demand_is(0).await);
}

#[tokio::test]
async fn a_trainer_registers_samples_by_group_and_updates_weights_through_one_address() {
    let engines: [Engine; 2] = Engine::sglang().several().await;
    let guide = Guide::read("rl-rollouts")
        .swap("10.0.0.0/24", "127.0.0.1")
        .swap("http://10.0.0.5:30000", &engines[0].url)
        .swap("http://10.0.0.6:30000", &engines[1].url);
    assert!(!guide.0.text.contains("://10."), "every worker that the guide registers must be a fake one");
    let gateway = Folder::new().env("SGLANG_ADMIN_KEY", "root").start(guide.config(0)).await;
    for request in guide.curls(&gateway, "/workers") {
        assert_eq!(request.send().await.status, 202);
    }
    gateway.reaches(&["up", "up"]).await;

    let sample = || guide.curls(&gateway, "/generate").remove(0);
    let home = sample().send().await.ok().engine();
    for _ in 0..7 {
        assert_eq!(sample().send().await.ok().engine(), home);
    }
    assert_ne!(sample().header("x-rollout-group", "another").send().await.ok().engine(), home);

    let command = async |path: &str| {
        guide.curls(&gateway, path).remove(0).send().await.ok();
        for engine in &engines {
            let got = engine.received().into_iter().find(|request| request.path == path).unwrap();
            assert_eq!(got.header("authorization"), Some("Bearer root"));
        }
    };
    let report_ready = |status| engines.iter().for_each(|engine| engine.page("/ready", status, ""));
    command("/pause_generation").await;
    report_ready(503);
    gateway.reaches(&["down", "down"]).await;
    command("/flush_cache").await;
    let waiting = sample().spawn();
    gateway.queues(1).await;
    report_ready(200);
    command("/continue_generation").await;
    waiting.await.unwrap().ok();
}

#[tokio::test]
async fn a_first_policy_passes_its_cases_routes_by_tier_and_outlasts_a_bad_save() {
    let engines = Engine::vllm().several().await;
    let guide = Guide::before("first-policy", &engines);
    let script = guide.block("rhai", 0);
    let folder = Folder::new().file("tiers.rhai", script).file("tiers.test.toml", guide.block("toml", 0));
    guide.run(&folder, "check", &[]).await;
    guide.run(&folder, "test", &[]).await;

    let gateway = folder.start(guide.config(1)).await;
    let explained = guide.run(&gateway.folder, "explain", &["--admin", &gateway.admin_address]).await;
    assert!(explained.lines().any(|line| line.contains('*') && line.contains(&engines[0].url)), "{explained}");
    let worker_for = async |tier: &str| gateway.chat().header("x-tier", tier).send().await.ok().engine();
    for (tier, engine) in [("gold", 0), ("gold", 0), ("free", 1), ("free", 1)] {
        assert_eq!(worker_for(tier).await, engines[engine].url);
    }

    gateway.edit("tiers.rhai", script.replace("\"gold\"", "\"free\"")).await;
    assert_eq!(worker_for("free").await, engines[0].url);
    gateway.edit("tiers.rhai", script.replace("prefer", "prefre")).await;
    assert_eq!(worker_for("free").await, engines[0].url);
    let status = gateway.folder.run(&["status", "--admin", &gateway.admin_address]).await;
    assert!(status.stdout.contains("tiers.rhai:7:"), "{status:?}");
}
