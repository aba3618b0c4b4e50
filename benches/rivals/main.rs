//! Plays one trace through shunter and through other routers, each before fresh simulated workers on real sockets.
//!
//! `docs/performance.md` says how to install the routers and run this.

mod clients;
mod routers;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use comfy_table::{Table, presets};
use futures::future::try_join_all;
use shunter::config::Files;
use shunter::workbench::live::{Pace, SimulatedWorker};
use shunter::workbench::sessions::Sessions;
use shunter::workbench::{Hardware, Workload, trace};

use self::routers::Router;

/// At a fast clock, an event for every token would take more CPU than the workers and clients have.
const TOKENS_PER_EVENT: u32 = 32;

const COLUMNS: [&str; 9] = [
    "router",
    "answers/s",
    "within 5 s",
    "first token",
    "p99",
    "whole answer",
    "cache hits",
    "errors",
    "CPU µs/request",
];

#[derive(Parser)]
struct Options {
    /// A trace that the gateway recorded, a Mooncake trace, or a file of sessions.
    trace: PathBuf,
    /// `shunter`, `sglang-router`, `vllm-router`, `smg` or `nginx`, each with an optional `:POLICY`.
    #[arg(long, num_args = 1.., default_values = ["shunter", "sglang-router"])]
    routers: Vec<String>,
    /// Play the trace's sessions in a closed loop, with this many agents.
    #[arg(long)]
    agents: Option<usize>,
    /// The simulated length of a closed loop.
    #[arg(long, default_value_t = 2400.0)]
    seconds: f64,
    /// Otherwise requests come this many times as fast as in the trace.
    #[arg(long, default_value_t = 1.0)]
    rate: f64,
    /// Simulated seconds in each real one.
    #[arg(long, default_value_t = 20.0)]
    speedup: f64,
    #[arg(long, default_value_t = 8)]
    workers: usize,
    #[command(flatten)]
    hardware: Hardware,
    /// Cargo passes this to every bench.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.speedup > 0.0 && options.rate > 0.0, "--speedup and --rate are above 0");
    let name = options.trace.display().to_string();
    let text = Files::default().read(&options.trace)?;
    let (arrivals, sessions) = if Sessions::is_their_format(&text) {
        ensure!(options.agents.is_some(), "sessions have no times of arrival; say how many run with --agents");
        (Vec::new(), Sessions::parse(&name, &text, Sessions::ID_TOKENS, Sessions::SHARED_TOKENS)?)
    } else {
        let arrivals = trace::parse(&name, &text, trace::ID_TOKENS)?;
        let sessions = Sessions::find(&arrivals);
        (arrivals, sessions)
    };
    let turn = &|session, index| sessions.turn(session, index);
    let workload = match options.agents {
        Some(clients) => Workload::Closed { clients, seconds: options.seconds, turn },
        None => Workload::Open { arrivals: &arrivals, rate: options.rate },
    };

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(COLUMNS);
    for router in &options.routers {
        eprintln!("{router}: about {:.0} s", workload.window().end / options.speedup);
        // The workers end with their runtime, so each router starts with cold caches.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        table.add_row(runtime.block_on(measure(router, workload, &options))?);
    }
    println!("In simulated seconds, but for the CPU\n\n{}", table.trim_fmt());
    Ok(())
}

async fn measure(name: &str, workload: Workload<'_>, options: &Options) -> Result<[String; COLUMNS.len()]> {
    let pace = Pace { speedup: options.speedup, tokens_per_event: TOKENS_PER_EVENT };
    let start = |number| SimulatedWorker::start(format!("worker {number}"), 1, options.hardware, pace);
    let workers = try_join_all((1..=options.workers).map(start)).await?;
    let router = Router::start(name, &workers, options.speedup).await?;

    let before = router.cpu_seconds()?;
    let (tally, sent) = clients::play(workload, router.address, options.speedup).await;
    let cpu = router.cpu_seconds()? - before;
    let figures = tally.figures(name, &Default::default());
    Ok([
        figures.policy,
        format!("{:.2}", figures.answers_per_s),
        format!("{:.0}%", 100.0 * figures.prompt_share),
        format!("{:.2}", figures.ttft_mean),
        format!("{:.1}", figures.ttft_p99),
        format!("{:.1}", figures.total_mean),
        format!("{:.0}%", 100.0 * figures.hit_rate),
        figures.errors.to_string(),
        format!("{:.0}", 1e6 * cpu / sent as f64),
    ])
}
