//! `init`, `check`, and a `serve` that cannot start.

use std::fs;

use crate::support::*;

const POOL: &str = "[pools.main]\nworkers = [{ url = 'http://worker.invalid' }]\n";

/// As other editors save it.
fn as_on_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

async fn is_refused_at(file: &str, text: &str, position: &str, words: &str) {
    for text in [text.into(), as_on_windows(text)] {
        let run = Folder::new().file(file, &text).run(&["check", file]).await;
        let is_clear = run.stderr.starts_with(&format!("{file}:{position}")) && run.stderr.contains(words);
        assert!(run.code == Some(1) && is_clear, "{text}\n{run:?}");
    }
}

#[tokio::test]
async fn init_writes_files_that_check_and_serve_and_overwrites_nothing() {
    const CONFIG: &str = "new/conf/shunter.toml";
    let (engine, folder) =
        (Engine::generic().start().await, Folder::new().file("new/policies/round_robin.rhai", "mine"));
    assert_eq!(folder.run(&["init", "new"]).await.code, Some(0));
    let read = |name| fs::read_to_string(folder.path(name)).unwrap();
    assert_eq!(read("new/policies/round_robin.rhai"), "mine");
    for file in [CONFIG, "new/policies/cache_aware.rhai", "new/policies/rank_pinned.rhai"] {
        folder.write(file, as_on_windows(&read(file).replace("http://127.0.0.1:30000", &engine.url)));
        let run = folder.run(&["check", file]).await;
        assert_eq!(run.code, Some(0), "{run:?}");
    }
    assert!(read(CONFIG).contains(&engine.url));
    folder.serve(&["--config", CONFIG]).await.chat().send().await.ok();
}

#[tokio::test]
async fn check_points_at_a_configs_mistake() {
    for (text, position, words) in [
        ("[pols.main]".into(), "1:2:", "did you mean `pools`?"),
        (format!("{POOL}\npolcy = 'x'"), "4:1:", "did you mean `policy`?"),
        (format!("{POOL}policy = 'round_robbin'"), "3:10:", "did you mean `round_robin`?"),
        (format!("{POOL}policy = 'absent.rhai'"), "3:10:", "absent.rhai"),
        (format!("{POOL}engine = 'vlm'"), "3:10:", "`vllm`"),
        (format!("{POOL}engine = 'SGLang'\nconnector = 'NIXL'"), "4:13:", "only vLLM"),
        (format!("{POOL}[timeouts]\nidle = 'soon'"), "4:8:", "30s"),
        (format!("{POOL}[server]\nadmin = '0.0.0.0:0'"), "4:9:", "needs a token"),
        (format!("{POOL}api_key = 'k'\n[server]\nlisten = '0.0.0.0:0'"), "3:11:", "allow_anonymous"),
        (format!("{POOL}[tenants.a]\nkeys = {{ env = 'NEVER_SET' }}"), "4:8:", "NEVER_SET"),
        ("[pools.main]\nworkers = [\n  { url = 'worker:80' },\n]".into(), "3:11:", "http://host:port"),
        ("[pools.main]\nworkers = [".into(), "2:", ""),
        ("\n".into(), "1:1:", "no pool"),
    ] {
        is_refused_at("shunter.toml", &text, position, words).await;
    }
}

#[tokio::test]
async fn check_points_at_a_scripts_mistake() {
    for (line, position, words) in [
        ("let 1 = 1;", "2:", "name"),
        ("let t = targets; [1].map(|i| t[i])[0]", "2:", "closure"),
        ("let m = #{\"curry\": 1}; let n = 0; let f = || { n += 1; n }; targets[f.call()]", "2:", "closure"),
        ("if req.rank == 7 { loop { break req.tokenz; } } targets.next()", "2:", "did you mean `tokens`?"),
        ("targest.next()", "2:1:", "targest"),
        ("targets.min_by(targets.inflihgt)", "2:24:", "did you mean `inflight`?"),
        ("targets.nxet()", "2:9:", "did you mean `next`?"),
        ("loop {}", "1:", "budget"),
        ("targets.len()", "1:", "not a target"),
        ("eval(\"1\")", "2:1:", "eval"),
    ] {
        is_refused_at("policy.rhai", &format!("fn pick(req, targets) {{\n{line}\n}}\n"), position, words).await;
    }
    is_refused_at("policy.rhai", "\nimport \"../outside\" as m;", "2:", "policy's folder").await;
    is_refused_at("policy.rhai", "fn pick(req) {}", "1:", "2 parameters").await;

    let config = format!("{POOL}policy = 'p.rhai'");
    let run =
        Folder::new().file("conf/c.toml", config).file("conf/p.rhai", "\n\n)").run(&["check", "conf/c.toml"]).await;
    assert!(run.stderr.starts_with("conf/p.rhai:3:1:"), "{run:?}");
}

#[tokio::test]
async fn serve_exits_with_the_cause_when_it_cannot_start() {
    let (engine, folder) = (Engine::generic().start().await, Folder::new());
    let busy = engine.address.to_string();
    for (flags, words) in [(["--config", "absent.toml"], "absent.toml"), (["--worker", &engine.url], "cannot listen")] {
        let run = folder.run(&[&["serve", "--listen", &busy, "--admin", "127.0.0.1:0"][..], &flags].concat()).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{run:?}");
    }
}

#[tokio::test]
async fn what_an_editor_hides_is_named_or_understood() {
    is_refused_at("c.toml", "[pools.main]\npolicy =\u{a0}'round_robin'", "2:9", "U+00A0").await;
    let config = "[pools.main]\nregistration = true\n[tenants.a]\nkeys = { file = 'keys' }";
    let gateway = Folder::new().file("keys", "one # first\rtwo\r").start(config).await;
    gateway.get("/v1/models").key("two").send().await.ok();
}

#[tokio::test]
async fn a_misplaced_key_is_not_quoted() {
    for misplaced in
        ["tenants.ann = 'hunter2'", "replicas = 'redis://:hunter2@store'", "telemetry.otlp.headers = 'hunter2'"]
    {
        let run = Folder::new().file("c.toml", format!("{misplaced}\n{POOL}")).run(&["check", "c.toml"]).await;
        assert!(run.stderr.starts_with("c.toml:1:") && !run.stderr.contains("hunter2"), "{run:?}");
    }
}

#[tokio::test]
async fn check_warns_of_what_would_go_wrong_only_in_service() {
    let pick = |condition: &str| {
        format!(
            "const MOST = param(\"most\", 9);\nfn pick(req, targets) {{ {condition} {{ targets.next() }} else {{ targets[0] }} }}"
        )
    };
    for (condition, words) in [
        ("if req.tokens + req.max_tokens > 100", Some("give a default with `??`")),
        ("if req.header(\"x\").len() > 1", Some("give a default with `??`")),
        ("if req.header(\"x\") > 100", Some("compares text with a number")),
        ("let n = req.header(\"x\") ?? \"0\"; if req.stream && MOST <= n", Some("compares text with a number")),
        ("if req.tokens == req.session", Some("compares text with a number")),
        ("if req.tokens + (req.max_tokens ?? 0) > MOST", None),
        ("let n = req.header(\"x\") ?? \"0\"; n = parse_int(n); if n > 100", None),
    ] {
        let run = Folder::new().file("p.rhai", pick(condition)).run(&["check", "p.rhai"]).await;
        let is_right =
            words.map_or(run.stderr.is_empty(), |words| run.stderr.contains(words) && run.stderr.contains("p.rhai:2:"));
        assert!(run.code == Some(0) && is_right, "{condition}: {run:?}");
    }
    let config = "[pools.a]\nregistration = true\npolicy = 'fair_share'\nparams.shares.reserch = 2\n[tenants.research]\nkeys = 'k'";
    let run = Folder::new().file("c.toml", config).run(&["check", "c.toml"]).await;
    assert!(run.stderr.contains("`reserch`, which is no tenant; did you mean `research`?"), "{run:?}");
}
