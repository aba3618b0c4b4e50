//! A trainer's commands, which SGLang takes as they are.

use crate::engine::command::{Action, Call, Command};

pub fn call(command: &Command) -> Call {
    let query = command.timeout.map(|seconds| format!("?timeout={seconds}")).unwrap_or_default();
    Call {
        target: format!("{}{query}", command.action.path()),
        body: command.body.to_string(),
        empties_cache: command.action == Action::Flush,
    }
}
