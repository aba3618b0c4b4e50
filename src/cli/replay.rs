use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::terminal::{print, table};
use crate::config::{Config, Files};
use crate::policy::Policy;
use crate::workbench::{Arrival, Figures, Layout, Workload, plot, replay, trace};

/// Ten times the largest pool that one gateway can decide for.
const MAX_RANKS: u32 = 100_000;
const COLUMNS: [&str; 9] = ["policy", "rate", "TTFT mean", "p50", "p90", "p99", "total", "cache hits", "refused"];

#[derive(clap::Args)]
pub struct Options {
    /// A Mooncake trace, or one that the gateway recorded.
    trace: PathBuf,
    /// A policy to compare, with any parameters after a colon: cache_aware:hold_above=4096,ageing=0.5
    #[arg(long, value_name = "NAME|FILE", num_args = 1.., default_values = ["cache_aware", "round_robin"])]
    policy: Vec<String>,
    /// Arrival rates, as multiples of the trace's.
    #[arg(long, value_name = "X,Y", value_delimiter = ',', default_value = "1")]
    rate: Vec<f64>,
    /// Print a JSON line for each run instead of a table.
    #[arg(long)]
    json: bool,
    /// Draw latency against load. Given one rate, it tries five around that.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Tokens that each of a Mooncake trace's ids stands for.
    #[arg(long, value_name = "N", default_value = "512")]
    block_tokens: NonZeroU32,
    /// Take every request as not streamed, so that the gateway sees no first token.
    #[arg(long)]
    no_stream: bool,
    #[command(flatten, next_help_heading = "The simulated fleet")]
    layout: Layout,
}

pub fn run(mut options: Options) -> Result<()> {
    ensure!(options.rate.iter().all(|rate| (1e-3..=1e6).contains(rate)), "a rate is between 0.001 and 1000000");
    let Layout { workers, dp, prefill, .. } = options.layout;
    ensure!(prefill < workers.get(), "--prefill leaves none of the --workers to decode");
    ensure!(u32::from(workers.get()) * u32::from(dp.get()) <= MAX_RANKS, "--workers times --dp is over {MAX_RANKS}");
    if let (&[rate], Some(_)) = (&options.rate[..], &options.plot) {
        // Rounded, or three quarters of 0.1 would be 0.07500000000000001.
        options.rate = [0.25, 0.5, 0.75, 1.0, 1.25].map(|factor| (factor * rate * 1e6).round() / 1e6).into();
    }
    options.rate.sort_by(f64::total_cmp);
    let policies = options.policy.iter().map(|spec| load(spec)).collect::<Result<Vec<_>>>()?;
    let text = Files::default().read(&options.trace)?;
    let mut arrivals = trace::parse(&options.trace.display().to_string(), &text, options.block_tokens.get())?;
    arrivals.iter_mut().for_each(|arrival| arrival.stream &= !options.no_stream);

    let runs = run_all(&options, &policies, &arrivals);
    let lines = runs.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    print(&if options.json { lines.join("\n") } else { describe(&runs) })?;
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::svg(&runs)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(error) = runs.iter().find_map(|run| run.last_script_error.as_ref()) {
        bail!("{error}\nThe script failed, so those figures are partly its fallback's.");
    }
    Ok(())
}

/// Each policy at each rate, in that order, on every core.
fn run_all(options: &Options, policies: &[Arc<Policy>], arrivals: &[Arrival]) -> Vec<Figures> {
    let named = options.policy.iter().zip(policies);
    let runs = Vec::from_iter(named.flat_map(|policy| options.rate.iter().map(move |rate| (policy, *rate))));
    let bar = ProgressBar::new((runs.len() * arrivals.len()) as u64);
    let (pending, finished) = (Mutex::new(runs.into_iter().enumerate()), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, ((spec, policy), rate))) = { pending.lock().next() } {
                    let figures = replay::run(
                        Workload::Open { arrivals, rate },
                        &options.layout,
                        policy.clone(),
                        &Config::default(),
                        |_| bar.inc(1),
                    );
                    finished.lock().insert(index, Figures { policy: spec.clone(), ..figures });
                }
            });
        }
    });
    bar.finish_and_clear();
    finished.into_inner().into_values().collect()
}

fn load(spec: &str) -> Result<Arc<Policy>> {
    let (name, params) = spec.rsplit_once(':').filter(|(_, params)| params.contains('=')).unwrap_or((spec, ""));
    let param = |pair: &str| {
        let (key, value) = pair.split_once('=').with_context(|| format!("`{pair}` is not name=value"))?;
        Ok((key.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
    };
    let params = params.split_terminator(',').map(param).collect::<Result<_>>()?;
    Ok(Policy::load(name, &params, &mut Files::default())?.into())
}

fn describe(runs: &[Figures]) -> String {
    let time = |seconds: f64, digits| if seconds.is_nan() { "-".into() } else { format!("{seconds:.digits$}") };
    let row = |run: &Figures| {
        let mut row = vec![run.policy.clone(), run.rate.to_string(), time(run.ttft_mean, 3)];
        row.extend([run.ttft_p50, run.ttft_p90, run.ttft_p99, run.total_mean].map(|seconds| time(seconds, 2)));
        row.extend([format!("{:.1}%", 100.0 * run.hit_rate), run.errors.to_string()]);
        row
    };
    let table = table(&COLUMNS, 1..COLUMNS.len(), runs.iter().map(row));
    format!("{} requests, in simulated seconds\n\n{table}", runs[0].requests)
}
