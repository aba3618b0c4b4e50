//! Takes what the gateway added to a request out of a worker's error. SGLang quotes the whole body in a 400.

use bytes::Bytes;
use serde_json::{Map, Value};

use crate::engine::sanitize;
use crate::json::{Edits, Object};

const MASK: &str = "[removed]";
const QUOTES: [char; 3] = ['"', '\'', '\\'];
/// A shorter value would match the error's own words.
const MIN_VALUE: usize = 4;
/// A batch has a room for each prompt. Those past this many go with their field, or not at all.
const MAX_VALUES: usize = 64;

pub struct Redactor {
    fields: Vec<String>,
    /// The hosts, ports, rooms and ids within them, which an error may also name alone.
    values: Vec<String>,
}

impl Redactor {
    /// `None` if the edits add nothing that is private.
    pub fn new(edits: &Edits) -> Option<Self> {
        let empty = Object::parse(Bytes::from_static(b"{}")).expect("an object");
        let added: Map<String, Value> = serde_json::from_slice(&edits.joined(&empty)).ok()?;
        let mut redactor = Self { fields: Vec::new(), values: Vec::new() };
        for (name, value) in added.into_iter().filter(|(name, _)| sanitize::is_private_field(name)) {
            redactor.collect(&name, &value);
            redactor.fields.push(name);
        }
        (!redactor.fields.is_empty()).then_some(redactor)
    }

    /// Redacts an error's whole body, or some lines of a stream. Bytes with nothing to hide stay as they are.
    pub fn body(&self, body: &[u8]) -> Bytes {
        if let Some(document) = self.document(body) {
            return document.into();
        }
        let lines = body.split_inclusive(|byte| *byte == b'\n').map(|line| {
            let data = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii);
            if let Some(redacted) = data.and_then(|data| self.document(data)) {
                return [b"data: ", &redacted[..], &line[line.trim_ascii_end().len()..]].concat();
            }
            let text = String::from_utf8_lossy(line);
            let redacted = self.text(&text);
            if redacted == text { line.to_vec() } else { redacted.into() }
        });
        lines.collect::<Vec<_>>().concat().into()
    }

    pub fn text(&self, text: &str) -> String {
        let text = self.fields.iter().fold(text.to_owned(), |text, field| without_field(&text, field));
        self.values.iter().fold(text, |text, value| without_word(&text, value))
    }

    /// `None` if the text is not JSON.
    fn document(&self, text: &[u8]) -> Option<Vec<u8>> {
        let original: Value = serde_json::from_slice(text).ok()?;
        let mut redacted = original.clone();
        self.redact(&mut redacted);
        Some(if redacted == original { text.to_vec() } else { redacted.to_string().into() })
    }

    fn redact(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact(item)),
            Value::Object(fields) => {
                fields.retain(|name, _| !self.fields.contains(name));
                fields.values_mut().for_each(|field| self.redact(field));
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn collect(&mut self, name: &str, value: &Value) {
        let text = match value {
            Value::Array(items) => return items.iter().for_each(|item| self.collect(name, item)),
            Value::Object(fields) => return fields.iter().for_each(|(name, field)| self.collect(name, field)),
            Value::String(text) => text.clone(),
            Value::Number(number) if name.ends_with("port") || name.ends_with("room") => number.to_string(),
            Value::Null | Value::Bool(_) | Value::Number(_) => return,
        };
        if text.len() >= MIN_VALUE && self.values.len() < MAX_VALUES && !self.values.contains(&text) {
            self.values.push(text);
        }
    }
}

/// Removes each `'field': value` and `field=value`, in Python's spelling or JSON's.
fn without_field(mut rest: &str, field: &str) -> String {
    let mut kept = String::new();
    while let Some((before, after)) = rest.split_once(field) {
        match after.trim_start_matches(QUOTES).strip_prefix([':', '=']) {
            Some(value) => {
                kept += before.trim_end_matches(QUOTES).trim_end_matches([',', ' ']);
                rest = after_value(value.trim_start());
            }
            None => {
                kept.extend([before, field]);
                rest = after;
            }
        }
    }
    kept + rest
}

/// The values that we add have no comma or space outside brackets.
fn after_value(text: &str) -> &str {
    let mut depth = 0;
    for (at, c) in text.char_indices() {
        match c {
            '[' | '{' => depth += 1,
            ']' | '}' if depth > 0 => depth -= 1,
            ']' | '}' | ')' | ',' | ' ' | '\n' if depth == 0 => return &text[at..],
            _ => {}
        }
    }
    ""
}

fn without_word(mut rest: &str, word: &str) -> String {
    let mut kept = String::new();
    while let Some((before, after)) = rest.split_once(word) {
        let is_within_another = before.ends_with(char::is_alphanumeric) || after.starts_with(char::is_alphanumeric);
        kept.extend([before, if is_within_another { word } else { MASK }]);
        rest = after;
    }
    kept + rest
}
