//! The commands that describe the program to other programs.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Command;
use crate::config::Config;

pub fn schema() -> Result<()> {
    // The draft that TOML editors know.
    let schema = schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Config>();
    Ok(writeln!(std::io::stdout(), "{:#}", schema.as_value())?)
}

pub fn completions(shell: Shell) -> Result<()> {
    // Gathered first, since the generator panics if its reader leaves.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "shunter", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man(dir: &Path) -> Result<()> {
    clap_mangen::generate_to(Command::command(), dir).with_context(|| format!("cannot write into {}", dir.display()))
}
