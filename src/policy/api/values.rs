//! A client's text and JSON as a script's values, cut to what a script may hold so that a client cannot make it fail.

use rhai::Dynamic;

use super::signature::or_unit;
use crate::json::Value;
use crate::policy::limits::{self, MAX_STRING};

pub fn text(text: Option<&str>) -> Dynamic {
    or_unit(text.map(|text| &text[..text.floor_char_boundary(MAX_STRING)]))
}

pub fn to_dynamic(value: Value) -> Dynamic {
    let start = &value.text()[..value.text().len().min(MAX_STRING)];
    let parsed =
        || serde_json::from_slice(start).ok().filter(limits::can_hold).or_else(|| value.as_number().map(Dynamic::from));
    let string = value.as_str().map(|string| text(Some(&string)));
    string.or_else(parsed).unwrap_or_else(|| text(Some(&String::from_utf8_lossy(start))))
}

/// Whether `to_dynamic` could give only the text with which the value starts.
pub fn is_cut(value: Value, read: &Dynamic) -> bool {
    match value.as_str() {
        Some(string) => string.len() > MAX_STRING,
        None => read.is_string(),
    }
}
