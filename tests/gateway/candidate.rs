//! A candidate policy on a share of the conversations.

use crate::support::*;

const FIRST: &str = "fn pick(req, targets) { targets[0] }";
const LAST: &str =
    r#"fn pick(req, targets) { if req.header("x-no") != () { reject(429, "no") } else { targets[-1] } }"#;

fn config(engines: &[&Engine], share: f64) -> String {
    pool("main", "a.rhai", engines) + &format!("candidate = {{ policy = 'b.rhai', share = {share} }}\n") + ACCESS_LOG
}

async fn side_metric(gateway: &Gateway, name: &str, side: &str) -> f64 {
    gateway.metric(&format!("shunter_side_{name}"), &[&format!("side=\"{side}\""), r#"pool="main""#]).await
}

#[tokio::test]
async fn it_takes_its_share_of_sessions_and_each_side_is_counted() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Folder::new().file("a.rhai", FIRST).file("b.rhai", LAST).start(&config(&[&a, &b], 0.25)).await;
    let turn = |session: usize| {
        gateway.post(CHAT, streamed_chat(&fastrand::u64(..).to_string())).header("x-session-id", session)
    };
    let mut candidates = Vec::new();
    for session in 0..120 {
        let first = turn(session).send().await.ok().engine();
        assert_eq!(turn(session).send().await.ok().engine(), first);
        candidates.extend((first == b.url).then_some(session));
    }
    assert!((18..=42).contains(&candidates.len()), "{candidates:?}");
    turn(candidates[0]).header("x-no", 1).send().await.refused(429, "no");

    let lines = gateway.access_log(241).await;
    let is_told =
        |line: &Value| (line["side"] == "candidate") == (line["policy"] == "b.rhai" && line["worker"] != a.url);
    assert!(lines.iter().all(is_told));
    let served = 2.0 * candidates.len() as f64;
    for (name, current, candidate) in [
        ("requests_total", 240.0 - served, served + 1.0),
        ("errors_total", 0.0, 1.0),
        ("time_to_first_token_seconds_count", 240.0 - served, served),
        ("cached_tokens_total", 4.0 * (240.0 - served), 4.0 * served),
    ] {
        assert_eq!(side_metric(&gateway, name, "current").await, current, "{name}");
        assert_eq!(side_metric(&gateway, name, "candidate").await, candidate, "{name}");
    }

    // Another edit leaves the comparison running, one to either side starts it anew, and none is left without a candidate.
    gateway.reconfigure(&(config(&[&a, &b], 0.25) + QUICK_CHECKS)).await;
    assert_eq!(side_metric(&gateway, "errors_total", "candidate").await, 1.0);
    gateway.edit("b.rhai", FIRST).await;
    assert_eq!(side_metric(&gateway, "requests_total", "current").await, 0.0);
    gateway.reconfigure(&pool("main", "a.rhai", &[&a, &b])).await;
    assert!(!gateway.metrics().await.contains("shunter_side"));
}

#[tokio::test]
async fn sides_take_turns_in_the_queue_whatever_their_orders() {
    let engine = Engine::vllm().start().await;
    let script = |order| {
        format!("fn pick(req, targets) {{ if targets[0].inflight > 0 {{ hold({order}) }} else {{ targets[0] }} }}")
    };
    let folder = Folder::new().file("a.rhai", script(0)).file("b.rhai", script(1000));
    let gateway = folder.start(&config(&[&engine], 0.5)).await;
    let (mut blocker, blocked) = engine.streaming(gateway.streamed_chat()).await;
    let waiting = Vec::from_iter((0..60).map(|session| gateway.chat().header("x-session-id", session).spawn()));
    gateway.queues(60).await;
    blocker.finish().await;
    blocked.rest().await.ok();
    futures::future::join_all(waiting).await;
    let lines = gateway.access_log(61).await;
    let early = lines[..31].iter().filter(|line| line["side"] == "candidate").count();
    assert!((5..=26).contains(&early), "{early} of the first half");
}

#[tokio::test]
async fn a_bad_candidate_is_refused_with_its_place() {
    for (candidate, words) in
        [("policy = 'round_robin', share = 10", "c.toml:3:"), ("policy = 'b.rhai', share = 0.1", "b.rhai:1:")]
    {
        let config = format!("[pools.main]\nregistration = true\ncandidate = {{ {candidate} }}");
        let folder = Folder::new().file("c.toml", config).file("b.rhai", "fn pick(req, targets) { targets.nxt() }");
        let run = folder.run(&["check", "c.toml"]).await;
        assert!(run.code == Some(1) && run.stderr.contains(words), "{run:?}");
    }
}
