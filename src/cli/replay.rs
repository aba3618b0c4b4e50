use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;

use super::policy_spec::PolicySpec;
use super::simulation::{CANDIDATE_POLICY, Inputs, OWN_POLICY, Simulation};
use super::terminal::{inert, print, table};
use crate::policy::{BASELINES, Policy};
use crate::workbench::scenario::Scenario;
use crate::workbench::sessions::Sessions;
use crate::workbench::{Figures, PoolModel, Workload, parallel, plot, replay, users};

const PROGRESS_STEPS: u64 = 100;
const COLUMNS: [&str; 7] = ["TTFT mean", "p50", "p90", "p99", "total", "cache hits", "refused"];

#[derive(clap::Args)]
pub struct Options {
    /// A policy to compare, with any parameters after a colon: cache_aware:hold_above=4096,ageing=0.5. `config` and
    /// `candidate` are each pool's own [default: those, or else cache_aware and round_robin].
    #[arg(long, value_name = "NAME|FILE", num_args = 1..)]
    policy: Vec<PolicySpec>,
    /// Also compare the rules of llm-d, Dynamo, LMetric and sglang-router.
    #[arg(long)]
    baselines: bool,
    /// Play the trace this many times as fast.
    #[arg(long, value_name = "X,Y", value_delimiter = ',', default_value = "1")]
    rate: Vec<f64>,
    /// Have this many times the trace's users, each at the same pace.
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    traffic: f64,
    /// Play the trace's sessions in a closed loop, with this many going at once.
    #[arg(long, value_name = "N,M", value_delimiter = ',', conflicts_with_all = ["rate", "traffic", "plot"])]
    agents: Vec<NonZeroU16>,
    /// How long that loop runs. Its first quarter is not counted.
    #[arg(long, value_name = "N", default_value = "2400", requires = "agents")]
    seconds: NonZeroU32,
    /// The tokens with which every session of a file of sessions starts alike.
    #[arg(long, value_name = "N", default_value_t = Sessions::SHARED_TOKENS, requires = "agents")]
    shared_tokens: u32,
    /// Print a JSON line for each run instead of a table.
    #[arg(long)]
    json: bool,
    /// Draw latency against load. Given one rate, it tries five around that.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

pub fn run(mut options: Options) -> Result<()> {
    ensure!(options.rate.iter().all(|rate| (1e-3..=1e6).contains(rate)), "a rate is between 0.001 and 1000000");
    if let (&[rate], Some(_)) = (&options.rate[..], &options.plot) {
        // Rounded, or three quarters of 0.1 would be 0.07500000000000001.
        options.rate = [0.25, 0.5, 0.75, 1.0, 1.25].map(|factor| (factor * rate * 1e6).round() / 1e6).into();
    }
    options.rate.sort_by(f64::total_cmp);
    let simulation = options.inputs.load()?;
    simulation.check_traffic(options.traffic)?;
    simulation.notes.iter().for_each(|note| eprintln!("{}", inert(note)));

    let mut runs = Vec::new();
    for scenario in &simulation.scenarios {
        let play = if options.agents.is_empty() { open_loops } else { closed_loops };
        runs.extend(play(&options, &simulation, scenario)?);
    }
    if options.json {
        print(&runs.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?.join("\n"))?;
    } else {
        let fleet = if simulation.is_own_fleet { simulation.describe_fleet() + "\n\n" } else { String::new() };
        print(&inert(&(fleet + describe(&runs, !options.agents.is_empty()).as_str())))?;
    }
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::rates(&runs)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(error) = runs.iter().find_map(|run| run.last_script_error.as_ref()) {
        bail!("{error}\nThe script failed, so those figures are partly its fallback's.");
    }
    Ok(())
}

impl Options {
    /// Each with the name that it is shown under.
    fn policies(&self, simulation: &Simulation, pool: &PoolModel) -> Result<Vec<(String, Arc<Policy>)>> {
        let mut names = Vec::new();
        if self.policy.is_empty() {
            names.push(if simulation.is_own_fleet { OWN_POLICY } else { "cache_aware" });
            names.push(if pool.stated.candidate.is_some() { CANDIDATE_POLICY } else { "round_robin" });
        }
        if self.baselines {
            names.extend(BASELINES.iter().map(|baseline| baseline.name));
        }
        let named = names.into_iter().map(|name| name.parse().expect("a name with no parameters"));
        self.policy.iter().cloned().chain(named).map(|spec| simulation.policy(&spec, pool)).collect()
    }
}

fn open_loops(options: &Options, simulation: &Simulation, scenario: &Scenario) -> Result<Vec<Figures>> {
    ensure!(simulation.sessions.is_none(), "sessions have no times of arrival; say how many run with --agents");
    let multiplied = (options.traffic != 1.0).then(|| users::multiply(&scenario.arrivals, options.traffic));
    let arrivals = multiplied.as_ref().unwrap_or(&scenario.arrivals);
    let workloads = options.rate.iter().map(|rate| Workload::Open { arrivals, rate: *rate });
    run_all(options, simulation, &scenario.pool, &Vec::from_iter(workloads))
}

fn closed_loops(options: &Options, simulation: &Simulation, scenario: &Scenario) -> Result<Vec<Figures>> {
    let inputs = &options.inputs;
    let mut sessions = match &simulation.sessions {
        Some(text) => {
            let id_tokens = inputs.block_tokens.map_or(Sessions::ID_TOKENS, u32::from);
            Sessions::parse(&inputs.trace.display().to_string(), text, id_tokens, options.shared_tokens)?
        }
        None => Sessions::find(&scenario.arrivals),
    };
    sessions.turns_mut().for_each(|turn| turn.stream &= !inputs.no_stream);
    let turn = &|session, index| sessions.turn(session, index);
    let seconds = options.seconds.get().into();
    let workloads =
        options.agents.iter().map(|agents| Workload::Closed { clients: agents.get().into(), seconds, turn });
    run_all(options, simulation, &scenario.pool, &Vec::from_iter(workloads))
}

/// Each policy on each workload, in that order.
fn run_all(
    options: &Options,
    simulation: &Simulation,
    pool: &PoolModel,
    workloads: &[Workload],
) -> Result<Vec<Figures>> {
    let policies = options.policies(simulation, pool)?;
    let runs =
        Vec::from_iter(policies.iter().flat_map(|policy| workloads.iter().map(move |workload| (policy, *workload))));
    let bar = ProgressBar::new(runs.len() as u64 * PROGRESS_STEPS);
    let figures = parallel::map(&runs, |((name, policy), workload)| {
        let mut shown = 0;
        let progress = |now: f64| {
            let reached = ((now / workload.window().end * PROGRESS_STEPS as f64) as u64).min(PROGRESS_STEPS);
            bar.inc(reached - std::mem::replace(&mut shown, reached));
        };
        let figures = replay::run(*workload, pool, policy.clone(), &simulation.config, progress);
        Figures { policy: name.clone(), pool: simulation.is_own_fleet.then(|| pool.name.clone()), ..figures }
    });
    bar.finish_and_clear();
    Ok(figures)
}

fn describe(runs: &[Figures], is_closed: bool) -> String {
    let time = |seconds: f64, digits| if seconds.is_nan() { "-".into() } else { format!("{seconds:.digits$}") };
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let row = |run: &Figures| {
        let mut row = Vec::from_iter(run.pool.clone());
        row.extend([run.policy.clone(), run.rate.to_string()]);
        if is_closed {
            row.extend([format!("{:.2}", run.answers_per_s), percent(run.prompt_share)]);
        }
        row.push(time(run.ttft_mean, 3));
        row.extend([run.ttft_p50, run.ttft_p90, run.ttft_p99, run.total_mean].map(|seconds| time(seconds, 2)));
        row.extend([percent(run.hit_rate), run.errors.to_string()]);
        row
    };
    let names: &[_] = if runs[0].pool.is_some() { &["pool", "policy"] } else { &["policy"] };
    let load: &[_] = if is_closed { &["agents", "turns/s", "within 5 s"] } else { &["rate"] };
    let columns = [names, load, &COLUMNS].concat();
    let table = table(&columns, names.len()..columns.len(), runs.iter().map(row));
    let subject = if is_closed { "A closed loop".into() } else { format!("{} requests", Figures::requests_in(runs)) };
    format!("{subject}, in simulated seconds\n\n{table}")
}
