//! The commands that describe the program to other programs.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::config::Config;

pub fn schema() -> Result<()> {
    // The draft that TOML editors know.
    let schema = schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Config>();
    Ok(writeln!(std::io::stdout(), "{:#}", schema.as_value())?)
}

pub fn completions(mut command: Command, shell: Shell) -> Result<()> {
    // Gathered first, since the generator panics if its reader leaves.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "shunter", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man(command: Command, dir: &Path) -> Result<()> {
    clap_mangen::generate_to(command, dir).with_context(|| format!("cannot write into {}", dir.display()))
}
