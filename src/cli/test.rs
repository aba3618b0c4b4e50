use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::terminal::{inert, print};
use crate::config::{Files, Source};
use crate::workbench::cases::Table;

const SUFFIX: &str = ".test.toml";

#[derive(clap::Args)]
pub struct Options {
    /// A script NAME.rhai, its cases NAME.test.toml, or a folder of them.
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
}

pub fn run(Options { paths }: &Options) -> Result<()> {
    let (mut passed, mut failed) = (0, 0);
    for stem in paths.iter().map(|path| stems(path)).collect::<Result<Vec<_>>>()?.concat() {
        let (script, name) = (format!("{stem}.rhai"), format!("{stem}{SUFFIX}"));
        let table: Table = Source { text: Files::default().read(&name)?, name }.parse()?;
        print(&script)?;
        for case in &table.cases {
            let (count, line) = match table.check(case, &script) {
                Ok(()) => (&mut passed, format!("  ok    {}", case.name)),
                Err(error) => (&mut failed, format!("  FAIL  {}: {error:#}", case.name)),
            };
            *count += 1;
            print(&inert(&line))?;
        }
    }
    print(&format!("\n{passed} passed, {failed} failed"))?;
    ensure!(failed == 0, "some cases failed");
    ensure!(passed > 0, "there are no cases; they go in NAME{SUFFIX}, beside NAME.rhai");
    Ok(())
}

/// The paths of the policies that `path` stands for, without their endings.
fn stems(path: &Path) -> Result<Vec<String>> {
    let name = path.display().to_string();
    if !path.is_dir() {
        let stem = name.strip_suffix(SUFFIX).or_else(|| name.strip_suffix(".rhai"));
        return Ok(vec![
            stem.with_context(|| format!("{name} is no folder, and ends in neither .rhai nor {SUFFIX}"))?.into(),
        ]);
    }
    let entries = path.read_dir().with_context(|| format!("cannot read {name}"))?.flatten();
    let mut stems: Vec<_> =
        entries.filter_map(|entry| Some(entry.path().to_str()?.strip_suffix(SUFFIX)?.to_owned())).collect();
    stems.sort();
    Ok(stems)
}
