//! `test`, `replay`, `size`, recorded traces and the demo.

use crate::support::*;

/// Conversations of three turns, one starting every half second.
fn trace() -> String {
    let turn = |(chat, turn): (u64, u64)| {
        let ids = Vec::from_iter((0..8 * turn).map(|block| 1000 * chat + block));
        let line = json!({"timestamp": 500 * chat + 9000 * turn, "input_length": 4096 * turn, "output_length": 20, "hash_ids": ids});
        format!("{line}\n")
    };
    (0..60).flat_map(|chat| (1..=3).map(move |turn| (chat, turn))).map(turn).collect()
}

async fn replay(folder: &Folder, args: &[&str]) -> Vec<Value> {
    let run = folder.run(&[&["replay", "--json"], args].concat()).await;
    assert_eq!(run.code, Some(0), "{}", run.stderr);
    run.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn every_shipped_policy_passes_its_cases() {
    let folder = Folder::new();
    folder.run(&["init", "."]).await;
    let run = folder.run(&["test", "policies"]).await;
    assert_eq!(run.code, Some(0), "{}", run.stdout);
    let scripts = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/policies")).unwrap().flatten();
    let scripts = scripts.filter(|file| file.path().extension().is_some_and(|extension| extension == "rhai"));
    assert_eq!(run.stdout.matches(".rhai\n").count(), scripts.count());
}

#[tokio::test]
async fn a_failing_case_says_what_happened_instead() {
    let cases = "\u{feff}targets = [{ name = 'a' }, { name = 'b' }]\r\n[[case]]\r\nname = 'second'\r\nexpect = 'b'\r\n";
    let folder = Folder::new().file("p.rhai", "fn pick(req, targets) { targets[0] }").file("p.test.toml", cases);
    let run = folder.run(&["test", "p.rhai"]).await;
    assert!(run.code == Some(1) && run.stdout.contains("second: expected `b`, got `a`"), "{}", run.stdout);

    folder.write("p.test.toml", cases.replace("expect", "expcet"));
    assert!(
        folder
            .run(&["test", "p.test.toml"])
            .await
            .stderr
            .contains("p.test.toml:4:1: unknown key `expcet`; did you mean `expect`?")
    );
}

#[tokio::test]
async fn a_case_does_not_pass_by_accident() {
    let folder = Folder::new().file("p.rhai", "fn pick(req, targets) { targets[0] }");
    for (targets, expect, words) in [
        ("{ name = 'gpu 1' }, { name = 'gpu' }", "'gpu'", "got `gpu 1`"),
        ("{ name = 'a' }, { name = 'A' }", "'A'", "differ only in case"),
        ("{ name = 'canary' }", "{ canery = 0 }", "`canery` names no target"),
        ("{ name = 'a', queued_tokens = 1, outside_tokens = 2 }", "'a'", "cannot be less"),
        ("{ name = 'a' }", "[]", "expects nothing"),
    ] {
        folder.write("p.test.toml", format!("[[case]]\nname = 'c'\ntargets = [{targets}]\nexpect = {expect}"));
        let run = folder.run(&["test", "p.rhai"]).await;
        assert!(run.code == Some(1) && run.stdout.contains(words), "no `{words}` in {run:?}");
    }
}

#[tokio::test]
async fn columns_combine_in_the_ways_that_people_write() {
    let cases = "[[case]]\nname = 'b'\nexpect = 'b'\nrequest = { body = { big = BIG } }\n\
                 targets = [{ name = 'a', labels = { gpu = 'x' } }, { name = 'b', inflight = 2 }]";
    let folder = Folder::new().file("p.test.toml", cases.replace("BIG", &format!("{:?}", vec![0; 30_000])));
    for choice in [
        r#"targets.only(req.header("gpu") == targets.label("gpu"))[0]"#,
        r#"targets.prefer(req.rank == targets.rank)[1]"#,
        r#"targets.only(!(targets.label("gpu") in ["x", "y"]))[0]"#,
        r#"targets.min_by(targets.inflight + 100 * (targets.label("gpu") == "x"))"#,
        r#"targets.min_by((targets.inflight < 1).choose(2.5, targets.inflight))"#,
        r#"let m = #{}; m.gold = 1; targets[m.gold]"#,
        r#"if req.field("big") != () { targets[1] } else { targets[0] }"#,
    ] {
        folder.write("p.rhai", format!("fn pick(req, targets) {{ {choice} }}"));
        let run = folder.run(&["test", "p.rhai"]).await;
        assert_eq!(run.code, Some(0), "{choice}: {}", run.stdout);
    }
}

#[tokio::test]
async fn replay_compares_policies_however_the_trace_was_saved() {
    let folder = Folder::new()
        .file("t.jsonl", trace())
        .file("w.jsonl", format!("\u{feff}{}", trace().replace('\n', "\r\n\r\n")));
    let runs = replay(&folder, &["t.jsonl", "--policy", "cache_aware", "round_robin"]).await;
    // Of the six parts in a conversation's three prompts, three repeat.
    assert_eq!((&runs[0]["hit_rate"], &runs[0]["errors"], &runs[0]["requests"]), (&json!(0.5), &json!(0), &json!(180)));
    assert!(runs[0]["ttft_mean"].as_f64() < runs[1]["ttft_mean"].as_f64());
    assert_eq!(replay(&folder, &["w.jsonl"]).await, runs);

    let split = replay(&folder, &["t.jsonl", "--prefill", "4", "--dp", "2", "--no-stream"]).await;
    assert!(split.len() == 2 && split.iter().all(|run| run["errors"] == 0));
}

#[tokio::test]
async fn a_trace_that_would_mislead_is_refused_with_the_cause() {
    let far = r#"{"timestamp": 1e300, "input_length": 1, "output_length": 1}"#;
    for (text, flags, words) in [
        (trace().replacen("input_length", "Input_Length", 2), &[][..], "missing field `input_length`"),
        (format!("[\n{}]", trace()), &[], "t.jsonl:1:1: EOF while parsing a list; a trace has one JSON object"),
        (trace(), &["--block-tokens", "256"], "t.jsonl:1:1: 8 `hash_ids` do not fit 4096 tokens"),
        (trace(), &["--block-tokens", "1024"], "t.jsonl:1:1: 8 `hash_ids` do not fit 4096 tokens"),
        (trace() + far, &[], "in milliseconds"),
        (trace(), &["--workers", "65535", "--dp", "65535"], "is over"),
    ] {
        let run = Folder::new().file("t.jsonl", text).run(&[&["replay", "t.jsonl"], flags].concat()).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "no `{words}` in {run:?}");
    }
}

#[tokio::test]
async fn a_replayed_queue_rests_longer_after_a_pass_over_more_targets() {
    let burst = "{\"timestamp\": 0, \"input_length\": 1, \"output_length\": 1}\n".repeat(50);
    let script = "fn pick(req, targets) { if req.waited_ms == 0 { hold(0) } else { targets.next() } }";
    let folder = Folder::new().file("t.jsonl", burst).file("p.rhai", script);
    let mean =
        async |dp| replay(&folder, &["t.jsonl", "--policy", "p.rhai", "--dp", dp]).await[0]["ttft_mean"].as_f64();
    // Four times what 50 decisions spend on 2,000 more targets, in simulated seconds.
    let longer = mean("260").await.unwrap() - mean("10").await.unwrap();
    assert!((0.005..0.006).contains(&longer), "{longer}");
}

#[tokio::test]
async fn a_plot_marks_refusals_and_keeps_names_as_text() {
    let script =
        r#"fn pick(req, targets) { if req.tokens > param("most", 0) { reject(429, "no") } else { targets[0] } }"#;
    let folder = Folder::new().file("t.jsonl", trace()).file("<b>&.rhai", script);
    let flags = ["--rate", "0.1", "--plot", "p.svg", "--policy", "<b>&.rhai", "<b>&.rhai:most=5000"];
    let run = folder.run(&[&["replay", "t.jsonl"], &flags[..]].concat()).await;
    let svg = std::fs::read_to_string(folder.path("p.svg")).unwrap();
    assert!(svg.contains(">&lt;b&gt;&amp;.rhai<") && svg.contains(">0.075<"), "{svg}");
    // One policy answers nothing, and the other has five rates in each of three panels.
    assert_eq!(svg.matches(r#"r="3" fill="white""#).count(), 15);
    assert!(!svg.contains("NaN") && !run.stdout.contains("NaN"), "{run:?}");
}

#[tokio::test]
async fn a_reader_that_leaves_changes_no_verdict() {
    let folder = Folder::new().file("t.jsonl", trace());
    folder.run(&["init", "."]).await;
    for args in [["replay", "t.jsonl"], ["test", "policies/round_robin.rhai"], ["check", "policies/canary.rhai"]] {
        let mut command = folder.command(&args);
        command.stdout(std::io::pipe().unwrap().1);
        assert!(tokio::process::Command::from(command).status().await.unwrap().success(), "{args:?}");
    }
}

#[tokio::test]
async fn a_recorded_trace_holds_no_text_and_replays_with_its_reuse() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], "[telemetry]\nrecord = 't.jsonl'").await;
    for _ in 0..2 {
        gateway.post(CHAT, chat(&"confidential".repeat(1024))).header("x-session-id", "confidential").send().await.ok();
    }
    let recorded = || std::fs::read_to_string(gateway.folder.path("t.jsonl")).unwrap_or_default();
    eventually("both are recorded", async || recorded().matches('\n').count() == 2).await;
    assert!(!recorded().contains("confidential"));
    assert_eq!(replay(&gateway.folder, &["t.jsonl", "--policy", "cache_aware"]).await[0]["hit_rate"], 0.5);
}

#[tokio::test]
async fn a_trace_that_pandas_has_rewritten_opens() {
    let line =
        r#"{"timestamp":0.0,"input_length":6758.0,"output_length":5e1,"hash_ids":IDS,"prefixes":null,"headers":null}"#;
    let line = line.replace("IDS", &format!("{:?}", [1.0; 14]));
    let folder = Folder::new().file("t.jsonl", &line).file("half.jsonl", line.replace("6758.0", "6758.5"));
    assert_eq!(replay(&folder, &["t.jsonl"]).await[0]["requests"], 1);
    assert!(
        folder
            .run(&["replay", "half.jsonl"])
            .await
            .stderr
            .contains("half.jsonl:1:1: invalid type: floating point `6758.5`")
    );
}

#[tokio::test]
async fn a_trace_keeps_what_the_script_reads_but_only_in_the_operators_words() {
    let script = r#"fn pick(req, targets) {
        let read = [req.header("x-user"), req.header("authorization"), req.field("user"), req.field("messages")];
        if req.header("X-Tier") == "gold" && req.field("level") == 2 { targets.next() } else { reject(429, "no") }
    }"#;
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::scripted(script, &[&engine], "[telemetry]\nrecord = 't.jsonl'").await;
    let request = gateway.post(CHAT, with(chat("confidential"), json!({"user": "confidential", "level": 2})));
    let request = request.header("x-tier", "gold").header("x-user", "confidential").header("x-other", "gold");
    request.header("authorization", "Bearer confidential").send().await.ok();
    let recorded = || std::fs::read_to_string(gateway.folder.path("t.jsonl")).unwrap_or_default();
    eventually("it is recorded", async || recorded().ends_with('\n')).await;
    assert!(
        ["confidential", "authorization", "x-other", "messages"].iter().all(|word| !recorded().contains(word)),
        "{}",
        recorded()
    );

    let runs =
        replay(&gateway.folder, &["t.jsonl", "--config", "shunter.toml", "--admin", &gateway.admin_address]).await;
    assert_eq!((&runs[0]["requests"], &runs[0]["errors"]), (&json!(1), &json!(0)));
}

#[tokio::test]
async fn the_baselines_pass_their_cases_and_replay_by_name() {
    let folder = Folder::new().file("t.jsonl", trace());
    let run = folder.run(&["test", concat!(env!("CARGO_MANIFEST_DIR"), "/policies/baselines")]).await;
    assert!(run.code == Some(0) && run.stdout.matches(".rhai\n").count() == 4, "{run:?}");
    let runs = replay(&folder, &["t.jsonl", "--baselines", "--policy", "baseline/dynamo:prefill_load_scale=16"]).await;
    assert_eq!(runs.len(), 5);
    assert!(runs.iter().all(|run| run["hit_rate"] == 0.5 && run["errors"] == 0), "{runs:?}");
}

/// Requests of 2,000 fresh tokens, ten a second, each with the fields that `more` gives for its number.
fn steady(count: u64, more: impl Fn(u64) -> Value) -> String {
    let line = |number: u64| {
        let line = json!({"version": 2, "timestamp": 100 * number, "input_length": 2000, "output_length": 5});
        format!("{}\n", with(line, more(number)))
    };
    (0..count).map(line).collect()
}

/// A gateway's status, with a worker for each `gpu` label and prefill rate.
fn status(workers: &[(&str, u32)]) -> String {
    let target = |(number, (gpu, rate)): (usize, &(&str, u32))| {
        json!({
            "url": format!("http://w{number}"), "rank": 0, "role": "regular", "engine": "vllm", "state": "up",
            "labels": {"gpu": gpu}, "measured": {"kv_tokens": 100_000, "prefill_rate": rate, "decode_rate": 1000},
        })
    };
    let targets = Value::from_iter(workers.iter().enumerate().map(target));
    json!({"pools": [{"name": "main", "policy": "cache_aware", "models": [], "targets": targets}]}).to_string()
}

#[tokio::test]
async fn a_configs_names_lead_to_its_pools_and_their_own_policies() {
    let config = r#"
        [models.chat]
        routes = [{ pool = "old", weight = 3 }, { pool = "new" }]
        [pools.old]
        models = ["small"]
        api_key = { env = "NOT_SET_HERE" }
        workers = [{ url = "http://a" }]
        [pools.new]
        policy = "p.rhai"
        params = { most = 100 }
        workers = [{ url = "http://b" }]"#;
    let script = r#"const MOST = param("most", 9000);
        fn pick(req, targets) { if req.tokens > MOST { reject(429, "no") } else { targets[0] } }"#;
    let model = |number: u64| json!({"model": (["chat", "chat", "small", "gone"][number as usize % 4]), "conversation": number});
    let folder =
        Folder::new().file("t.jsonl", steady(400, model)).file("conf/c.toml", config).file("conf/p.rhai", script);
    let runs = replay(&folder, &["t.jsonl", "--config", "conf/c.toml", "--policy", "config"]).await;
    let requests = |run: usize| runs[run]["requests"].as_u64().unwrap();
    assert!(
        runs[0]["pool"] == "new" && (35..65).contains(&requests(0)) && requests(0) + requests(1) == 300,
        "{runs:?}"
    );
    assert_eq!((&runs[0]["errors"], &runs[1]["errors"]), (&json!(requests(0)), &json!(0)));
    let run = folder.run(&["replay", "t.jsonl", "--config", "conf/c.toml", "--pool", "new"]).await;
    assert!(run.stderr.contains("`gone`, so its 100 requests") && run.stderr.contains("speeds are assumed"), "{run:?}");

    folder.write("t.jsonl", trace());
    assert!(
        folder.run(&["replay", "t.jsonl", "--config", "conf/c.toml"]).await.stderr.contains("choose one with --pool")
    );
}

#[tokio::test]
async fn workers_have_the_speeds_that_the_gateway_learned_and_new_ones_take_after_their_labels() {
    let config = "[pools.main]\nregistration = true\nworkers = [{ url = 'http://new', labels = { gpu = 'slow' } }]";
    let script =
        r#"const URL = "http://" + param("host", ""); fn pick(req, targets) { targets.only(targets.url == URL)[0] }"#;
    let folder = Folder::new().file("t.jsonl", steady(1, |_| json!({}))).file("c.toml", config).file("p.rhai", script);
    folder.write("s.json", status(&[("fast", 20_000), ("slow", 4000)]));
    for (worker, seconds) in [("w0", 0.1), ("w1", 0.5), ("new", 0.5)] {
        let policy = format!("p.rhai:host={worker}");
        let runs = replay(&folder, &["t.jsonl", "--config", "c.toml", "--status", "s.json", "--policy", &policy]).await;
        assert!((runs[0]["ttft_mean"].as_f64().unwrap() - seconds).abs() < 0.01, "{worker}: {runs:?}");
    }
    assert!(folder.run(&["replay", "t.jsonl", "--status", "c.toml"]).await.stderr.contains("not the output of"));
}

#[tokio::test]
async fn the_times_in_a_trace_give_a_workers_speeds_whether_or_not_it_streams() {
    for stream in [true, false] {
        // The worker prefills 5,000 tokens a second, and takes 30 ms for a step.
        let timed = |number: u64| {
            let (tokens, output) = (500 + 700 * (number % 5), 2 + 3 * (number % 3));
            let first = tokens / 5 + 30;
            let served = json!({
                "pool": "main", "worker": "http://a", "rank": 0, "sent_ms": 0,
                "first_token_ms": stream.then_some(first), "duration_ms": first + 30 * (output - 1),
            });
            json!({"timestamp": 2000 * number, "input_length": tokens, "output_length": output, "stream": stream, "served": served})
        };
        let folder = Folder::new()
            .file("t.jsonl", steady(30, timed))
            .file("c.toml", "pools.main.workers = [{ url = 'http://a' }]");
        let run = &replay(&folder, &["t.jsonl", "--config", "c.toml"]).await[0];
        for (figure, seconds) in [("ttft_mean", 0.41), ("total_mean", 0.53)] {
            assert!((run[figure].as_f64().unwrap() / seconds - 1.0).abs() < 0.05, "{run}");
        }
    }
}

#[tokio::test]
async fn the_hits_in_a_trace_correct_the_size_of_a_cache() {
    // Four prompts take turns. They would fit in the stated cache, but the engine never found one cached.
    for (cached, hit_rate) in [(0, 0.0), (2000, 0.6)] {
        let line = |number: u64| {
            let served = json!({
                "pool": "main", "worker": "http://a", "rank": 0, "sent_ms": 0, "duration_ms": 90,
                "prompt_tokens": 2000, "cached_tokens": if number < 4 { 0 } else { cached },
            });
            json!({"prefixes": [[number % 4, 2000]], "served": served})
        };
        let config = "pools.main.workers = [{ url = 'http://a', kv_tokens = 20_000 }]";
        let folder = Folder::new().file("t.jsonl", steady(10, line)).file("c.toml", config);
        let runs = replay(&folder, &["t.jsonl", "--config", "c.toml", "--prefill-per-s", "99000"]).await;
        assert_eq!(runs[0]["hit_rate"], hit_rate);
    }
}

#[tokio::test]
async fn more_users_share_the_system_prompt_and_nothing_else() {
    let line = |number: u64| json!({"prefixes": [[1, 500], [2 + number / 2, 2000]]});
    let folder = Folder::new().file("t.jsonl", steady(200, line));
    let play = async |traffic| {
        replay(&folder, &["t.jsonl", "--workers", "1", "--prefill-per-s", "99000", "--traffic", traffic])
            .await
            .remove(0)
    };
    for (traffic, requests) in [("1", 200.0), ("3", 600.0), ("1.5", 300.0), ("0.5", 100.0)] {
        let run = play(traffic).await;
        // Each conversation has two turns, of which the first finds a quarter cached and the second all.
        assert!((run["hit_rate"].as_f64().unwrap() - 0.625).abs() < 0.01, "{run}");
        assert!((run["requests"].as_f64().unwrap() - requests).abs() < 30.0, "{run}");
    }
}

async fn size(folder: &Folder, args: &[&str]) -> Value {
    let run = folder.run(&[&["size", "t.jsonl", "--json"], args].concat()).await;
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code == Some(0), report["finding"] == "enough", "{run:?}");
    report
}

#[tokio::test]
async fn size_grows_a_mixed_fleet_in_its_proportions() {
    let folder = Folder::new().file("t.jsonl", steady(320, |_| json!({})));
    folder.write("s.json", status(&[("fast", 8000), ("fast", 8000), ("slow", 4000)]));
    let flags = ["--status", "s.json", "--rate", "2", "--p95-first-token", "1s", "--plot", "p.svg"];
    let report = size(&folder, &flags).await;
    // 40,000 tokens come each second. Six workers prefill just that many, and so fall behind.
    assert_eq!(report["needed"]["regular"], 7, "{report}");
    let answer = report["answer"].as_str().unwrap();
    assert!(answer.contains("needs 7 workers") && answer.contains("5 with gpu=fast, 2 with gpu=slow"), "{answer}");
    assert!(std::fs::read_to_string(folder.path("p.svg")).unwrap().contains("7 workers for pool main"));
}

#[tokio::test]
async fn size_counts_prefill_and_decode_workers_apart() {
    let folder = Folder::new().file("t.jsonl", steady(320, |_| json!({})));
    let report =
        size(&folder, &["--workers", "5", "--prefill", "1", "--p95-first-token", "1s", "--p95-per-token", "50ms"])
            .await;
    assert_eq!(report["needed"], json!({"prefill": 2, "decode": 1}), "{report}");
}

#[tokio::test]
async fn size_says_when_there_is_no_answer() {
    for (requests, goal, words) in
        [(320, "100ms", "no number of workers"), (50, "100ms", "it has 50 requests"), (320, "5s", "at least 150 s")]
    {
        let report =
            size(&Folder::new().file("t.jsonl", steady(requests, |_| json!({}))), &["--p95-first-token", goal]).await;
        assert!(report["answer"].as_str().unwrap().contains(words) && report["needed"].is_null(), "{report}");
    }
}

#[tokio::test]
async fn the_demo_says_that_it_is_simulated_and_reports_its_cache() {
    let gateway = Folder::new().launch(&["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]).await;
    let ask = async || gateway.post(CHAT, chat(&"word".repeat(1024))).send().await.ok().json();
    assert!(ask().await["choices"][0]["message"]["content"].as_str().unwrap().contains("simulated"));
    assert_eq!(ask().await["usage"]["prompt_tokens_details"]["cached_tokens"], 1024);
}

#[tokio::test]
async fn a_case_can_state_any_fact_and_a_misspelt_one_is_named() {
    let folder = Folder::new().file("p.rhai", "fn pick(req, targets) { targets.max_by(targets.prefill_rate) }");
    for (fact, words) in [("prefill_rate", "1 passed"), ("prefil_rate", "did you mean `prefill_rate`")] {
        let targets = format!("targets = [{{ name = 'a' }}, {{ name = 'b', {fact} = 90_000 }}]");
        folder.write("p.test.toml", format!("[[case]]\nname = 'c'\n{targets}\nexpect = 'b'"));
        let run = folder.run(&["test", "p.rhai"]).await;
        assert!((run.stdout.clone() + &run.stderr).contains(words), "{run:?}");
    }
}

#[tokio::test]
async fn sessions_replay_in_a_closed_loop_from_their_own_file_or_from_a_trace() {
    let turn = |blocks: u32| json!({"pause": 5, "output": 20, "blocks": [[1, blocks]]});
    let sessions = json!({"turns": [turn(64), turn(128), turn(192)]});
    let folder = Folder::new().file("s.jsonl", format!("\u{feff}\r\n{sessions}\r\n")).file("t.jsonl", trace());
    for file in ["s.jsonl", "t.jsonl"] {
        let args = [file, "--agents", "2,4", "--seconds", "400", "--shared-tokens", "0", "--policy", "cache_aware"];
        let runs = replay(&folder, &args).await;
        let figure = |run: usize, name: &str| runs[run][name].as_f64().unwrap();
        assert!((figure(1, "answers_per_s") / figure(0, "answers_per_s") - 2.0).abs() < 0.2, "{runs:?}");
        assert!((figure(1, "hit_rate") - 0.5).abs() < 0.02, "{runs:?}");
    }
    assert!(folder.run(&["replay", "s.jsonl"]).await.stderr.contains("--agents"));
}
