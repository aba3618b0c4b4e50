//! Requests that crash workers, and the requests that were beside them.

use crate::support::*;

const FIRST: &str = "fn pick(req, targets) { targets[0] }";

fn poison(gateway: &Gateway) -> Request {
    gateway.post("/v1/completions", json!({"prompt": [999_999]}))
}

/// Sends the poison, and crashes each of `victims` in turn as it gets there.
async fn crash(gateway: &Gateway, victims: &[&Engine]) -> Reply {
    victims.iter().for_each(|engine| engine.once(Act::Step));
    let reply = poison(gateway).spawn();
    for engine in victims {
        let _call = engine.call().await;
        engine.die().await;
    }
    reply.await.unwrap()
}

#[tokio::test]
async fn the_last_worker_is_spared_and_the_bystanders_are_retried() {
    let [a, b] = Engine::sglang().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], QUICK_CHECKS).await;
    a.always(Act::Hang);
    let bystanders = ["one", "two", "three"].map(|text| gateway.post(CHAT, chat(text)).spawn());
    a.has_open(3).await;
    crash(&gateway, &[&a]).await.refused(503, "crashed");
    for reply in bystanders {
        assert_eq!(reply.await.unwrap().ok().engine(), b.url);
    }
    poison(&gateway).send().await.refused(503, "crashed");
    assert_eq!(b.count(), 3);

    a.revive();
    gateway.reaches(&["up", "up"]).await;
    crash(&gateway, &[&a]).await.refused(422, "twice");
    poison(&gateway).send().await.refused(422, "twice");
    assert_eq!(b.count(), 3);
    gateway.settles().await;
}

#[tokio::test]
async fn a_large_pool_loses_at_most_two_workers() {
    let [a, b, c, d] = Engine::sglang().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b, &c, &d], "").await;
    crash(&gateway, &[&a, &b]).await.refused(422, "twice");
    poison(&gateway).send().await.refused(422, "twice");
    assert_eq!(c.count() + d.count(), 0);
}

#[tokio::test]
async fn an_engine_that_answers_500_as_it_dies_has_crashed_too() {
    let [a, b] = Engine::vllm().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], NO_CHECKS).await;
    a.page("/health", 503, "");
    a.once(Act::error(500));
    poison(&gateway).send().await.refused(503, "crashed");
    assert_eq!(b.count(), 0);
}

#[tokio::test]
async fn a_server_that_outlives_its_engine_does_not_hide_the_cause_behind_later_requests() {
    let [a, b] = Engine::sglang().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b], "").await;
    a.always(Act::Hang);
    let cause = poison(&gateway).spawn();
    a.has_open(1).await;
    // This is the time that the server lingers, and no wait for the gateway.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    let bystander = gateway.post(CHAT, chat("later")).spawn();
    a.has_open(2).await;
    let _latest = gateway.post(CHAT, chat("latest")).spawn();
    a.has_open(3).await;
    a.die().await;
    cause.await.unwrap().refused(503, "crashed");
    bystander.await.unwrap().ok();
}

#[tokio::test]
async fn a_request_that_has_been_answered_is_not_a_suspect() {
    let [a, b, c] = Engine::sglang().several().await;
    let gateway = Gateway::scripted(FIRST, &[&a, &b, &c], "").await;
    assert_eq!(crash(&gateway, &[&a]).await.ok().engine(), b.url);
    assert_eq!(crash(&gateway, &[&b]).await.ok().engine(), c.url);
}

#[tokio::test]
async fn a_lone_worker_that_comes_back_gives_a_suspect_another_try() {
    let engine = Engine::sglang().start().await;
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    let restart = async {
        gateway.queues(1).await;
        engine.revive();
    };
    let victims = [&engine];
    tokio::join!(crash(&gateway, &victims), restart).0.ok();
}
