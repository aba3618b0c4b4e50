//! `shunter why`, and the facts behind it.

use crate::support::*;

const ID: &str = "x-request-id";

async fn why(gateway: &Gateway, args: &[&str]) -> Run {
    gateway.folder.run(&[&["why", "--admin", &gateway.admin_address], args].concat()).await
}

#[track_caller]
fn tells(run: &Run, phrases: &[&str]) {
    for phrase in phrases {
        assert!(run.stdout.contains(phrase), "no `{phrase}` in {run:?}");
    }
}

#[tokio::test]
async fn it_tells_of_the_hold_the_failed_attempt_the_load_and_the_hits() {
    let [a, b] = Engine::vllm().several().await;
    let script = r#"fn pick(req, targets) {
        let best = targets.min_by(targets.uncached_tokens + 1000000 * (targets.url != targets[0].url));
        if best.inflight > 0 && req.attempt == 1 && req.stream { hold(0) } else { best }
    }"#;
    let gateway = Gateway::scripted(script, &[&a, &b], ACCESS_LOG).await;
    let (mut blocker, blocked) = a.streaming(gateway.streamed_chat()).await;
    a.once(Act::Reply(500, "quotes private words".into()));
    let slow = gateway.post(CHAT, streamed_chat("private words")).header(ID, "a/b?c").spawn();
    gateway.queues(1).await;
    // A reload has every waiter asked, so the hold is on record by its end.
    gateway.edit("policy.rhai", format!("{script} ")).await;
    blocker.finish().await;
    blocked.rest().await.ok();
    slow.await.unwrap().ok();
    let lines = gateway.access_log(2).await;

    let told = why(&gateway, &["a/b?c"]).await;
    tells(
        &told,
        &[
            "Request a/b?c was answered in",
            "for the model `m`, with a body of 82 B and 7 prompt tokens",
            &format!("mostly waiting for {} rank 0, which the policy finds best but too busy", a.url),
            &format!("it was sent to {} rank 0, and that attempt ended after", a.url),
            "the worker answered 500 Internal Server Error",
            &format!("it was sent to {} rank 0 in pool main, by the policy policy.rhai", b.url),
            "That target had 0 other requests open",
            "The 1 other target had 0 open",
            "The gateway expected 0% of its prompt to be cached, and the engine reports 57%",
            "Its answer had 3 tokens",
        ],
    );
    assert_eq!(why(&gateway, &["a/b?c", "--log", "logs/access"]).await.stdout, told.stdout);
    let facts =
        serde_json::from_str::<Value>(&why(&gateway, &["a/b?c", "--json"]).await.stdout).unwrap()["facts"].take();
    assert!(lines.contains(&facts) && !facts.to_string().contains("private"), "{facts} among {lines:?}");
}

#[tokio::test]
async fn it_tells_of_requests_that_reached_no_worker() {
    let engine = Engine::vllm().start().await;
    let more = "[timeouts]\nqueue = '50ms'\n[tenants.a]\nkeys = 'a'\n";
    let gateway = Gateway::scripted("fn pick(req, targets) { hold(0) }", &[&engine], more).await;
    gateway.chat().header(ID, "stranger").send().await.refused(401, "");
    gateway.chat().header(ID, "held").key("a").send().await.refused(503, "");
    gateway.settles().await;
    tells(&why(&gateway, &["stranger"]).await, &["with 401, `invalid_api_key`"]);
    let phrases = [
        "with 503, `queue_timeout`",
        "went to waiting in the gateway's queue",
        "from tenant a",
        "waiting for the policy",
    ];
    tells(&why(&gateway, &["held"]).await, &phrases);
    let unknown = why(&gateway, &["other"]).await;
    assert!(unknown.code == Some(1) && unknown.stderr.contains("--log FILE"), "{unknown:?}");
}

#[tokio::test]
async fn a_failed_request_outlasts_those_that_came_after_it() {
    let engine = Engine::generic().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    engine.once(Act::error(500));
    gateway.chat().header(ID, "failed").send().await.refused(500, "");
    for _ in 0..21 {
        futures::future::join_all((0..50).map(|_| gateway.chat().send())).await;
    }
    tells(&why(&gateway, &["failed"]).await, &["got the worker's own 500"]);
}

#[tokio::test]
async fn it_reads_a_line_of_the_first_release_among_a_journals_other_lines() {
    let line = json!({
        "time": "2026-01-01T00:00:00.000Z", "request_id": "old", "route": CHAT, "status": 200, "pool": "main",
        "worker": "http://w", "rank": 1, "attempts": 1, "queue_ms": 2500.0, "first_token_ms": 2600.0, "duration_ms": 3000.0,
    });
    let journal = format!("\u{feff}[INFO] \"old\" {{\r\nJan 1 host shunter[1]: {line}\r\n\r\n");
    let run = Folder::new().file("journal", journal).run(&["why", "old", "--log", "journal"]).await;
    tells(
        &run,
        &["2.5 s or 83%, went to waiting in the gateway's queue", "It was sent to http://w rank 1 in pool main."],
    );
}
