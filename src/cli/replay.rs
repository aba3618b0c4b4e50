use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use parking_lot::Mutex;

use crate::config::Files;
use crate::policy::Policy;
use crate::sim::replay::{self, Figures, Layout};
use crate::sim::{plot, trace};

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
    ensure!(options.layout.prefill < options.layout.workers.get(), "--prefill leaves none of the --workers to decode");
    if let (&[rate], Some(_)) = (&options.rate[..], &options.plot) {
        options.rate = [0.25, 0.5, 0.75, 1.0, 1.25].map(|factor| factor * rate).into();
    }
    options.rate.sort_by(f64::total_cmp);
    let policies = options.policy.iter().map(|spec| load(spec)).collect::<Result<Vec<_>>>()?;
    let text = Files::default().read(&options.trace)?;
    let mut arrivals = trace::parse(&options.trace.display().to_string(), &text, options.block_tokens.get())?;
    arrivals.iter_mut().for_each(|arrival| arrival.stream &= !options.no_stream);

    let runs: Vec<_> = options
        .policy
        .iter()
        .zip(&policies)
        .flat_map(|run| options.rate.iter().map(move |rate| (run, *rate)))
        .collect();
    let bar = ProgressBar::new((runs.len() * arrivals.len()) as u64);
    let (pending, finished) = (Mutex::new(runs.iter().enumerate()), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, ((spec, policy), rate))) = { pending.lock().next() } {
                    let figures = replay::run(&arrivals, &options.layout, Arc::clone(policy), *rate, || bar.inc(1));
                    finished.lock().insert(index, Figures { policy: (*spec).clone(), ..figures });
                }
            });
        }
    });
    bar.finish_and_clear();

    let figures: Vec<_> = finished.into_inner().into_values().collect();
    match options.json {
        true => figures.iter().try_for_each(|run| serde_json::to_string(run).map(|line| println!("{line}")))?,
        false => print_table(&figures),
    }
    if let Some(path) = &options.plot {
        std::fs::write(path, plot::svg(&figures)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let failed = figures.iter().find_map(|run| run.last_script_error.as_ref());
    failed.map_or(Ok(()), |error| {
        Err(anyhow::anyhow!("{error}\nThe script failed, so those figures are partly its fallback's."))
    })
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

fn print_table(runs: &[Figures]) {
    let width = runs.iter().map(|run| run.policy.chars().count()).max().unwrap_or(0).max(6);
    println!("{} requests, in simulated seconds\n", runs[0].requests);
    println!("{:width$}   rate  TTFT mean     p50     p90     p99   total  cache hits  refused", "policy");
    for Figures { policy, rate, ttft_mean, ttft_p50, ttft_p90, ttft_p99, total_mean, hit_rate, errors, .. } in runs {
        println!(
            "{policy:width$} {rate:6} {ttft_mean:10.3} {ttft_p50:7.2} {ttft_p90:7.2} {ttft_p99:7.2} {total_mean:7.2} {:10.1}% {errors:8}",
            100.0 * hit_rate
        );
    }
}
