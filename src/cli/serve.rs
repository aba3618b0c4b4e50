use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;

use super::policy_spec::PolicySpec;
use crate::config::{Config, Connector, Engine, PoolConfig, Role, Secret, WorkerConfig, WorkerUrl, parse_address};
use crate::control::ConfigSource;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).multiple(true).args(["config", "worker", "prefill"]))]
#[command(after_help = "Without a config file, the workers' key comes from SHUNTER_WORKER_KEY.")]
pub struct Options {
    /// The config file, which is reloaded when it changes.
    #[arg(long, short, value_name = "FILE", conflicts_with = "Fleet")]
    config: Option<PathBuf>,
    /// Where clients connect [default: 127.0.0.1:8000].
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Where metrics, status and the live page are served [default: 127.0.0.1:9180].
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin: Option<SocketAddr>,
    #[command(flatten, next_help_heading = "One pool, with no config file")]
    fleet: Fleet,
}

#[derive(clap::Args)]
struct Fleet {
    /// A worker. The flag repeats.
    #[arg(long, value_name = "URL", num_args = 1..)]
    worker: Vec<WorkerUrl>,
    /// A prefill worker. The flag repeats.
    #[arg(long, value_name = "URL", num_args = 1.., requires = "decode")]
    prefill: Vec<WorkerUrl>,
    /// A decode worker. The flag repeats.
    #[arg(long, value_name = "URL", num_args = 1.., requires = "prefill")]
    decode: Vec<WorkerUrl>,
    /// A shipped policy's name, or a script, which is reloaded when it changes. Parameters follow a colon:
    /// cache_aware:max_wait_s=60,ageing=0.5 [default: cache_aware].
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PolicySpec>,
    /// The workers' engine [default: ask them].
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
    /// How vLLM's prefill workers hand over their cache [default: nixl].
    #[arg(long, ignore_case = true, requires = "prefill")]
    connector: Option<Connector>,
    /// Lend the workers' key to any client, even beyond loopback.
    #[arg(long)]
    allow_anonymous: bool,
}

pub fn run(Options { config, listen, admin, fleet }: Options) -> Result<()> {
    let flags = Config { pools: [("default".into(), fleet.into_pool())].into(), ..Config::default() };
    crate::server::run(ConfigSource { file: config, flags, listen, admin }, |_| {})
}

impl Fleet {
    fn into_pool(self) -> PoolConfig {
        let by_role = [(self.worker, None), (self.prefill, Some(Role::Prefill)), (self.decode, Some(Role::Decode))];
        let workers =
            by_role.into_iter().flat_map(|(urls, role)| urls.into_iter().map(move |url| WorkerConfig::new(url, role)));
        let defaults = PoolConfig::default();
        PoolConfig {
            policy: self.policy.as_ref().map_or(defaults.policy, |spec| spec.name.clone()),
            params: self.policy.map(|spec| spec.params).unwrap_or_default(),
            engine: self.engine.or(self.connector.map(|_| Engine::Vllm)),
            connector: self.connector,
            api_key: Secret::from_env("SHUNTER_WORKER_KEY"),
            allow_anonymous: self.allow_anonymous,
            workers: workers.collect(),
            ..defaults
        }
    }
}
