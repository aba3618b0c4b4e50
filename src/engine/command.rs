//! What a trainer tells every worker of a pool. Commands have SGLang's paths and bodies, whatever the engine.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Refusal;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Flush,
    Pause,
    Continue,
    Abort,
}

impl Action {
    pub fn at(path: &str) -> Option<Self> {
        [Self::Flush, Self::Pause, Self::Continue, Self::Abort].into_iter().find(|action| action.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Flush => "/flush_cache",
            Self::Pause => "/pause_generation",
            Self::Continue => "/continue_generation",
            Self::Abort => "/abort_request",
        }
    }
}

/// What becomes of the requests that a worker has when it is paused.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    #[default]
    Abort,
    /// They are computed anew afterwards.
    Retract,
    InPlace,
}

pub struct Command {
    pub action: Action,
    /// The whole body, which may hold more than the gateway knows of.
    pub body: Value,
    pub options: Options,
    /// How many seconds SGLang may wait for its requests to end before it flushes.
    pub timeout: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub mode: PauseMode,
    pub rid: Option<String>,
    pub abort_all: bool,
}

/// A command as one engine takes it, by `POST`.
pub struct Call {
    /// The path, with any query.
    pub target: String,
    pub body: String,
    /// Whether the worker has nothing cached once it has succeeded.
    pub empties_cache: bool,
}

impl Command {
    pub fn parse(action: Action, body: &[u8], timeout: Option<&str>) -> Result<Self, Refusal> {
        let invalid = |error| Refusal::invalid(format!("The body does not fit {}: {error}.", action.path()));
        let fields: Map<_, _> =
            if body.is_empty() { Map::new() } else { serde_json::from_slice(body).map_err(invalid)? };
        let body = Value::from(fields);
        let options = Options::deserialize(&body).map_err(invalid)?;
        // With neither, some releases abort everything.
        if action == Action::Abort && !options.abort_all && options.rid.as_deref().is_none_or(str::is_empty) {
            return Err(Refusal::invalid("Send a `rid`, or `\"abort_all\": true`."));
        }
        let seconds = |text: &str| {
            let seconds = text.parse().ok().filter(|seconds| (0.0..=600.0).contains(seconds));
            seconds.ok_or_else(|| Refusal::invalid("`timeout` must be from 0 to 600 seconds."))
        };
        Ok(Self { action, body, options, timeout: timeout.map(seconds).transpose()? })
    }
}
