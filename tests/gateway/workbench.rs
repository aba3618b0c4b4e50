//! `test`, `replay`, recorded traces and the demo.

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
async fn the_first_version_of_the_trace_format_still_opens() {
    let line = r#"{"version":1,"timestamp":T,"input_length":40,"output_length":3,"prefixes":[[7,16],[8,32]],"stream":true,"session":9,"tenant":null}"#;
    let folder = Folder::new().file("t.jsonl", [line.replace('T', "5000.5"), line.replace('T', "1000")].join("\n"));
    assert_eq!(replay(&folder, &["t.jsonl", "--policy", "cache_aware"]).await[0]["hit_rate"], 0.4);
}

#[tokio::test]
async fn the_demo_says_that_it_is_simulated_and_reports_its_cache() {
    let gateway = Folder::new().launch(&["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]).await;
    let ask = async || gateway.post(CHAT, chat(&"word".repeat(1024))).send().await.ok().json();
    assert!(ask().await["choices"][0]["message"]["content"].as_str().unwrap().contains("simulated"));
    assert_eq!(ask().await["usage"]["prompt_tokens_details"]["cached_tokens"], 1024);
}

#[tokio::test]
async fn the_first_releases_default_policy_passes_its_cases() {
    let run = Folder::new().run(&["test", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released")]).await;
    assert!(run.code == Some(0) && run.stdout.contains("15 passed"), "{run:?}");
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
