use std::path::PathBuf;

use anyhow::Result;

use super::terminal::{inert, print};
use crate::config::{Config, Files, PoolConfig};
use crate::control::{ConfigSource, Offers, Settings};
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
    if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("rhai")) {
        let pool = PoolConfig::default();
        let policy = Policy::load(&file.to_string_lossy(), &pool.params, &mut Files::default())?;
        try_out(&policy.into(), &Config::default(), &pool)?;
    } else {
        let settings = ConfigSource { file: Some(file.clone()), ..ConfigSource::default() }.load(None).1?;
        if !offline {
            warn_of_names(&settings)?;
        }
    }
    print(&format!("{}: ok", file.display())).map(drop)
}

/// These are only warnings, since a config may be written before its workers start.
fn warn_of_names(settings: &Settings) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let offers = runtime.block_on(Offers::ask(settings));
    // A name lookup that hangs must not keep the command from ending.
    runtime.shutdown_background();
    for sentence in offers.unserved(&settings.config) {
        eprintln!("warning: {}", inert(&sentence));
    }
    for pool in offers.unheard(&settings.config) {
        eprintln!("note: no worker of pool {pool} has listed its models, so their names are not checked");
    }
    Ok(())
}
