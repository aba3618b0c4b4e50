//! Sends a workload's requests to a router, and times the answers in simulated seconds.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::Method;
use serde_json::Value;
use shunter::clock::Seconds;
use shunter::control::ControlRequest;
use shunter::request::{BYTES_PER_TOKEN, Prompt};
use shunter::upstream::{Dialer, Endpoint};
use shunter::workbench::live::MODEL;
use shunter::workbench::{Answered, Arrival, Tally, Workload};
use tokio::time::{Instant, sleep_until};

const DIALER: Dialer = Dialer::new(Duration::from_secs(5));

struct Clients {
    router: Arc<Endpoint>,
    started: Instant,
    speedup: f64,
    tally: RefCell<Tally>,
    sent: Cell<usize>,
}

/// Gives the tally, and the number of requests that were sent.
pub async fn play(workload: Workload<'_>, router: SocketAddr, speedup: f64) -> (Tally, usize) {
    let clients = &Clients {
        router: Endpoint::new(router.into()),
        started: Instant::now(),
        speedup,
        tally: Tally::new(workload).into(),
        sent: Cell::default(),
    };
    match workload {
        Workload::Open { arrivals, rate } => {
            let requests = arrivals.iter().map(async |arrival| clients.send(arrival, arrival.at / rate).await);
            FuturesUnordered::from_iter(requests).count().await;
        }
        Workload::Closed { clients: agents, seconds, turn } => {
            let begun = Cell::new(0);
            let agent = async |number: usize| {
                let mut after = seconds / 8.0 * number as f64 / agents as f64;
                loop {
                    let session = begun.replace(begun.get() + 1);
                    for arrival in (0..).map_while(|index| turn(session, index)) {
                        if after + arrival.at >= seconds {
                            return;
                        }
                        clients.send(&arrival, after + arrival.at).await;
                        after = clients.now();
                    }
                }
            };
            FuturesUnordered::from_iter((0..agents).map(agent)).count().await;
        }
    }
    (clients.tally.take(), clients.sent.get())
}

/// Whether the router answers a short request yet.
pub async fn is_serving(router: SocketAddr) -> bool {
    let body = body(&Arrival::new(0.0, Prompt { tokens: 1, blocks: Vec::new() }, 1));
    exchange(&Endpoint::new(router.into()), body).await.is_ok()
}

impl Clients {
    fn now(&self) -> Seconds {
        self.simulated(Instant::now())
    }

    fn simulated(&self, time: Instant) -> Seconds {
        (time - self.started).as_secs_f64() * self.speedup
    }

    async fn send(&self, arrival: &Arrival, at: Seconds) {
        sleep_until(self.started + Duration::from_secs_f64(at / self.speedup)).await;
        let body = body(arrival);
        let sent = self.now();
        self.sent.update(|count| count + 1);
        let answer = exchange(&self.router, body).await.ok();
        let answered = answer.map(|(first, cached)| Answered { arrival, first_token: self.simulated(first), cached });
        self.tally.borrow_mut().count(sent, self.now(), answered);
    }
}

/// Gives the time of the first token, and the prompt's cached tokens.
async fn exchange(router: &Arc<Endpoint>, body: Vec<u8>) -> Result<(Instant, u32)> {
    let mut reply = ControlRequest::new(Method::POST, "/v1/completions").body(&body).send(router, &DIALER).await?;
    drop(body);
    ensure!(reply.status.is_success());
    let mut stream = Vec::new();
    // A comment that keeps the connection alive is no token.
    while !stream.contains(&b'{') {
        let chunk = reply.next().await?;
        ensure!(!chunk.is_empty());
        stream.extend(chunk);
    }
    let first_token = Instant::now();
    stream.extend(reply.collect(usize::MAX).await?);
    let last =
        str::from_utf8(&stream)?.lines().rev().find_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    let cached = last.and_then(|event| event.pointer("/usage/prompt_tokens_details/cached_tokens")?.as_u64());
    Ok((first_token, cached.context("the answer was cut")? as u32))
}

/// A streamed completion. A trace has no text, so each block of the prompt is made up from its hash.
fn body(Arrival { prompt, output, .. }: &Arrival) -> Vec<u8> {
    const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz      ";
    let mut body = format!(r#"{{"model":"{MODEL}","stream":true,"max_tokens":{output},"prompt":""#).into_bytes();
    let start = body.len();
    let blocks = prompt.blocks.iter().map(|block| (block.hash, block.end));
    for (seed, end) in blocks.chain([(fastrand::u64(..), prompt.tokens)]) {
        let filled = body.len();
        body.resize(start + end as usize * BYTES_PER_TOKEN, 0);
        fastrand::Rng::with_seed(seed).fill(&mut body[filled..]);
    }
    for byte in &mut body[start..] {
        *byte = ALPHABET[usize::from(*byte % 32)];
    }
    body.extend(b"\"}");
    body
}
