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

    let split = replay(&folder, &["t.jsonl", "--prefill", "4", "--dp", "2", "--no-stream", "--plot", "p.svg"]).await;
    assert!(split.len() == 10 && split.iter().all(|run| run["errors"] == 0));
    assert_eq!(std::fs::read_to_string(folder.path("p.svg")).unwrap().matches("<polyline").count(), 4);

    folder.write("t.jsonl", trace().replacen("input_length", "input", 2));
    let run = folder.run(&["replay", "t.jsonl"]).await;
    assert!(run.stderr.starts_with("t.jsonl:1:") && run.stderr.contains("input_length"), "{}", run.stderr);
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
