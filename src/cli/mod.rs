//! The commands.

mod check;
mod init;
mod serve;

use std::process::ExitCode;

use clap::Parser;

/// A programmable gateway for LLM inference fleets.
#[derive(Parser)]
#[command(name = "shunter", version)]
pub enum Command {
    /// Run the gateway.
    Serve(serve::Options),
    /// Write a config and the shipped policies into a folder.
    Init(init::Options),
    /// Validate a config with its scripts, or one script.
    Check(check::Options),
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    // Pingora's own lines are left out, as clients can provoke them and some quote what was sent.
    let filter = env_logger::Env::new().filter_or("SHUNTER_LOG", "off,shunter=info");
    env_logger::Builder::from_env(filter).format_target(false).init();
    let outcome = match command {
        Command::Serve(options) => serve::run(options),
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
