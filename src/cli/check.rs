use std::path::PathBuf;

use anyhow::Result;

use super::terminal::{inert, print};
use crate::config::{Config, Files, PoolConfig};
use crate::control::{ConfigSource, Offers, Settings, policy_warnings};
use crate::policy::Policy;
use crate::scheduler::try_out;

#[derive(clap::Args)]
pub struct Options {
    /// A config, or a script that ends in .rhai.
    file: PathBuf,
    /// Do not ask the workers whether they serve the models that the config lists.
    #[arg(long)]
    offline: bool,
}

pub fn run(Options { file, offline }: &Options) -> Result<()> {
    let warnings = if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("rhai")) {
        let (config, pool) = (Config::default(), PoolConfig::default());
        let policy = Policy::load(&file.to_string_lossy(), &pool.params, &mut Files::default())?.into();
        try_out(&policy, &config, &pool)?;
        policy_warnings(&policy, &config, &pool)
    } else {
        let settings = ConfigSource { file: Some(file.clone()), ..ConfigSource::default() }.load(None).1?;
        let unserved = if *offline { Vec::new() } else { unserved_names(&settings)? };
        [settings.warnings(), unserved].concat()
    };
    for warning in &warnings {
        eprintln!("warning: {}", inert(warning));
    }
    let verdict = if warnings.is_empty() { "ok" } else { "loads, but see the warnings" };
    print(&format!("{}: {verdict}", file.display())).map(drop)
}

/// These are only warnings, since a config may be written before its workers start.
fn unserved_names(settings: &Settings) -> Result<Vec<String>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let offers = runtime.block_on(Offers::ask(settings));
    // A name lookup that hangs must not keep the command from ending.
    runtime.shutdown_background();
    for pool in offers.unheard(&settings.config) {
        eprintln!("note: no worker of pool {pool} has listed its models, so their names are not checked");
    }
    Ok(offers.unserved(&settings.config))
}
