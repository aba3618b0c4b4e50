//! The commands.

mod check;
mod demo;
mod init;
mod replay;
mod serve;
mod test;

use std::process::ExitCode;

use clap::Parser;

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
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    // Pingora's own lines are left out, as clients can provoke them and some quote what was sent.
    let filter = env_logger::Env::new().filter_or("SHUNTER_LOG", "off,shunter=info");
    env_logger::Builder::from_env(filter).format_target(false).init();
    let outcome = match command {
        Command::Serve(options) => serve::run(options),
        Command::Demo(options) => demo::run(options),
        Command::Test(options) => test::run(&options),
        Command::Replay(options) => replay::run(options),
        Command::Init(options) => init::run(&options),
        Command::Check(options) => check::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
