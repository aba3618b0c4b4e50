//! Sums up the simulator's own records of the requests that ended.

use std::ops::Range;

use aisimulate_core::replay::{PerRequestRecord, ReplayTerminalStatus};
use anyhow::{Result, ensure};

pub const HEADING: &str = "turns/s  within 5 s  TTFT mean     p50     p90     p99     max   total   hits  failed";

/// Times are in simulated seconds.
pub fn row(records: &[PerRequestRecord], window_ms: Option<Range<f64>>) -> Result<String> {
    let last_ms = records.iter().map(|record| record.terminal_time_ms).fold(0.0, f64::max);
    let Range { start, end } = window_ms.unwrap_or(0.0..last_ms);
    let ended = records.iter().filter(|record| (start..=end).contains(&record.terminal_time_ms));
    let (answered, failed): (Vec<_>, Vec<_>) =
        ended.partition(|record| record.terminal_status == ReplayTerminalStatus::Completed);
    let mut first_tokens = Vec::from_iter(answered.iter().filter_map(|record| Some(record.ttft_ms? / 1e3)));
    ensure!(!first_tokens.is_empty(), "no request was answered");
    first_tokens.sort_by(f64::total_cmp);

    let sum = |read: fn(&PerRequestRecord) -> f64| answered.iter().map(|record| read(record)).sum::<f64>();
    let count = answered.len() as f64;
    let rate = 1e3 * count / (end - start);
    let prompt = 100.0 * first_tokens.partition_point(|seconds| *seconds <= 5.0) as f64 / count;
    let mean = first_tokens.iter().sum::<f64>() / count;
    let [p50, p90, p99, max] = [50, 90, 99, 100].map(|percent| first_tokens[(first_tokens.len() - 1) * percent / 100]);
    let total = sum(|record| record.terminal_time_ms - record.arrival_time_ms) / 1e3 / count;
    let hits = 100.0 * sum(|record| record.reused_input_tokens as f64) / sum(|record| record.input_length as f64);
    Ok(format!(
        "{rate:7.2}{prompt:11.1}%{mean:11.3}{p50:8.2}{p90:8.2}{p99:8.2}{max:8.1}{total:8.2}{hits:6.1}%{:8}",
        failed.len()
    ))
}
