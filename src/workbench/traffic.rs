//! Made-up users for the demo, each of whom holds one conversation after another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::live::MODEL;
use crate::config::WorkerUrl;
use crate::upstream::{Dialer, Endpoint};

const USERS: usize = 120;
const SYSTEM_PROMPTS: u64 = 3;

/// Starts the users on the current runtime.
pub fn start(gateway: WorkerUrl) {
    let dialer = Dialer::new(Duration::from_secs(5));
    let endpoint = Endpoint::new(gateway);
    for _ in 0..USERS {
        let (endpoint, dialer) = (endpoint.clone(), dialer.clone());
        tokio::spawn(async move {
            loop {
                // One that is refused, as by the script being edited, starts another.
                _ = converse(&endpoint, &dialer).await;
            }
        });
    }
}

async fn converse(gateway: &Arc<Endpoint>, dialer: &Dialer) -> Result<()> {
    let session = fastrand::u32(..).to_string();
    let mut messages = vec![json!({"role": "system", "content": filler(fastrand::u64(..SYSTEM_PROMPTS), 6_000)})];
    for _ in 0..fastrand::u8(2..8) {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..8_000))).await;
        // Mostly short turns, and now and then a pasted document.
        let length = 200 << fastrand::u8(0..9);
        messages.push(json!({"role": "user", "content": filler(fastrand::u64(..), length)}));
        let max_tokens = fastrand::u32(20..200);
        let body = json!({"model": MODEL, "messages": messages, "stream": true, "max_tokens": max_tokens}).to_string();
        let headers = format!("x-session-id: {session}\r\ncontent-length: {}\r\n\r\n", body.len());
        let request = [&gateway.head("POST", "/v1/chat/completions"), headers.as_bytes(), body.as_bytes()];
        let mut reply = gateway.send(dialer, &request).await?;
        while !reply.next().await?.is_empty() {}
        anyhow::ensure!(reply.status.is_success());
    }
    Ok(())
}

fn filler(seed: u64, length: usize) -> String {
    let mut letters = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| letters.lowercase()).collect()
}
