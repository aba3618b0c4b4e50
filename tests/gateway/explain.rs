//! `shunter explain`.

use std::fs::File;

use crate::support::*;

async fn explain(gateway: &Gateway, args: &[&str]) -> Run {
    gateway.folder.run(&[&["explain", "--admin", &gateway.admin_address], args].concat()).await
}

async fn explained(gateway: &Gateway, args: &[&str]) -> Value {
    let run = explain(gateway, &[args, &["--json"]].concat()).await;
    serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"))
}

fn chosen(explanation: &Value) -> &Value {
    explanation["legs"][0]["targets"].as_array().unwrap().iter().find(|target| target["chosen"] == true).unwrap()
}

#[tokio::test]
async fn it_shows_the_facts_and_scores_behind_the_real_choice() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let script = "fn pick(req, targets) { targets.min_by(targets.uncached_tokens + 0.5) }";
    let gateway = Folder::new().file("p.rhai", script).start(&pool("main", "p.rhai", &[&a, &b])).await;
    let request = chat(&"a long shared prefix ".repeat(500)).to_string();
    let holder = gateway.post(CHAT, &request).send().await.ok().engine();

    let explanation = explained(&gateway, &[&request]).await;
    let choice = chosen(&explanation);
    assert_eq!(choice["url"], holder);
    assert!(choice["facts"]["cached_tokens"].as_u64() > Some(1000), "{choice}");
    assert_eq!(choice["score"], choice["facts"]["uncached_tokens"].as_f64().unwrap() + 0.5);

    let shown = explain(&gateway, &[&request]).await.stdout;
    let marked = Vec::from_iter(shown.split_whitespace().skip_while(|word| *word != "*").take(3));
    assert_eq!(marked, ["*", &holder, &choice["score"].to_string()], "{shown}");
    assert!(shown.contains("uncached_tokens") && shown.contains(&format!("verdict: go to {holder} rank 0")), "{shown}");
    assert_eq!(gateway.post(CHAT, &request).send().await.ok().engine(), holder);
}

#[tokio::test]
async fn it_changes_nothing() {
    let (a, b) = (Engine::sglang().start().await, Engine::sglang().start().await);
    let script = r#"fn pick(req, targets) {
        if req.header("x-fail") != () { throw "asked to"; }
        if req.header("x-hold") != () { return hold(1); }
        let warm = targets.prefer(targets.cached_tokens > 0);
        if req.session == () { warm.next() } else { targets.sticky(req.session, targets[req.header("x-else").len()]) }
    }"#;
    let gateway = Folder::new().file("p.rhai", script).start(&pool("main", "p.rhai", &[&a, &b])).await;
    let request = chat(&"a long shared prefix ".repeat(500)).to_string();
    let before = gateway.status().await["pools"].clone();

    for (headers, verdict) in [
        (&[][..], format!("go to {}", a.url)),
        (&[], format!("go to {}", a.url)),
        (&["-H", "x-session-id: s", "-H", "x-else: 1"], format!("go to {}", b.url)),
        (&["-H", "x-session-id: s", "-H", "x-else:"], format!("go to {}", a.url)),
        (&["-H", "x-hold: yes"], "hold, waiting for the policy to let it go; its order in the queue is 1".into()),
        (&["-H", "x-fail: yes"], "The script failed: p.rhai:2:".into()),
    ] {
        let run = explain(&gateway, &[headers, &[&request]].concat()).await;
        assert!(run.stdout.contains(&verdict), "{headers:?}: {run:?}");
    }
    assert_eq!(gateway.status().await["pools"], before);
    assert_eq!((a.count(), b.count(), gateway.metric("shunter_requests_total", &[]).await), (0, 0, 0.0));
    assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), a.url);
}

#[tokio::test]
async fn the_script_sees_the_request_as_given_and_not_the_admin_token() {
    let engine = Engine::sglang().start().await;
    let script = r#"fn pick(req, targets) {
        reject(418, `${req.path}|${req.tenant}|${req.header("origin")}|${req.header("authorization")}|${req.field("user")}`)
    }"#;
    let config = pool("main", "p.rhai", &[&engine]) + "[tenants.gold]\nkeys = 'k'";
    let body = json!({"prompt": "hi", "user": "ada"}).to_string();
    let folder = Folder::new().env("SHUNTER_ADMIN_TOKEN", "sesame").file("p.rhai", script).file("body.json", &body);
    let gateway = folder.start(&config).await;

    for (args, seen) in [
        (&[&*body][..], "/v1/completions||||ada"),
        (&[&format!("\u{feff}\r\n{body}")], "/v1/completions||||ada"),
        (&[r#"{"input": "hi", "text": {"verbosity": "low"}}"#], "/v1/responses||||"),
        (&["body.json", "--path", "/v1/embeddings", "--tenant", "gold"], "/v1/embeddings|gold|||ada"),
        (&["body.json", "-H", "Origin: http://a&b=é"], "/v1/completions||http://a&b=é||ada"),
    ] {
        assert_eq!(explained(&gateway, args).await["legs"][0]["verdict"], format!("reject with 418: {seen}"));
    }
    let mut piped = gateway.folder.command(&["explain", "--admin", &gateway.admin_address]);
    piped.stdin(File::open(gateway.folder.path("body.json")).unwrap());
    let output = tokio::process::Command::from(piped).output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("||||ada"), "{output:?}");

    for (args, words) in [
        (&["{nonsense"][..], "not a valid JSON object"),
        (&["missing.json"], "cannot read missing.json"),
        (&["body.json", "--tenant", "golf"], "did you mean `gold`?"),
        (&["body.json", "--path", "/flush_cache"], "not an inference route"),
        (&["body.json", "-H", "no colon"], "is not a header"),
        (&["body.json", "-H", "a: b\r\nc: d"], "is not a header"),
    ] {
        let run = explain(&gateway, args).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{args:?}: {run:?}");
    }
}

#[tokio::test]
async fn it_covers_both_legs_and_a_request_that_no_script_sees() {
    let (prefill, decode) = (Engine::sglang().prefill().start().await, Engine::sglang().decode().start().await);
    let gateway = Gateway::start(&pool("main", "round_robin", &[&prefill, &decode])).await;
    let shown = explain(&gateway, &[&chat("hi").to_string()]).await.stdout;
    assert!(shown.contains(&format!("prefill: go to {}", prefill.url)), "{shown}");
    assert!(shown.contains(&format!("decode: go to {}", decode.url)), "{shown}");

    let shown = explain(&gateway, &[&chat("hi").to_string(), "-H", "X-Data-Parallel-Rank: 7"]).await.stdout;
    assert!(shown.contains("data_parallel_rank 7 is out of range"), "{shown}");
}

#[tokio::test]
async fn a_body_is_read_as_its_own_route_reads_it() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { reject(418, `${req.max_tokens}`) }", &[&engine], "").await;
    let body = json!({"text": "hi", "sampling_params": {"max_new_tokens": 77}}).to_string();
    assert_eq!(explained(&gateway, &[&body]).await["legs"][0]["verdict"], "reject with 418: 77");
}

#[tokio::test]
async fn it_tells_what_the_hook_and_the_tenants_limits_would_do() {
    let engine = Engine::vllm().start().await;
    let script = r#"fn on_request(req) { if req.stream { reject(400, "No streams.") } req.max_tokens = 5; }"#;
    let gateway = Gateway::scripted(script, &[&engine], "[tenants.a]\nkeys = 'a'\nrequests_per_minute = 1\n").await;
    let request = chat("hi").to_string();
    let said = explain(&gateway, &[&request, "--tenant", "a"]).await.stdout;
    assert!(
        said.contains("to 5 tokens") && said.contains("0 of 1 requests per minute") && !said.contains("429"),
        "{said}"
    );
    gateway.chat().key("a").send().await.ok();
    assert!(explain(&gateway, &[&request, "--tenant", "a"]).await.stdout.contains("It would get 429"));
    assert_eq!(gateway.metric("shunter_tenant_limit_used", &[r#"tenant="a""#]).await, 1.0);
    let refused = explain(&gateway, &[&streamed_chat("hi").to_string()]).await;
    assert!(refused.stderr.contains("on_request would refuse it with 400 Bad Request: No streams."), "{refused:?}");
}

#[tokio::test]
async fn it_says_which_target_a_hold_waits_for_and_what_left_the_others_out() {
    let [a, b, c] = Engine::vllm().several().await;
    let script = r#"fn pick(req, targets) {
        targets = targets.prefer(targets.label("zone") == "x");
        let best = targets.min_by(targets.weight);
        if req.stream { hold(0.1 + 0.2) } else { targets.sticky(req.session, best) }
    }"#;
    let workers = |weight| {
        [
            a.entry(""),
            b.entry("labels.zone = 'x', weight = 2"),
            c.entry(&format!("labels.zone = 'x', weight = {weight}")),
        ]
    };
    let gateway = Folder::new().file("p.rhai", script).start(&pool_of("main", "p.rhai", &workers(3))).await;
    gateway.chat().header("x-session-id", "s").send().await.ok();
    gateway.reconfigure(&pool_of("main", "p.rhai", &workers(1))).await;
    let field = |explained: &Value, name: &str| {
        Vec::from_iter((0..3).map(|at| explained["legs"][0]["targets"][at][name].clone()))
    };

    let held = explained(&gateway, &[&streamed_chat("hi").to_string()]).await;
    let verdict = format!(
        "hold, waiting for {} rank 0, which the policy finds best but too busy; its order in the queue is 0.3",
        c.url
    );
    assert_eq!(
        (&held["legs"][0]["verdict"], field(&held, "awaited")),
        (&json!(verdict), vec![json!(false), json!(false), json!(true)])
    );
    let stuck = explained(&gateway, &[&chat("hi").to_string(), "-H", "x-session-id: s"]).await;
    let reasons = [
        json!("others meet the condition of `prefer`"),
        Value::Null,
        json!("`sticky` keeps this key where it last went"),
    ];
    assert_eq!(field(&stuck, "ruled_out"), reasons);
    let shown = explain(&gateway, &[&with(chat("hi"), json!({"model": "x"})).to_string()]).await.stdout;
    assert!(
        shown.contains("1 left out: others meet") && shown.contains("no worker of pool main lists the model `x`"),
        "{shown}"
    );
}

#[tokio::test]
async fn it_tries_another_policy_on_the_live_fleet_and_changes_nothing() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted("fn pick(req, targets) { targets[0] }", &[&a, &b], "").await;
    let _open = a.streaming(gateway.streamed_chat()).await;
    // The command runs elsewhere, so the gateway has neither file.
    let script = r#"import "lib/load" as load; fn pick(req, targets) { targets.min_by(load::of(targets)) }"#;
    let module = r#"const SIGN = param("sign", 1); fn of(targets) { SIGN * targets.inflight }"#;
    let desk = Folder::new().file("mine.rhai", script).file("lib/load.rhai", module).file("bad.rhai", "fn pick(");
    let request = chat("hi").to_string();
    let ask =
        async |policy| desk.run(&["explain", &request, "--policy", policy, "--admin", &gateway.admin_address]).await;
    for (policy, goes_to) in [("mine.rhai", &b), ("mine.rhai:sign=-1", &a), ("least_loaded", &b)] {
        let said = ask(policy).await.stdout;
        assert!(said.contains(&format!("would say: go to {} rank 0.", a.url)), "{said}");
        assert!(said.contains(&format!("verdict: go to {} rank 0", goes_to.url)), "{policy}: {said}");
    }
    assert!(ask("bad.rhai").await.stderr.contains("bad.rhai:1:"));
    let on_disk = json!({"request": request, "policy": "policy.rhai", "params": {}, "files": {}});
    gateway
        .admin("POST", "/explain/policy")
        .body(on_disk.to_string())
        .send()
        .await
        .refused(400, "no such file was sent");
    assert_eq!((gateway.chat().send().await.ok().engine(), b.count()), (a.url.clone(), 0));
}
