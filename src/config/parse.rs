//! From TOML text to a value, with each mistake pinned to its line.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use crate::error::{Diagnostic, nearest};

/// A TOML file's name and text.
#[derive(Default)]
pub struct Source {
    pub name: String,
    pub text: String,
}

/// Something wrong with a value that parsed.
pub struct ConfigError {
    /// The keys and array indexes that lead to it.
    path: Vec<String>,
    message: String,
}

impl ConfigError {
    pub fn new(path: &[&str], message: impl ToString) -> Self {
        Self { path: path.iter().map(|key| (*key).to_owned()).collect(), message: message.to_string() }
    }

    /// For `map_err`.
    pub fn at<E: Display>(path: &[&str]) -> impl Fn(E) -> Self {
        move |error| Self::new(path, format!("{error:#}"))
    }
}

impl Source {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Diagnostic> {
        // Only the message is used: the error's own rendering quotes the line, which may hold a key.
        toml::from_str(&self.text).map_err(|error| {
            let message = error.message();
            let message =
                with_nearest_name(message).or_else(|| without_value(message)).unwrap_or_else(|| message.into());
            let at = error.span().map_or(0, |span| span.start);
            // Text pasted from a page may have a no-break space or a curly quote, which look right.
            let stray = self.text.get(at..).and_then(|rest| rest.chars().next()).filter(|first| !first.is_ascii());
            let hint = stray.map(|stray| format!(" (found U+{:04X}, which is not ASCII)", u32::from(stray)));
            Diagnostic::new(&self.name, format!("{message}{}", hint.unwrap_or_default())).at_byte(&self.text, at)
        })
    }

    pub fn locate(&self, config_error: ConfigError) -> Diagnostic {
        let diagnostic = Diagnostic::new(&self.name, config_error.message);
        let Some(root) = DeTable::parse(&self.text).ok().filter(|_| !self.text.is_empty()) else { return diagnostic };
        let root = DeValue::Table(root.into_inner());
        let (mut value, mut offset) = (&root, 0);
        for key in &config_error.path {
            let by_index = || value.get(key.parse::<usize>().ok()?);
            let Some(inner) = value.get(key.as_str()).or_else(by_index) else { break };
            (value, offset) = (inner.get_ref(), inner.span().start);
        }
        diagnostic.at_byte(&self.text, offset)
    }
}

/// Shortens serde's "unknown field `a`, expected one of `b`, `c`" to the likely one.
fn with_nearest_name(message: &str) -> Option<String> {
    let (unknown, expected) = message.split_once(", expected").filter(|_| message.starts_with("unknown "))?;
    let near = nearest(unknown.split('`').nth(1)?, expected.split('`').skip(1).step_by(2))?;
    Some(format!("{}; did you mean `{near}`?", unknown.replace("unknown field", "unknown key")))
}

/// Serde quotes text that stands where a table belongs, as a key does in `tenants.alice = "KEY"`.
fn without_value(message: &str) -> Option<String> {
    let (_, expected) = message.strip_prefix("invalid type: string ")?.rsplit_once(", expected ")?;
    Some(format!(
        "invalid type: string, expected {}",
        if expected.starts_with("struct ") { "a table" } else { expected }
    ))
}
