use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::policy::{SHIPPED, definitions};

#[derive(clap::Args)]
pub struct Options {
    /// Where conf/ and policies/ go. Nothing there is overwritten.
    #[arg(default_value = ".")]
    dir: PathBuf,
}

pub fn run(Options { dir }: &Options) -> Result<()> {
    let (config, policies) = (dir.join("conf/shunter.toml"), dir.join("policies"));
    write_new(&config, include_str!("../../conf/shunter.toml"))?;
    for shipped in SHIPPED {
        write_new(&policies.join(format!("{}.rhai", shipped.name)), shipped.script)?;
        write_new(&policies.join(format!("{}.test.toml", shipped.name)), shipped.cases)?;
    }
    write_new(&policies.join("shunter.d.rhai"), &definitions())?;
    println!("\nList your workers in the config, then run:\n  shunter serve --config {}", config.display());
    Ok(())
}

fn write_new(path: &Path, text: &str) -> Result<()> {
    let create = || path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    match create().and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => println!("kept  {}", path.display()),
        written => written
            .map(|()| println!("wrote {}", path.display()))
            .with_context(|| format!("cannot write {}", path.display()))?,
    }
    Ok(())
}
