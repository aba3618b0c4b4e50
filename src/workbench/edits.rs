//! What a case expects `on_request` to have made of its request.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::request::Request;

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct ExpectedEdits {
    fields: BTreeMap<String, Value>,
    no_fields: Vec<String>,
    headers: BTreeMap<String, String>,
    no_headers: Vec<String>,
    model: Option<String>,
    tag: Option<String>,
    batch: Option<bool>,
}

impl ExpectedEdits {
    pub fn check(&self, request: &Request) -> Result<()> {
        ensure!(*self != Self::default(), "it expects nothing");
        let field = |name: &str| request.body.get(name).and_then(|value| serde_json::from_slice(value.text()).ok());
        for (name, expected) in &self.fields {
            compare(name, Some(expected.clone()), field(name))?;
        }
        for name in &self.no_fields {
            compare(name, None, field(name))?;
        }
        for (name, expected) in &self.headers {
            compare(name, Some(expected.as_str().into()), request.header(name).map(Value::from))?;
        }
        for name in &self.no_headers {
            compare(name, None, request.header(name).map(Value::from))?;
        }
        if let Some(model) = &self.model {
            compare("model", Some(model.as_str().into()), request.model.as_deref().map(Value::from))?;
        }
        if let Some(tag) = &self.tag {
            compare("tag", Some(tag.as_str().into()), Some(request.tag.as_deref().unwrap_or_default().into()))?;
        }
        if let Some(is_batch) = self.batch {
            compare("batch", Some(is_batch.into()), Some(request.is_batch.into()))?;
        }
        Ok(())
    }
}

/// Numbers are equal whether or not they are written with a fraction.
fn compare(name: &str, expected: Option<Value>, got: Option<Value>) -> Result<()> {
    let number = |value: &Option<Value>| value.as_ref()?.as_f64();
    let is_same = expected == got || (number(&expected).is_some() && number(&expected) == number(&got));
    let show = |value: &Option<Value>| value.as_ref().map_or("absent".into(), Value::to_string);
    ensure!(is_same, "expected `{name}` to be {}, but it is {}", show(&expected), show(&got));
    Ok(())
}
