//! The commands.

mod check;
mod demo;
mod describe;
mod explain;
mod init;
mod logging;
mod policy_spec;
mod remote;
mod replay;
mod serve;
mod simulation;
mod size;
mod status;
mod terminal;
mod test;
mod why;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// A programmable gateway for LLM inference fleets.
#[derive(Parser)]
#[command(name = "shunter", version)]
pub enum Command {
    /// Run the gateway.
    Serve(serve::Options),
    /// Run the gateway before a simulated fleet.
    Demo(demo::Options),
    /// Write a config and the shipped policies into a folder.
    Init(init::Options),
    /// Validate a config with its scripts, or one script.
    Check(check::Options),
    /// Run a policy's table of cases.
    Test(test::Options),
    /// Compare policies on a trace, in virtual time.
    Replay(replay::Options),
    /// Find how many workers a trace needs.
    Size(size::Options),
    /// Show what a running gateway's fleet is doing.
    Status(status::Options),
    /// Ask a running gateway where a request would go, and why.
    Explain(explain::Options),
    /// Tell what became of one request, and where its time went.
    Why(why::Options),
    /// Print the config's JSON Schema, for editors.
    Schema,
    /// Print a shell's completion script.
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder.
    #[command(hide = true)]
    Man { dir: PathBuf },
    /// Have a gateway that runs under systemd load its files, and fail if it refuses them.
    #[command(hide = true)]
    Reload { pid: u32 },
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    logging::init();
    let outcome = match command {
        Command::Serve(options) => serve::run(options),
        Command::Demo(options) => demo::run(options),
        Command::Test(options) => test::run(&options),
        Command::Replay(options) => replay::run(options),
        Command::Size(options) => size::run(options),
        Command::Status(options) => status::run(options),
        Command::Explain(options) => explain::run(options),
        Command::Why(options) => why::run(options),
        Command::Init(options) => init::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Schema => describe::schema(),
        Command::Completions { shell } => describe::completions(Command::command(), shell),
        Command::Man { dir } => describe::man(Command::command(), &dir),
        Command::Reload { pid } => crate::server::reload::request(pid),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
