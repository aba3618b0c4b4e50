//! What the page says of one request, and of a candidate policy.

use std::time::Duration;

use super::{FIRST, MARKUP, open};
use crate::support::*;

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_click_or_a_pasted_id_tells_a_requests_story() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    let awkward = format!("a/b?c#d%20{MARKUP}");
    engine.once(Act::Slowly(Duration::from_secs(1)));
    gateway.chat().header("x-request-id", &awkward).send().await.ok();
    gateway.chat().header("x-request-id", "quick").send().await.ok();

    let browser = open(&gateway).await;
    browser.shows("#requests tbody tr:first-child", "quick").await;
    browser.click("#slowest").await;
    browser.shows("#requests tbody tr:first-child", &awkward).await;
    browser.click("#requests tbody tr:first-child button").await;
    browser.shows("#story li", &format!("Request {awkward} was answered")).await;
    assert_eq!(browser.complaints().await, json!([]));

    browser.fill("#request", " quick \n").await;
    browser.shows("#story li", "Request quick was answered").await;
    browser.fill("#request", "unknown\n").await;
    browser.shows("#story", "remembers no request `unknown`").await;
    assert_eq!(browser.evaluate("document.images.length").await, 1, "only the logo");
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_resumed_stream_is_counted_and_marked() {
    let [first, second] = Engine::sglang().several().await;
    let gateway = Gateway::scripted(FIRST, &[&first, &second], "resume = true").await;
    first.once(Act::Cut(2));
    gateway.post(CHAT, with(streamed_chat("hi"), json!({"max_tokens": 9}))).send().await;
    let browser = open(&gateway).await;
    browser.shows("#recoveries", "1 stream resumed (1 since the start)").await;
    browser.shows("#requests .tag", "resumed").await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn an_explanation_lists_the_chosen_or_awaited_target_first_and_what_ruled_out_the_others() {
    let (many, last) = (Engine::sglang().ranks(119).start().await, Engine::sglang().start().await);
    let script = r#"fn pick(req, targets) {
        let best = targets.prefer(targets.label("gpu") == "fast").min_by(200 - targets.rank);
        if req.header("x-hold") != () { hold(444759.65) } else { best }
    }"#;
    let config = pool_of("main", "p.rhai", &[many.entry(""), last.entry("labels = { gpu = 'fast' }")]);
    let gateway = Folder::new().file("p.rhai", script).start(&config).await;
    let browser = open(&gateway).await;
    browser.shows("#census", "120 up").await;

    browser.fill("#body", &with(chat("hi"), json!({"model": "absent"})).to_string()).await;
    browser.click("#explain button").await;
    browser.shows("#explanation tbody tr:first-child", &format!("{} #0 chosen", last.address)).await;
    browser.shows("#explanation .note", "119 targets ruled out: ").await;
    browser.shows("#explanation .note", "prefer").await;
    browser.shows("#explanation .steps .warn", "`absent`").await;

    browser.fill("#headers", "x-hold: 1").await;
    browser.click("#explain button").await;
    browser.shows("#explanation tbody tr:first-child", &format!("{} #0 awaited", last.address)).await;
    browser.shows("#explanation .verdict", &last.url).await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_candidate_is_compared_once_there_are_enough_requests() {
    let engine = Engine::sglang().start().await;
    let config = pool("main", "round_robin", &[&engine]);
    let refusing = r#"fn pick(req, targets) { reject(403, "no") }"#;
    let candidate = format!("{config}candidate = {{ policy = 'c.rhai', share = 0.5 }}");
    let gateway = Folder::new().file("c.rhai", refusing).start(&candidate).await;
    let browser = open(&gateway).await;
    browser.shows("#sides tr", "Policy round_robin c.rhai").await;
    browser.shows("#sides", "Too few requests to tell: one side has 0").await;

    for session in 0..600 {
        gateway.chat().header("x-session-id", session).send().await;
    }
    browser.shows("#sides tr", "Errors 0.0% 100.0% +100 points").await;
    assert_eq!(browser.texts("#sides .warn").await, [""; 0]);

    gateway.reconfigure(&config).await;
    eventually("the comparison goes", async || browser.texts("#sides").await.is_empty()).await;
}
