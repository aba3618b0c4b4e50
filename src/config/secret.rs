//! Keys and tokens, given in the config or fetched from a file or a variable.

use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::files::Files;

/// A key, or where to find it. A file or variable may hold several, one to a line, with `#` comments.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a key, { file = \"path\" } or { env = \"NAME\" }")]
pub enum Secret {
    Text(String),
    File { file: PathBuf },
    Env { env: String },
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a key, { file = \"path\" }, { env = \"NAME\" } or a list of these")]
pub enum Secrets {
    Many(Vec<Secret>),
    One(Secret),
}

impl Secret {
    /// The variable `name`, if it is set.
    pub fn from_env(name: &str) -> Option<Self> {
        std::env::var_os(name).filter(|value| !value.is_empty()).map(|_| Self::Env { env: name.into() })
    }

    pub fn read_one(&self, files: &mut Files) -> Result<String, String> {
        only(self.read(files, 1)?)
    }

    /// A key, which may follow a scheme such as `Basic`.
    pub fn read_header(&self, files: &mut Files) -> Result<String, String> {
        only(self.read(files, 2)?)
    }

    fn read(&self, files: &mut Files, most_words: usize) -> Result<Vec<String>, String> {
        let (source, text) = match self {
            Self::Text(text) => ("the text".into(), text.clone()),
            Self::File { file } => (file.display().to_string(), files.read(file).map_err(|error| error.to_string())?),
            Self::Env { env } => {
                let value = std::env::var_os(env).ok_or_else(|| format!("${env} is not set"))?;
                (format!("${env}"), value.to_string_lossy().into())
            }
        };
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let words = Vec::from_iter(line.split_whitespace().take_while(|word| !word.starts_with('#')));
            if words.len() > most_words || !words.concat().bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(format!("line {number} of {source} is not one key of visible ASCII characters"));
            }
            keys.extend((!words.is_empty()).then(|| words.join(" ")));
        }
        if keys.is_empty() { Err(format!("{source} holds no key")) } else { Ok(keys) }
    }
}

fn only(keys: Vec<String>) -> Result<String, String> {
    let [key] = keys.try_into().map_err(|_| "expected one key, and found several")?;
    Ok(key)
}

impl Secrets {
    pub fn read(&self, files: &mut Files) -> Result<Vec<String>, String> {
        let secrets = match self {
            Self::Many(secrets) => secrets,
            Self::One(secret) => std::slice::from_ref(secret),
        };
        Ok(secrets.iter().map(|secret| secret.read(files, 1)).collect::<Result<Vec<_>, _>>()?.concat())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
