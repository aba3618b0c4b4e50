//! The engines' own load figures.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::fleet::Reading;

#[derive(Default)]
pub struct Readings {
    /// By the engine's own number for each rank. In order, they are its local ranks.
    pub by_rank: BTreeMap<u32, Reading>,
    /// What one rank's cache holds.
    pub kv_tokens: Option<u64>,
    /// Changes when the engine restarts.
    pub started: Option<f64>,
}

/// From `/v1/loads`.
pub fn sglang(answer: &Value) -> Readings {
    let loads = answer["loads"].as_array().map_or(&[][..], Vec::as_slice);
    let reading = |load: &Value| {
        let number = |key| load[key].as_f64();
        let reading = Reading {
            running: number("num_running_reqs").unwrap_or(0.0),
            waiting: number("num_waiting_reqs").unwrap_or(0.0),
            waiting_tokens: number("num_waiting_uncached_tokens"),
            kv_usage: number("token_usage").unwrap_or(0.0),
        };
        (load["dp_rank"].as_u64().unwrap_or(0) as u32, reading)
    };
    Readings {
        by_rank: loads.iter().map(reading).collect(),
        kv_tokens: answer["loads"][0]["max_total_num_tokens"].as_u64().filter(|tokens| *tokens > 0),
        started: answer["process_start_time"].as_f64(),
    }
}

/// From `/metrics`.
pub fn vllm(metrics: &str) -> Readings {
    let mut readings = Readings::default();
    for line in metrics.lines().filter_map(|line| line.strip_prefix("vllm:")) {
        let Some((name, rest)) = line.split_once('{').filter(|(name, _)| !name.ends_with("_bucket")) else { continue };
        let Some((labels, value)) = rest.rsplit_once('}') else { continue };
        let label = |wanted: &str| {
            let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            pairs
                .filter(|(name, _)| name.trim() == wanted)
                .find_map(|(_, value)| value.trim_matches('"').parse::<u32>().ok())
        };
        let value = value.split_whitespace().next().and_then(|value| value.parse::<f64>().ok());
        let value = value.filter(|value| value.is_finite()).unwrap_or(0.0);
        let set: fn(&mut Reading, f64) = match name {
            "num_requests_running" => |reading, value| reading.running = value,
            "num_requests_waiting" => |reading, value| reading.waiting = value,
            "kv_cache_usage_perc" => |reading, value| reading.kv_usage = value,
            "cache_config_info" => {
                let tokens = label("num_gpu_blocks").zip(label("block_size"));
                readings.kv_tokens =
                    tokens.map(|(blocks, size)| u64::from(blocks) * u64::from(size)).filter(|n| *n > 0);
                continue;
            }
            _ => continue,
        };
        set(readings.by_rank.entry(label("engine").unwrap_or(0)).or_default(), value);
    }
    readings
}
