//! What `replay` and `size` both take: a trace, and a fleet to play it on.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;

use super::policy_spec::PolicySpec;
use super::remote::{Address, Remote};
use super::terminal::table;
use crate::config::{Config, Files, Source};
use crate::policy::Policy;
use crate::workbench::scenario::{Deployment, Scenario};
use crate::workbench::sessions::Sessions;
use crate::workbench::{Arrival, Basis, Layout, ObservedFleet, PoolModel, WorkerModel, trace};

/// Ten times the largest pool that one gateway can decide for.
const MAX_RANKS: usize = 100_000;
/// These bound the memory that copies of a trace take.
const MAX_TRAFFIC: f64 = 100.0;
const MAX_REQUESTS: f64 = 3e6;
/// The names by which `--policy` means each pool's own, and its candidate.
pub const OWN_POLICY: &str = "config";
pub const CANDIDATE_POLICY: &str = "candidate";

#[derive(clap::Args)]
#[command(
    mut_arg("admin", |admin| admin.default_value(None).help("Ask a running gateway for its workers, their caches and the speeds that it has learned")),
    group(ArgGroup::new("own_fleet").args(["config", "status", "admin"]).multiple(true).conflicts_with_all(["workers", "dp", "prefill", "slow", "slow_by", "reported_kv_tokens"])),
)]
pub struct Inputs {
    /// A trace that the gateway recorded, a Mooncake trace, or a file of sessions.
    pub trace: PathBuf,
    /// Simulate this config's pools, workers, policies, model names and tenants.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    admin: Option<Address>,
    /// The same as --admin, from the saved output of `shunter status --json`.
    #[arg(long, value_name = "FILE", conflicts_with = "admin")]
    status: Option<PathBuf>,
    /// Simulate only this pool, which also takes the requests that name no model.
    #[arg(long, value_name = "NAME", requires = "own_fleet")]
    pool: Option<String>,
    /// Tokens that each id stands for [default: 512 in a Mooncake trace, 64 in a file of sessions].
    #[arg(long, value_name = "N")]
    pub block_tokens: Option<NonZeroU32>,
    /// Take every request as not streamed, so that the gateway sees no first token.
    #[arg(long)]
    pub no_stream: bool,
    #[command(flatten, next_help_heading = "A made-up fleet, and the speeds of workers that nothing has measured")]
    layout: Layout,
}

pub struct Simulation {
    pub config: Config,
    pub scenarios: Vec<Scenario>,
    /// Whether the fleet is the user's own, rather than one that flags describe.
    pub is_own_fleet: bool,
    /// The text of a file of sessions, which has no arrivals.
    pub sessions: Option<String>,
    /// A sentence on each thing that is left out or guessed.
    pub notes: Vec<String>,
    /// Where the config's paths start.
    files: Files,
}

impl Inputs {
    pub fn load(&mut self) -> Result<Simulation> {
        let Layout { workers, dp, prefill, hardware, .. } = self.layout;
        ensure!(prefill < workers.get(), "--prefill leaves none of the --workers to decode");
        ensure!(
            usize::from(workers.get()) * usize::from(dp.get()) <= MAX_RANKS,
            "--workers times --dp is over {MAX_RANKS}"
        );
        let observed = self.read_status()?;
        let config = self.read_config()?.or(observed.as_ref().map(ObservedFleet::config));

        let text = Files::default().read(&self.trace)?;
        let has_sessions = Sessions::is_their_format(&text);
        let arrivals = if has_sessions { Vec::new() } else { self.arrivals(&text)? };
        let mut notes = Vec::new();
        let scenarios = match &config {
            Some(config) => {
                let deployment = Deployment {
                    config,
                    observed: &observed.unwrap_or_default(),
                    hardware,
                    only: self.pool.as_deref(),
                };
                let scenarios = deployment.scenarios(&arrivals, &mut notes)?;
                notes.extend(scenarios.iter().filter_map(|scenario| guesswork(&scenario.pool)));
                scenarios
            }
            None => vec![Scenario { pool: self.layout.pool(), arrivals }],
        };
        for Scenario { pool, .. } in &scenarios {
            ensure!(
                pool.workers.iter().map(WorkerModel::ranks).sum::<usize>() <= MAX_RANKS,
                "pool `{}` has over {MAX_RANKS} ranks",
                pool.name
            );
        }
        Ok(Simulation {
            is_own_fleet: config.is_some(),
            config: config.unwrap_or_default(),
            scenarios,
            sessions: has_sessions.then_some(text),
            notes,
            files: self.config.as_deref().map(Files::beside).unwrap_or_default(),
        })
    }

    fn arrivals(&self, text: &str) -> Result<Vec<Arrival>> {
        let block_tokens = self.block_tokens.map_or(trace::ID_TOKENS, u32::from);
        let mut arrivals = trace::parse(&self.trace.display().to_string(), text, block_tokens)?;
        arrivals.iter_mut().for_each(|arrival| arrival.stream &= !self.no_stream);
        Ok(arrivals)
    }

    fn read_status(&mut self) -> Result<Option<ObservedFleet>> {
        if let Some(address) = self.admin.take() {
            return Remote::new(address)?.ask("GET", "/status", b"").map(Some);
        }
        let Some(path) = &self.status else { return Ok(None) };
        let observed = serde_json::from_str(&Files::default().read(path)?);
        observed.with_context(|| format!("{} is not the output of `shunter status --json`", path.display()))
    }

    /// No key or certificate is read, so a config can be tried away from its machine.
    fn read_config(&self) -> Result<Option<Config>> {
        let Some(path) = &self.config else { return Ok(None) };
        let source = Source { name: path.display().to_string(), text: Files::default().read(path)? };
        let config: Config = source.parse()?;
        config.validate().map_err(|error| source.locate(error))?;
        Ok(Some(config))
    }
}

fn guesswork(pool: &PoolModel) -> Option<String> {
    let name = &pool.name;
    let has = |basis| pool.workers.iter().any(|worker| worker.basis == basis);
    if has(Basis::Assumed) {
        return Some(format!(
            "Too little has been measured in pool `{name}`, so its speeds are assumed. Record a trace on its workers."
        ));
    }
    has(Basis::Learned).then(|| format!("Some speeds in pool `{name}` are the gateway's rough estimates. A trace recorded on its workers gives better ones."))
}

impl Simulation {
    /// A policy for one pool, with the name that it is shown under.
    pub fn policy(&self, spec: &PolicySpec, pool: &PoolModel) -> Result<(String, Arc<Policy>)> {
        let (script, mut params) = match (spec.name.as_str(), &pool.stated.candidate) {
            (OWN_POLICY, _) if self.is_own_fleet => (&pool.stated.policy, pool.stated.params.clone()),
            (OWN_POLICY, _) => bail!("`--policy {OWN_POLICY}` needs --config"),
            (CANDIDATE_POLICY, Some(candidate)) => (&candidate.policy, candidate.params.clone()),
            (CANDIDATE_POLICY, None) => {
                bail!("`--policy {CANDIDATE_POLICY}` needs a candidate in each pool; choose one with --pool")
            }
            _ => return Ok((spec.text.clone(), Policy::load(&spec.name, &spec.params, &mut Files::default())?.into())),
        };
        params.extend(spec.params.clone());
        let policy = Policy::load(script, &params, &mut self.files.clone());
        let policy = policy
            .with_context(|| format!("cannot load the policy of pool `{}` (--policy can name another)", pool.name))?;
        Ok((format!("{script} ({})", spec.text), policy.into()))
    }

    pub fn check_traffic(&self, traffic: f64) -> Result<()> {
        ensure!((1.0 / MAX_TRAFFIC..=MAX_TRAFFIC).contains(&traffic), "--traffic is between 0.01 and {MAX_TRAFFIC}");
        let requests: usize = self.scenarios.iter().map(|scenario| scenario.arrivals.len()).sum();
        ensure!(
            traffic <= 1.0 || traffic * requests as f64 <= MAX_REQUESTS,
            "that traffic is over {MAX_REQUESTS} requests; use a shorter part of the trace"
        );
        Ok(())
    }

    /// A table of the workers as they are simulated, so that a wrong figure can be seen.
    pub fn describe_fleet(&self) -> String {
        let columns = ["pool", "worker", "labels", "role", "ranks", "cache", "prefill/s", "step ms", "speeds from"];
        let row = |pool: &PoolModel, worker: &WorkerModel| {
            let basis = match worker.basis {
                Basis::Timed => "the trace",
                Basis::Learned => "the gateway",
                Basis::Borrowed => "a similar worker",
                Basis::Assumed => "assumed",
            };
            vec![
                pool.name.clone(),
                worker.config.url.to_string(),
                worker.labels(),
                worker.role().name().into(),
                worker.ranks().to_string(),
                worker.profile.cache_tokens.to_string(),
                format!("{:.0}", worker.profile.prefill_rate),
                format!("{:.1}", 1e3 * worker.profile.step_time(1.0, 0.0)),
                basis.into(),
            ]
        };
        let pools = self.scenarios.iter().map(|scenario| &scenario.pool);
        table(&columns, 4..8, pools.flat_map(|pool| pool.workers.iter().map(move |worker| row(pool, worker))))
    }
}
