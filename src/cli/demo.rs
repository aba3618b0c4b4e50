use std::net::SocketAddr;

use anyhow::Result;

use crate::config::{Config, PoolConfig, WorkerConfig, parse_address};
use crate::control::ConfigSource;
use crate::policy::SHIPPED;
use crate::server::{self, Addresses};
use crate::workbench::live::{MODEL, Pace, SimulatedWorker};
use crate::workbench::{Hardware, traffic};

/// Each worker's `gpu` label, and how fast it prefills.
const FLEET: [(&str, u32); 4] = [("h200", 16_000), ("h200", 16_000), ("h100", 11_000), ("h100", 11_000)];
const DP_SIZE: u16 = 2;

#[derive(clap::Args)]
pub struct Options {
    /// Where clients connect [default: 127.0.0.1:8000].
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where metrics, status and the live page are served [default: 127.0.0.1:9180].
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin: Option<SocketAddr>,
    /// A shipped policy's name or a script [default: a copy of cache_aware for you to edit].
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Keep the fleet busy with made-up conversations.
    #[arg(long)]
    traffic: bool,
}

pub fn run(Options { listen, admin, policy, traffic }: Options) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("shunter-demo-").tempdir()?;
    let copy = folder.path().join("policy.rhai");
    std::fs::write(&copy, SHIPPED[0].script)?;
    let policy = policy.unwrap_or_else(|| copy.display().to_string());

    // The fleet has a thread of its own, so that the gateway's are as they would be in production.
    let fleet = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let mut workers = Vec::new();
    for (number, (gpu, prefill_per_s)) in (1..).zip(FLEET) {
        let hardware = Hardware { kv_tokens: 500_000, prefill_per_s, ..Hardware::USUAL };
        let address =
            fleet.block_on(SimulatedWorker::start(format!("worker {number}"), DP_SIZE, hardware, Pace::REAL))?;
        workers.push(WorkerConfig {
            labels: [("gpu".into(), gpu.into())].into(),
            ..WorkerConfig::new(address.into(), None)
        });
    }
    let pool = PoolConfig { policy: policy.clone(), workers, ..PoolConfig::default() };
    let flags = Config { pools: [("simulated".into(), pool)].into(), ..Config::default() };

    server::run(ConfigSource { file: None, flags, listen, admin }, |addresses| {
        if traffic {
            let _within = fleet.enter();
            traffic::start(addresses.listen.into());
        }
        greet(addresses, &policy);
    })
}

fn greet(Addresses { listen, admin }: &Addresses, policy: &str) {
    let body = format!(r#"{{"model":"{MODEL}","messages":[{{"role":"user","content":"Hello"}}]}}"#);
    println!(
        "\nshunter is running before a SIMULATED fleet of {} workers, with {DP_SIZE} ranks each. Try:\n\n  \
         curl http://{listen}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n\n\
         Live page: http://{admin}/\nPolicy:    {policy}\n\n\
         Saving a script moves the load at once; --traffic supplies some. Ctrl-C stops.\n",
        FLEET.len()
    );
}
