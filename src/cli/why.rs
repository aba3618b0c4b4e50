use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::remote::{Address, Remote};
use super::terminal::{inert, print};
use crate::admin::story::Story;
use crate::observe::Line;

#[derive(clap::Args)]
pub struct Options {
    /// The request's id, from the `x-request-id` of its answer.
    id: String,
    /// Read this access log, or - for standard input, instead of asking the gateway.
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Print JSON, with the facts behind the story.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: Address,
}

pub fn run(Options { id, log, json, admin }: Options) -> Result<()> {
    let id = id.trim();
    let story: Story = match log {
        Some(log) => find(&log, id).with_context(|| log.display().to_string())?.into(),
        None => {
            Remote::new(admin)?.ask("GET", &format!("/requests/{}", utf8_percent_encode(id, NON_ALPHANUMERIC)), &[])?
        }
    };
    print(&if json { serde_json::to_string(&story)? } else { inert(&story.story.join("\n")) }).map(drop)
}

/// The last line with this id. Other lines may be anything, as in a journal that also has the process's log.
fn find(log: &Path, id: &str) -> Result<Line> {
    let reader: Box<dyn BufRead> =
        if log == "-" { Box::new(std::io::stdin().lock()) } else { Box::new(BufReader::new(File::open(log)?)) };
    let quoted = serde_json::to_string(id)?;
    let finder = memchr::memmem::Finder::new(&quoted);
    let mut found = None;
    for text in reader.split(b'\n') {
        let text = text?;
        if let Some(start) = finder.find(&text).and_then(|_| memchr::memchr(b'{', &text)) {
            let line = serde_json::from_slice::<Line>(&text[start..]).ok();
            found = line.filter(|line| line.request_id == id).or(found);
        }
    }
    found.with_context(|| format!("it has no request `{}`", inert(id)))
}
