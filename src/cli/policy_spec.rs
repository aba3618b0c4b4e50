//! A policy as the command line names it: `NAME` or `NAME:key=value,key=value`.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::Value;

#[derive(Clone)]
pub struct PolicySpec {
    /// As it was typed.
    pub text: String,
    pub name: String,
    pub params: BTreeMap<String, Value>,
}

impl FromStr for PolicySpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, params) = text.rsplit_once(':').filter(|(_, params)| params.contains('=')).unwrap_or((text, ""));
        let param = |pair: &str| {
            let (key, value) = pair.split_once('=').ok_or_else(|| format!("`{pair}` is not name=value"))?;
            Ok((key.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
        };
        let params = params.split_terminator(',').map(param).collect::<Result<_, String>>()?;
        Ok(Self { text: text.into(), name: name.into(), params })
    }
}
