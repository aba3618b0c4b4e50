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
    /// When the process that answered was started.
    pub started: Option<f64>,
}

/// From `/v1/loads`.
pub fn sglang(answer: &Value) -> Readings {
    let loads = answer["loads"].as_array().map_or(&[][..], Vec::as_slice);
    let reading = |load: &Value| {
        let number = |key| load[key].as_f64();
        let reading = Reading {
            running: number("num_running_reqs").unwrap_or(0.0),
            // What arrives during a forward pass is in no queue until the pass ends.
            waiting: number("num_waiting_reqs").unwrap_or(0.0) + number("num_unreceived_reqs").unwrap_or(0.0),
            waiting_tokens: number("num_waiting_uncached_tokens")
                .map(|tokens| tokens + number("num_unreceived_uncached_tokens").unwrap_or(0.0)),
            kv_usage: number("token_usage").unwrap_or(0.0),
            progress: number("num_used_tokens"),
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
    let started = metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")?.parse().ok());
    let (mut readings, mut tokens_of_all_ranks) = (Readings { started, ..Readings::default() }, None);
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
                readings.kv_tokens = label("kv_cache_size_tokens").map(u64::from);
                let blocks = label("num_gpu_blocks").zip(label("block_size"));
                tokens_of_all_ranks = blocks.map(|(blocks, size)| u64::from(blocks) * u64::from(size));
                continue;
            }
            _ => continue,
        };
        set(readings.by_rank.entry(label("engine").unwrap_or(0)).or_default(), value);
    }
    let share = tokens_of_all_ranks.and_then(|tokens| tokens.checked_div(readings.by_rank.len() as u64));
    Readings { kv_tokens: readings.kv_tokens.or(share).filter(|tokens| *tokens > 0), ..readings }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vllm_cache_size_is_one_ranks() {
        let kv_tokens = |labels: &str| {
            let rank = |rank| {
                format!("vllm:num_requests_running{{engine=\"{rank}\"}} 0\nvllm:cache_config_info{{{labels}}} 1\n")
            };
            vllm(&(0..4).map(rank).collect::<String>()).kv_tokens
        };
        assert_eq!(kv_tokens(r#"block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="400""#), Some(1600));
        assert_eq!(kv_tokens(r#"block_size="16",kv_cache_size_tokens="900",num_gpu_blocks="400""#), Some(900));
        assert_eq!(kv_tokens(r#"block_size="16",num_gpu_blocks="None""#), None);
    }
}
