//! vLLM's load figures, which are Prometheus metrics.

use std::collections::BTreeMap;

use crate::engine::pages::{Pages, ProbeError};
use crate::engine::readings::Readings;
use crate::fleet::Reading;

/// The text of the metrics, which is empty if the worker has none.
pub async fn fetch(pages: &impl Pages) -> Result<String, ProbeError> {
    let page = pages.get("/metrics").await?;
    Ok(if page.status.is_success() { String::from_utf8_lossy(&page.body).into() } else { String::new() })
}

/// Fails if the engine is asleep, in which state it passes its health check and keeps requests waiting.
pub fn read(metrics: &str) -> Result<Readings, ProbeError> {
    let mut states =
        metrics.lines().filter(|line| line.starts_with("vllm:engine_sleep_state{")).filter_map(Sample::parse);
    if states.any(|state| state.label("sleep_state") == Some("awake") && state.value == 0.0) {
        return Err(ProbeError::NotReady("it is asleep".into()));
    }
    Ok(parse(metrics))
}

pub fn parse(metrics: &str) -> Readings {
    let mut ranks = BTreeMap::<u32, RankFigures>::new();
    let mut cache_config = None;
    for sample in metrics.lines().filter_map(Sample::parse) {
        let record: fn(&mut RankFigures, f64) = match sample.name {
            "num_requests_running" => |rank, value| rank.running = Some(value),
            "num_requests_waiting" => |rank, value| rank.waiting = Some(value),
            "kv_cache_usage_perc" => |rank, value| rank.kv_usage = value,
            "prompt_tokens_total" | "generation_tokens_total" => |rank, value| *rank.tokens.get_or_insert(0.0) += value,
            "cache_config_info" => {
                // Some releases leave out a rank's other gauges until its first step.
                if let Some(rank) = sample.number("engine") {
                    ranks.entry(rank).or_default();
                }
                cache_config = Some(sample);
                continue;
            }
            _ => continue,
        };
        record(ranks.entry(sample.number("engine").unwrap_or(0)).or_default(), sample.value);
    }
    Readings {
        ranks: ranks.keys().copied().collect(),
        by_rank: ranks.iter().filter_map(|(rank, figures)| Some((*rank, figures.reading()?))).collect(),
        kv_tokens: cache_config.and_then(|config| kv_tokens(config, ranks.len())).filter(|tokens| *tokens > 0),
        started: metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")?.parse().ok()),
    }
}

/// The tokens that one rank's cache holds. Blocks are counted for all ranks together.
fn kv_tokens(config: Sample, ranks: usize) -> Option<u64> {
    let number = |label| config.number(label).map(u64::from);
    number("kv_cache_size_tokens")
        .or_else(|| (number("num_gpu_blocks")? * number("block_size")?).checked_div(ranks as u64))
}

#[derive(Default)]
struct RankFigures {
    running: Option<f64>,
    waiting: Option<f64>,
    kv_usage: f64,
    /// Prompt tokens and generated tokens, since the start.
    tokens: Option<f64>,
}

impl RankFigures {
    fn reading(&self) -> Option<Reading> {
        Some(Reading {
            running: self.running?,
            waiting: self.waiting?,
            waiting_tokens: None,
            kv_usage: self.kv_usage,
            // A prompt is counted only once it is prefilled. Until then, each chunk of it shows in the cache's use.
            progress: self.tokens.map(|tokens| tokens + self.kv_usage),
        })
    }
}

/// One line of vLLM's own metrics.
#[derive(Clone, Copy)]
struct Sample<'a> {
    name: &'a str,
    labels: &'a str,
    value: f64,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.strip_prefix("vllm:")?.split_once('{')?;
        let (labels, value) = rest.rsplit_once('}')?;
        let value = value.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { name, labels, value })
    }

    fn label(&self, wanted: &str) -> Option<&'a str> {
        let mut pairs = self.labels.split(',').filter_map(|pair| pair.split_once('='));
        Some(pairs.find(|(name, _)| name.trim() == wanted)?.1.trim_matches('"'))
    }

    fn number(&self, label: &str) -> Option<u32> {
        self.label(label)?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_size_is_one_ranks() {
        let kv_tokens = |labels: &str| {
            let rank = |rank| {
                format!("vllm:num_requests_running{{engine=\"{rank}\"}} 0\nvllm:cache_config_info{{{labels}}} 1\n")
            };
            parse(&(0..4).map(rank).collect::<String>()).kv_tokens
        };
        assert_eq!(kv_tokens(r#"block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="400""#), Some(1600));
        assert_eq!(kv_tokens(r#"block_size="16",kv_cache_size_tokens="900",num_gpu_blocks="400""#), Some(900));
        assert_eq!(kv_tokens(r#"block_size="16",num_gpu_blocks="None""#), None);
    }

    fn gauges(rank: u32, kv_usage: f64, generated: u32) -> String {
        let figures = [
            ("num_requests_running", 1.0),
            ("num_requests_waiting", 0.0),
            ("kv_cache_usage_perc", kv_usage),
            ("prompt_tokens_total", 5e9),
            ("generation_tokens_total", generated.into()),
        ];
        figures.map(|(name, value)| format!("vllm:{name}{{engine=\"{rank}\",model_name=\"m\"}} {value}\n")).concat()
    }

    #[test]
    fn progress_moves_with_a_ranks_own_work() {
        let progress = |text: String| parse(&text).by_rank[&0].progress.unwrap();
        let before = progress(gauges(0, 0.25, 7) + gauges(1, 0.5, 7).as_str());
        assert_eq!(progress(gauges(0, 0.25, 7) + gauges(1, 0.6, 9).as_str()), before);
        assert_ne!(progress(gauges(0, 0.251, 7)), before);
        assert_ne!(progress(gauges(0, 0.25, 8)), before);
    }

    #[test]
    fn a_rank_that_does_not_tell_its_queue_has_no_reading() {
        for waiting in ["", "vllm:num_requests_waiting{engine=\"0\"} NaN\n"] {
            let text = format!("vllm:num_requests_running{{engine=\"0\"}} 3\n{waiting}{}", gauges(1, 0.5, 7));
            let readings = parse(&text).by_local_rank(2);
            assert!(readings[0].is_none() && readings[1].is_some());
        }
    }
}
