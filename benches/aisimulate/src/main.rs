//! Runs shunter's scheduler in NVIDIA's simulator, beside Dynamo's own router and round robin.

mod figures;
mod placement;
mod routers;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use self::routers::Router;
use self::workload::Workload;

#[derive(Parser)]
pub struct Options {
    /// A Mooncake trace, or with --agents a file of sessions.
    trace: PathBuf,
    /// `round_robin`, `shunter[:POLICY]` or `dynamo[:SETTINGS]`, with the settings as JSON.
    #[arg(long, num_args = 1.., default_values = routers::USUAL)]
    router: Vec<Router>,
    #[arg(long, default_value = "8")]
    workers: NonZeroUsize,
    /// The arrival rate, as a multiple of the trace's.
    #[arg(long, default_value_t = 1.0, conflicts_with = "agents")]
    rate: f64,
    /// Play sessions in a closed loop, with this many going at once.
    #[arg(long)]
    agents: Option<NonZeroUsize>,
    /// How long that loop runs. Its first quarter is not counted.
    #[arg(long, default_value_t = 2400, requires = "agents")]
    seconds: u32,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let workload = Workload::read(&options)?;
    println!("{}  router", figures::HEADING);
    for router in &options.router {
        let report = router.run(&workload, options.workers.get())?;
        println!("{}  {}", figures::row(&report.per_request, workload.window_ms())?, router.name);
    }
    Ok(())
}
