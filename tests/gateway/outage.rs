//! Requests that wait while no worker is up.

use crate::support::*;

async fn demand(gateway: &Gateway) -> f64 {
    gateway.metric("shunter_demand_requests", &["pool=\"main\""]).await
}

#[tokio::test]
async fn a_request_waits_through_a_restart_while_readiness_tells_the_truth() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    engine.die().await;
    gateway.reaches(&["down"]).await;
    let replies = [gateway.chat().spawn(), gateway.streamed_chat().header(RANK, 0).spawn()];
    gateway.queues(2).await;
    assert_eq!((gateway.get("/ready").send().await.status, demand(&gateway).await), (503, 2.0));
    engine.revive();
    for reply in replies {
        reply.await.unwrap().ok();
    }
    gateway.settles().await;
    assert_eq!(demand(&gateway).await, 0.0);
}

#[tokio::test]
async fn a_held_request_stays_held_while_its_worker_is_paused() {
    let engine = Engine::sglang().start().await;
    let script = "fn pick(req, targets) { if targets[0].inflight > 0 { hold(0) } else { targets[0] } }";
    let gateway = Gateway::scripted(script, &[&engine], QUICK_CHECKS).await;
    let first = engine.streaming(gateway.streamed_chat()).await;
    let held = gateway.chat().spawn();
    gateway.queues(1).await;
    assert_eq!(demand(&gateway).await, 2.0);
    engine.page("/ready", 503, "");
    gateway.reaches(&["down"]).await;
    drop(first);
    eventually("only the held request is left", async || demand(&gateway).await == 1.0).await;
    engine.page("/ready", 200, "");
    held.await.unwrap().ok();
}

#[tokio::test]
async fn a_request_whose_workers_die_under_it_waits_for_one_to_return() {
    let lone = Engine::vllm().start().await;
    let (prefill, decode) = Engine::sglang().pair().await;
    for engines in [vec![&lone], vec![&decode, &prefill]] {
        let gateway = Gateway::before(&engines, "[health]\ninterval = '300ms'\n").await;
        engines[0].once(Act::Hang);
        let under_way = gateway.chat().spawn();
        engines[0].has_open(1).await;
        engines[0].die().await;
        let just_after = gateway.chat().spawn();
        gateway.queues(2).await;
        engines[0].revive();
        under_way.await.unwrap().ok();
        just_after.await.unwrap().ok();
    }
}

#[tokio::test]
async fn only_a_model_that_has_lost_its_last_worker_waits() {
    let (gone, other) = (Engine::vllm().start().await, Engine::vllm().models(&["other"]).start().await);
    let gateway = Gateway::before(&[&gone, &other], QUICK_CHECKS).await;
    gone.die().await;
    gateway.reaches(&["down", "up"]).await;
    let waiting = gateway.chat().spawn();
    gateway.queues(1).await;
    gateway.post(CHAT, with(chat("hi"), json!({"model": "other"}))).send().await.ok();
    gone.revive();
    waiting.await.unwrap().ok();
}

#[tokio::test]
async fn a_pool_scales_from_zero_only_if_it_is_told_to_wait() {
    let empty = "[pools.main]\nregistration = true\n";
    let gateway = Gateway::start(empty).await;
    assert!(gateway.metrics().await.contains("shunter_demand_requests{pool=\"main\"} 0\n"));
    gateway.chat().send().await.refused(503, "No worker is up");
    assert_eq!(gateway.metric("shunter_queue_wait_seconds_sum", &[]).await, 0.0);

    gateway.reconfigure(&format!("{empty}wait_for_worker = '100ms'\n")).await;
    gateway.chat().send().await.refused(503, "No worker is up");
    assert!(gateway.metric("shunter_queue_wait_seconds_sum", &[]).await > 0.0);

    gateway.reconfigure(&format!("{empty}wait_for_worker = '1h'\n")).await;
    let waiting = gateway.chat().spawn();
    gateway.queues(1).await;
    assert_eq!(demand(&gateway).await, 1.0);
    let engine = Engine::vllm().start().await;
    gateway.reconfigure(&(pool("main", "round_robin", &[&engine]) + "wait_for_worker = '1h'\n")).await;
    waiting.await.unwrap().ok();
}

#[tokio::test]
#[ignore = "takes over half a minute"]
async fn a_long_outage_fails_at_once() {
    let engine = Engine::vllm().start().await;
    let gateway = Gateway::before(&[&engine], QUICK_CHECKS).await;
    engine.die().await;
    gateway.reaches(&["down"]).await;
    let mut waiting = gateway.raw_chat(&["content-length: 2"]).await;
    waiting.send("{}").await;
    gateway.queues(1).await;
    tokio::time::timeout(2 * PATIENCE, waiting.socket.peek(&mut [0])).await.unwrap().unwrap();
    assert!(waiting.until("\r\n").await.contains("503"));
    gateway.settles().await;
    let waited = gateway.metric("shunter_queue_wait_seconds_sum", &[]).await;
    gateway.chat().send().await.refused(503, "No worker is up");
    assert_eq!(gateway.metric("shunter_queue_wait_seconds_sum", &[]).await, waited);
}
