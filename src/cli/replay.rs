use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::policy_spec::PolicySpec;
use super::terminal::{print, table};
use crate::config::{Config, Files};
use crate::policy::Policy;
use crate::workbench::sessions::Sessions;
use crate::workbench::{Arrival, Figures, Layout, Workload, plot, replay, trace};

/// Ten times the largest pool that one gateway can decide for.
const MAX_RANKS: u32 = 100_000;
const PROGRESS_STEPS: u64 = 100;
const COLUMNS: [&str; 7] = ["TTFT mean", "p50", "p90", "p99", "total", "cache hits", "refused"];

#[derive(clap::Args)]
pub struct Options {
    /// A Mooncake trace, one that the gateway recorded, or a file of sessions.
    trace: PathBuf,
    /// A policy to compare, with any parameters after a colon: cache_aware:hold_above=4096,ageing=0.5
    #[arg(long, value_name = "NAME|FILE", num_args = 1.., default_values = ["cache_aware", "round_robin"])]
    policy: Vec<PolicySpec>,
    /// Arrival rates, as multiples of the trace's.
    #[arg(long, value_name = "X,Y", value_delimiter = ',', default_value = "1")]
    rate: Vec<f64>,
    /// Play the trace's sessions in a closed loop, with this many going at once.
    #[arg(long, value_name = "N,M", value_delimiter = ',', conflicts_with_all = ["rate", "plot"])]
    agents: Vec<NonZeroU16>,
    /// How long that loop runs. Its first quarter is not counted.
    #[arg(long, value_name = "N", default_value = "2400", requires = "agents")]
    seconds: NonZeroU32,
    /// The tokens with which every session of a file of sessions starts alike.
    #[arg(long, value_name = "N", default_value_t = 12_288, requires = "agents")]
    shared_tokens: u32,
    /// Print a JSON line for each run instead of a table.
    #[arg(long)]
    json: bool,
    /// Draw latency against load. Given one rate, it tries five around that.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Tokens that each id stands for [default: 512 in a Mooncake trace, 64 in a file of sessions].
    #[arg(long, value_name = "N")]
    block_tokens: Option<NonZeroU32>,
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
    let load = |spec: &PolicySpec| Policy::load(&spec.name, &spec.params, &mut Files::default()).map(Arc::new);
    let policies = options.policy.iter().map(load).collect::<Result<Vec<_>, _>>()?;
    let text = Files::default().read(&options.trace)?;
    let runs = if options.agents.is_empty() { open_loops } else { closed_loops }(&options, &policies, &text)?;
    let lines = runs.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    print(&if options.json { lines.join("\n") } else { describe(&runs, !options.agents.is_empty()) })?;
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::svg(&runs)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(error) = runs.iter().find_map(|run| run.last_script_error.as_ref()) {
        bail!("{error}\nThe script failed, so those figures are partly its fallback's.");
    }
    Ok(())
}

impl Options {
    fn arrivals(&self, text: &str) -> Result<Vec<Arrival>> {
        Ok(trace::parse(&self.trace.display().to_string(), text, self.block_tokens.map_or(512, u32::from))?)
    }
}

fn open_loops(options: &Options, policies: &[Arc<Policy>], text: &str) -> Result<Vec<Figures>> {
    ensure!(!Sessions::is_their_format(text), "sessions have no times of arrival; say how many run with --agents");
    let mut arrivals = options.arrivals(text)?;
    arrivals.iter_mut().for_each(|arrival| arrival.stream &= !options.no_stream);
    let workloads = options.rate.iter().map(|rate| Workload::Open { arrivals: &arrivals, rate: *rate });
    Ok(run_all(options, policies, &Vec::from_iter(workloads)))
}

fn closed_loops(options: &Options, policies: &[Arc<Policy>], text: &str) -> Result<Vec<Figures>> {
    let mut sessions = if Sessions::is_their_format(text) {
        let id_tokens = options.block_tokens.map_or(64, u32::from);
        Sessions::parse(&options.trace.display().to_string(), text, id_tokens, options.shared_tokens)?
    } else {
        Sessions::find(&options.arrivals(text)?)
    };
    sessions.turns_mut().for_each(|turn| turn.stream &= !options.no_stream);
    let turn = &|session, index| sessions.turn(session, index);
    let seconds = options.seconds.get().into();
    let workloads =
        options.agents.iter().map(|agents| Workload::Closed { clients: agents.get().into(), seconds, turn });
    Ok(run_all(options, policies, &Vec::from_iter(workloads)))
}

/// Each policy on each workload, in that order, on every core.
fn run_all(options: &Options, policies: &[Arc<Policy>], workloads: &[Workload]) -> Vec<Figures> {
    let named = options.policy.iter().zip(policies);
    let runs = Vec::from_iter(named.flat_map(|policy| workloads.iter().map(move |workload| (policy, *workload))));
    let bar = ProgressBar::new(runs.len() as u64 * PROGRESS_STEPS);
    let (pending, finished) = (Mutex::new(runs.into_iter().enumerate()), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, ((spec, policy), workload))) = { pending.lock().next() } {
                    let mut shown = 0;
                    let progress = |now: f64| {
                        let reached =
                            ((now / workload.window().end * PROGRESS_STEPS as f64) as u64).min(PROGRESS_STEPS);
                        bar.inc(reached - std::mem::replace(&mut shown, reached));
                    };
                    let figures = replay::run(workload, &options.layout, policy.clone(), &Config::default(), progress);
                    finished.lock().insert(index, Figures { policy: spec.text.clone(), ..figures });
                }
            });
        }
    });
    bar.finish_and_clear();
    finished.into_inner().into_values().collect()
}

fn describe(runs: &[Figures], is_closed: bool) -> String {
    let time = |seconds: f64, digits| if seconds.is_nan() { "-".into() } else { format!("{seconds:.digits$}") };
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let row = |run: &Figures| {
        let mut row = vec![run.policy.clone(), run.rate.to_string()];
        if is_closed {
            row.extend([format!("{:.2}", run.answers_per_s), percent(run.prompt_share)]);
        }
        row.push(time(run.ttft_mean, 3));
        row.extend([run.ttft_p50, run.ttft_p90, run.ttft_p99, run.total_mean].map(|seconds| time(seconds, 2)));
        row.extend([percent(run.hit_rate), run.errors.to_string()]);
        row
    };
    let load: &[_] = if is_closed { &["agents", "turns/s", "within 5 s"] } else { &["rate"] };
    let columns = [&["policy"], load, &COLUMNS].concat();
    let table = table(&columns, 1..columns.len(), runs.iter().map(row));
    let subject = if is_closed { "A closed loop".into() } else { format!("{} requests", runs[0].requests) };
    format!("{subject}, in simulated seconds\n\n{table}")
}
