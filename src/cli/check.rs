use std::path::PathBuf;

use anyhow::Result;

use super::terminal::print;
use crate::config::{Config, Files, PoolConfig};
use crate::control::ConfigSource;
use crate::policy::Policy;
use crate::scheduler::try_out;

#[derive(clap::Args)]
pub struct Options {
    /// A config, or a script that ends in .rhai.
    file: PathBuf,
}

pub fn run(Options { file }: &Options) -> Result<()> {
    if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("rhai")) {
        let pool = PoolConfig::default();
        let policy = Policy::load(&file.to_string_lossy(), &pool.params, &mut Files::default())?;
        try_out(&policy.into(), &Config::default(), &pool)?;
    } else {
        ConfigSource { file: Some(file.clone()), ..ConfigSource::default() }.load(None).1?;
    }
    print(&format!("{}: ok", file.display())).map(drop)
}
