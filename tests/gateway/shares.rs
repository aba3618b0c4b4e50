//! A full fleet divided between tenants, and between one tenant's interactive and batch traffic.
//!
//! A gateway that cannot keep up with an engine gives up shares before it leaves that engine idle. So the tests that run
//! on the real clock under the default policy are ignored unless asked for, and `tests/properties` has them on a simulated one.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::sleep;

use crate::support::*;

/// An engine that runs so many requests, and prefills one at a time, first come, first served.
#[derive(Clone, Copy)]
struct Hardware {
    slots: usize,
    prefill_per_ms: u64,
}

const FEW_SLOTS: Hardware = Hardware { slots: 6, prefill_per_ms: 1000 };
const SLOW_PREFILL: Hardware = Hardware { slots: 1000, prefill_per_ms: 10 };
const MS_PER_OUTPUT_TOKEN: u64 = 20;
/// The length of an answer that has no limit.
const USUAL_OUTPUT: u64 = 11;
const CLIENTS_EACH: usize = 12;

/// What one tenant asks for, again and again.
#[derive(Clone, Copy)]
struct Demand {
    share: u32,
    prompt_tokens: u64,
    max_tokens: Option<u64>,
    stream: bool,
}

const SHORT: Demand = Demand { share: 1, prompt_tokens: 10, max_tokens: None, stream: false };

/// Answers the engine's requests for ever, and keeps its load page true.
async fn operate(engine: &Engine, hardware: Hardware) {
    engine.always(Act::Step);
    let (slots, prefiller, counts) = (Semaphore::new(hardware.slots), Mutex::new(()), Cell::new((0, 0)));
    let count = |running: i32, waiting: i32| {
        counts.set((counts.get().0 + running, counts.get().1 + waiting));
        let load = json!({"dp_rank": 0, "num_running_reqs": counts.get().0, "num_waiting_reqs": counts.get().1, "token_usage": 0.1});
        engine.page("/v1/loads", 200, json!({"loads": [load]}));
    };
    let answer = async |mut call: Call| {
        let body = call.request.json.clone();
        let prompt = body["messages"][0]["content"].as_str().unwrap().len() as u64 / 4;
        let output = body["max_tokens"].as_u64().unwrap_or(USUAL_OUTPUT);
        count(0, 1);
        let _slot = slots.acquire().await.unwrap();
        {
            let _turn = prefiller.lock().await;
            count(1, -1);
            if prompt >= hardware.prefill_per_ms {
                sleep(Duration::from_millis(prompt / hardware.prefill_per_ms)).await;
            }
        }
        let usage = json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}});
        if body["stream"] == true {
            call.begin().await;
            call.event(json!({"choices": [{"delta": {"content": "word"}}]})).await;
        }
        sleep(Duration::from_millis(MS_PER_OUTPUT_TOKEN * output)).await;
        count(-1, 0);
        if body["stream"] == true {
            call.event(usage).await;
            call.finish().await;
        } else {
            call.reply(200, "application/json", &usage.to_string()).await;
        }
    };
    futures::stream::repeat(()).then(|()| engine.call()).for_each_concurrent(None, answer).await;
}

/// Each tenant's percentage of `total` tokens, counted after the first `total / 2`.
async fn percentages(policy: &str, pool_keys: &str, hardware: Hardware, demands: &[Demand], total: u64) -> Vec<f64> {
    let engine = Engine::sglang().start().await;
    let mut config = pool("main", policy, &[&engine]) + pool_keys + "\n[health]\ninterval = '250ms'\n";
    for (number, demand) in demands.iter().enumerate() {
        config += &format!("[tenants.t{number}]\nkeys = 'k{number}'\nshare = {}\n", demand.share);
    }
    let gateway = Gateway::start(&config).await;
    let (all, counted) = (Cell::new(0), RefCell::new(vec![0; demands.len()]));
    let client = async |number: usize| {
        let Demand { prompt_tokens, max_tokens, stream, .. } = demands[number];
        while all.get() < total + total / 2 {
            let text = format!("{:016x}{}", fastrand::u64(..), "word".repeat(prompt_tokens as usize - 4));
            let body = with(chat(&text), json!({"max_tokens": max_tokens, "stream": stream}));
            gateway.post(CHAT, body).key(&format!("k{number}")).send().await.ok();
            let tokens = prompt_tokens + max_tokens.unwrap_or(USUAL_OUTPUT);
            if (total / 2..total + total / 2).contains(&all.replace(all.get() + tokens)) {
                counted.borrow_mut()[number] += tokens;
            }
        }
    };
    let clients = (0..CLIENTS_EACH * demands.len()).map(|index| client(index % demands.len()));
    tokio::select! {
        () = operate(&engine, hardware) => unreachable!(),
        _ = futures::future::join_all(clients) => {}
    }
    let counted = counted.into_inner();
    counted.iter().map(|tokens| 100.0 * *tokens as f64 / counted.iter().sum::<u64>() as f64).collect()
}

#[track_caller]
fn assert_near(got: &[f64], expected: &[f64]) {
    println!("{got:.1?} for {expected:.1?}");
    assert!(
        got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= 3.0),
        "{got:.1?}, not {expected:?}"
    );
}

#[tokio::test]
#[ignore = "needs a quiet machine"]
async fn a_fleet_short_of_slots_is_divided_by_real_tokens() {
    let long = Demand { prompt_tokens: 30, max_tokens: Some(40), stream: true, ..SHORT };
    let demands = [Demand { share: 3, ..SHORT }, long];
    assert_near(&percentages("cache_aware", "", FEW_SLOTS, &demands, 6000).await, &[75.0, 25.0]);
}

async fn divides_prefill(stream: bool) {
    let small = Demand { share: 2, prompt_tokens: 300, max_tokens: Some(4), stream };
    let large = Demand { share: 1, prompt_tokens: 700, max_tokens: None, stream };
    assert_near(&percentages("cache_aware", "", SLOW_PREFILL, &[small, large], 80_000).await, &[66.7, 33.3]);
}

#[tokio::test]
#[ignore = "needs a quiet machine"]
async fn a_fleet_short_of_prefill_is_divided_between_streams() {
    divides_prefill(true).await;
}

#[tokio::test]
#[ignore = "needs a quiet machine"]
async fn a_fleet_short_of_prefill_is_divided_between_whole_answers() {
    divides_prefill(false).await;
}

#[tokio::test]
async fn fair_share_divides_by_its_own_parameters() {
    let params = "params = { shares = { t0 = 3, t1 = 2 }, max_inflight = 5 }";
    assert_near(&percentages("fair_share", params, FEW_SLOTS, &[SHORT; 3], 4000).await, &[50.0, 33.3, 16.7]);
}

#[tokio::test]
#[ignore = "needs a quiet machine"]
async fn a_tenants_interactive_requests_pass_its_batch_under_the_default() {
    let engine = Engine::sglang().start().await;
    let config = pool("main", "cache_aware", &[&engine]);
    let hook = "[hooks]\non_request = 'batch_traffic'\n[tenants.team]\nkeys = 'k'\n";
    let gateway = Gateway::start(&(config + QUICK_CHECKS + hook)).await;
    let ask = |model: String| gateway.post(CHAT, with(chat("hi"), json!({"model": model}))).key("k").send();
    let batch_answers = Cell::new(0);
    let batch = futures::future::join_all((0..60).map(async |_| {
        loop {
            ask(format!("{MODEL}:batch")).await.ok();
            batch_answers.set(batch_answers.get() + 1);
        }
    }));
    let interactive = async {
        eventually("the batch waits here", async || gateway.metric("shunter_queued_requests", &[]).await >= 50.0).await;
        let before = batch_answers.get();
        ask(MODEL.into()).await.ok();
        batch_answers.get() - before
    };
    tokio::select! {
        () = operate(&engine, Hardware { slots: 2, ..FEW_SLOTS }) => unreachable!(),
        _ = batch => unreachable!(),
        ahead = interactive => assert!(ahead < 25, "{ahead} of 60 batch requests went first"),
    }
}
