//! The questions that requests set off: for a model that no worker lists, and of a worker that is suspect.

use crate::stub::{Response, Stub, compatible, respond};
use crate::support::*;

const LIST: &str = "GET /v1/models";

fn listing(models: Vec<String>) -> impl Fn(&str) -> Response {
    let cards = Vec::from_iter(models.iter().map(|id| json!({"id": id})));
    move |request| if request == LIST { respond(200, json!({"data": cards})) } else { compatible(request) }
}

fn ask_for(gateway: &Gateway, model: &str) -> Request {
    gateway.post(CHAT, with(chat("hi"), json!({"model": model})))
}

#[tokio::test]
async fn each_adapter_is_served_as_soon_as_it_is_loaded() {
    for has_second_pool in [false, true] {
        let (plain, tuned, other) =
            (Stub::start(compatible), Stub::start(compatible), Stub::start(listing(vec!["x".into()])));
        let main = pool_of("main", "round_robin", &[plain.entry(), tuned.entry()]);
        let second = if has_second_pool { pool_of("second", "round_robin", &[other.entry()]) } else { String::new() };
        let gateway = Gateway::start(&format!("{main}{second}{NO_CHECKS}")).await;
        let mut models = vec![MODEL.to_string()];
        for number in 0..6 {
            let adapter = format!("adapter-{number}");
            models.push(adapter.clone());
            tuned.set(listing(models.clone()));
            for reply in futures::future::join_all((0..3).map(|_| ask_for(&gateway, &adapter).send())).await {
                reply.ok();
            }
        }
        assert_eq!((plain.count("POST"), tuned.count("POST")), (0, 18));
    }
}

#[tokio::test]
async fn a_name_that_a_lone_pool_accepts_unlisted_is_asked_for_once() {
    let stub = Stub::start(compatible);
    let gateway = Gateway::start(&(pool_of("main", "round_robin", &[stub.entry()]) + NO_CHECKS)).await;
    let before = stub.count(LIST);
    for _ in 0..30 {
        ask_for(&gateway, "alias").send().await.ok();
    }
    assert_eq!(stub.count(LIST), before + 1);
}

#[tokio::test]
async fn invented_names_are_asked_for_at_a_bounded_rate() {
    let (a, b) = (Stub::start(compatible), Stub::start(listing(vec!["x".into()])));
    let pools = [pool_of("a", "round_robin", &[a.entry()]), pool_of("b", "round_robin", &[b.entry()])];
    let gateway = Gateway::start(&(pools.concat() + NO_CHECKS)).await;
    let started = std::time::Instant::now();
    for number in 0..60 {
        ask_for(&gateway, &format!("invented-{number}")).send().await.refused(404, "does not exist");
    }
    assert!((2..=6 + started.elapsed().as_secs() as usize).contains(&a.count(LIST)), "{}", a.count(LIST));
}

#[tokio::test]
async fn a_refused_request_has_its_worker_checked_at_once() {
    let stub = Stub::start(compatible);
    let gateway = Gateway::start(&(pool_of("main", "round_robin", &[stub.entry()]) + NO_CHECKS)).await;
    stub.set(|request| respond(if request == "GET /health" { 200 } else { 404 }, ""));
    gateway.chat().send().await;
    gateway.reaches(&["down"]).await;
}

#[tokio::test]
async fn refused_requests_set_off_checks_at_a_bounded_rate() {
    let stub =
        Stub::start(|request| if request.starts_with("POST") { respond(404, "{}") } else { compatible(request) });
    let gateway = Gateway::start(&(pool_of("main", "round_robin", &[stub.entry()]) + NO_CHECKS)).await;
    let started = std::time::Instant::now();
    for _ in 0..100 {
        assert_eq!(gateway.chat().send().await.status, 404);
    }
    assert!(stub.count(LIST) as f64 <= 6.0 + 2.0 * started.elapsed().as_secs_f64(), "{}", stub.count(LIST));
    assert_eq!(gateway.column("state").await, ["up"]);
}
