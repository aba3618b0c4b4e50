//! SGLang's load figures.

use serde_json::Value;

use crate::engine::pages::{Pages, ProbeError};
use crate::engine::readings::Readings;
use crate::fleet::{Description, Reading};

pub async fn read(pages: &impl Pages, description: &Description) -> Result<Readings, ProbeError> {
    let answer = pages.get("/v1/loads?include=core").await?.json();
    // That route came with 0.5.8.
    if answer.is_null() {
        let loads = pages.get("/get_load").await?.json();
        return Ok(each_rank(&loads, |load| early_reading(load, description.kv_tokens)));
    }
    let mut readings = each_rank(&answer["loads"], reading);
    // A listener stands for its own rank alone.
    if !description.listeners.is_empty() && readings.ranks.len() > 1 {
        readings.ranks.retain(|rank| Some(*rank) == description.dp_start_rank);
    }
    Ok(Readings {
        kv_tokens: answer["loads"][0]["max_total_num_tokens"].as_u64().filter(|tokens| *tokens > 0),
        started: answer["process_start_time"].as_f64(),
        ..readings
    })
}

fn each_rank(loads: &Value, read: impl Fn(&Value) -> Option<Reading>) -> Readings {
    let mut readings = Readings::default();
    for load in loads.as_array().into_iter().flatten() {
        let rank = load["dp_rank"].as_u64().unwrap_or(0) as u32;
        readings.ranks.insert(rank);
        if let Some(reading) = read(load) {
            readings.by_rank.insert(rank, reading);
        }
    }
    readings
}

fn reading(load: &Value) -> Option<Reading> {
    let number = |key| load[key].as_f64();
    let queued = number("num_waiting_reqs")?;
    // What arrives during a forward pass is in no queue until the pass ends.
    let unreceived_tokens = number("num_unreceived_uncached_tokens").unwrap_or(0.0);
    // Used tokens move with each chunk of a prefill and each page of an answer, and the two counters of later releases
    // with each step. `timestamp` would not do, since a scheduler that is stuck in its loop renews it.
    let counters =
        number("total_prefill_uncached_tokens").unwrap_or(0.0) + load["decode_moments"][0].as_f64().unwrap_or(0.0);
    Some(Reading {
        running: number("num_running_reqs").unwrap_or(0.0),
        waiting: queued + number("num_unreceived_reqs").unwrap_or(0.0),
        waiting_tokens: number("num_waiting_uncached_tokens").map(|tokens| tokens + unreceived_tokens),
        kv_usage: number("token_usage").unwrap_or(0.0),
        progress: number("num_used_tokens").map(|used| used + counters),
    })
}

/// One rank's entry in `/get_load`, whose counts of requests and tokens both include what waits.
fn early_reading(load: &Value, kv_tokens: Option<u64>) -> Option<Reading> {
    let waiting = load["num_waiting_reqs"].as_f64()?;
    let tokens = load["num_tokens"].as_f64()?;
    Some(Reading {
        running: (load["num_reqs"].as_f64()? - waiting).max(0.0),
        waiting,
        waiting_tokens: None,
        kv_usage: kv_tokens.map_or(0.0, |capacity| (tokens / capacity.max(1) as f64).min(1.0)),
        progress: Some(tokens),
    })
}
