//! The questions that requests set off: for a model that no worker lists, and of a worker that is suspect.
//! These call the control plane as the request path does.

// The tests through the binary use the rest of it.
#[allow(dead_code)]
#[path = "gateway/stub.rs"]
mod stub;

use std::sync::Arc;
use std::time::Instant;

use serde_json::json;
use shunter::control::{self, ConfigSource};
use tempfile::NamedTempFile;

use crate::stub::{Response, Stub, compatible, respond};
use crate::support::{MODEL, eventually};

/// What `stub` needs of the other tests' support.
mod support {
    use std::time::Duration;

    pub use serde_json::json;

    pub const MODEL: &str = "m";

    pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
        let poll = async {
            while !holds().await {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), poll)
            .await
            .unwrap_or_else(|_| panic!("gave up waiting until {what}"));
    }
}

const LIST: &str = "GET /v1/models";

fn listing(models: Vec<String>) -> impl Fn(&str) -> Response {
    let cards = Vec::from_iter(models.iter().map(|id| json!({"id": id})));
    move |request| if request == LIST { respond(200, json!({"data": cards})) } else { compatible(request) }
}

/// The control plane alone, with a pool for each of `stubs`.
async fn control_plane(stubs: &[&Stub]) -> (Arc<control::Gateway>, NamedTempFile) {
    let pool = |(number, stub): (usize, &&Stub)| format!("pools.p{number}.workers = [{}]\n", stub.entry());
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, stubs.iter().enumerate().map(pool).collect::<String>() + "health.interval = '1h'").unwrap();
    let source = ConfigSource { file: Some(file.path().into()), ..ConfigSource::default() };
    let (files, settings) = source.load(None);
    let (gateway, ..) = control::start(source, files, settings.unwrap(), ([127, 0, 0, 1], 0).into()).unwrap();
    gateway.probed().await;
    (gateway, file)
}

#[tokio::test]
async fn each_adapter_is_known_as_soon_as_it_is_loaded() {
    let (tuned, other) = (Stub::start(compatible), Stub::start(compatible));
    for stubs in [&[&tuned][..], &[&tuned, &other]] {
        tuned.set(compatible);
        let (gateway, _file) = control_plane(stubs).await;
        let mut models = vec![MODEL.to_string()];
        for number in 0..3 {
            let adapter = format!("adapter-{number}");
            models.push(adapter.clone());
            tuned.set(listing(models.clone()));
            let finds = async |_| {
                gateway.look_for_model(&adapter).await;
                gateway.snapshot.load().pools[0].models.contains_key(&adapter)
            };
            assert_eq!(futures::future::join_all((0..20).map(finds)).await, [true; 20]);
        }
    }
}

#[tokio::test]
async fn a_name_that_a_lone_pool_accepts_unlisted_is_asked_for_once() {
    let stub = Stub::start(compatible);
    let (gateway, _file) = control_plane(&[&stub]).await;
    for _ in 0..30 {
        gateway.look_for_model("alias").await;
    }
    assert_eq!(stub.count(LIST), 2);
}

#[tokio::test]
async fn invented_names_are_asked_for_at_a_bounded_rate() {
    let (a, b) = (Stub::start(compatible), Stub::start(compatible));
    let (gateway, _file) = control_plane(&[&a, &b]).await;
    let started = Instant::now();
    for number in 0..200 {
        gateway.look_for_model(&format!("invented-{number}")).await;
    }
    assert!((2..=6 + started.elapsed().as_secs() as usize).contains(&a.count(LIST)), "{}", a.count(LIST));
}

#[tokio::test]
async fn a_suspect_worker_is_checked_at_once_but_at_a_bounded_rate() {
    let stub = Stub::start(compatible);
    let (gateway, _file) = control_plane(&[&stub]).await;
    let worker = || gateway.snapshot.load().pools[0].pool.workers[0].clone();
    let started = Instant::now();
    eventually("the first few checks are used up", async || {
        worker().endpoint.suspect.notify_one();
        stub.count(LIST) > 6
    })
    .await;
    assert!(stub.count(LIST) as f64 <= 6.0 + 2.0 * started.elapsed().as_secs_f64());

    stub.set(|request| respond(if request == "GET /health" { 200 } else { 404 }, ""));
    worker().endpoint.suspect.notify_one();
    eventually("the other server is noticed", async || !worker().takes_work()).await;
}
