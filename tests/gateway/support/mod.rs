//! What the tests share: the gateway as a process, fake engines, and clients.
//!
//! ```ignore
//! let engine = Engine::sglang().ranks(2).start().await;
//! let gateway = Gateway::start(&pool("main", "round_robin", &[&engine])).await;
//! let reply = gateway.post(CHAT, chat("hi")).header("x-data-parallel-rank", 1).send().await;
//! assert_eq!((reply.status, engine.last().rank), (200, Some(1)));
//! ```

mod browser;
mod call;
mod client;
mod dialect;
mod engine;
mod gateway;
mod raw;
mod server;

use std::time::{Duration, Instant};

pub use serde_json::{Value, json};

pub use browser::Browser;
pub use call::{Call, Received};
pub use client::{Reply, Request, Stream};
pub use engine::{Act, Engine, MODEL};
pub use gateway::{Folder, Gateway, Run, pool, pool_of};
pub use raw::Raw;
pub use server::Server;

pub const CHAT: &str = "/v1/chat/completions";

pub const RANK: &str = "x-data-parallel-rank";
pub const ACCESS_LOG: &str = "[telemetry]\naccess_log = 'logs/access'\n";
pub const QUICK_CHECKS: &str = "[health]\ninterval = '50ms'\n";
/// After the first, only a failed connection sets off a check.
pub const NO_CHECKS: &str = "[health]\ninterval = '1h'\n";

/// Far longer than anything takes, so that a loaded machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn chat(text: &str) -> Value {
    json!({"model": MODEL, "messages": [{"role": "user", "content": text}]})
}

pub fn streamed_chat(text: &str) -> Value {
    with(chat(text), json!({"stream": true}))
}

/// `object` with `fields` set.
pub fn with(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

/// Polls until `holds`, and panics with `what` if it never does.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(100))).await;
    }
}

/// Awaits `future`, and panics with `what` if it never ends.
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
