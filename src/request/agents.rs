//! What coding agents add to a request that is no part of its prompt.

use std::borrow::Cow;

use memchr::memmem;

use crate::json::{Object, Value};

/// Claude Code starts `system` with such a line, and part of it changes with each request.
const BILLING_LINE: &str = "x-anthropic-billing-header";

/// Whether the engines leave this key's value out of the prompt. It lies `depth` containers deep in the body's `field`.
pub(super) fn is_note(field: &str, key: &[u8], depth: usize) -> bool {
    let is_of_an_item = depth == 2;
    match key {
        // Agents move these marks along with each turn. Deeper within a tool they would name a parameter.
        b"cache_control" | b"prompt_cache_breakpoint" => field != "tools" || is_of_an_item,
        b"id" | b"status" | b"internal_chat_message_metadata_passthrough" => field == "input" && is_of_an_item,
        _ => false,
    }
}

/// The JSON of `system` without Claude Code's billing line, or `None` if it has no such line.
pub fn system_without_billing(body: &Object) -> Option<Vec<u8>> {
    let system = body.get("system").filter(|system| memmem::find(system.text(), BILLING_LINE.as_bytes()).is_some())?;
    if system.inside_array().is_none() {
        return Some(serde_json::Value::from(after_billing(system)?).to_string().into());
    }
    let mut blocks = Vec::new();
    let mut is_changed = false;
    system.for_each_item(|block| {
        let rest = body.nested(block).and_then(|block| after_billing(block.get("text")?));
        is_changed |= rest.is_some();
        match rest {
            None => blocks.push(Cow::Borrowed(block.text())),
            Some(rest) if rest.is_empty() => {}
            Some(rest) => {
                blocks.push(serde_json::json!({"type": "text", "text": rest}).to_string().into_bytes().into())
            }
        }
    });
    // A run of integers comes as one item, with its last comma. The engine is left to refuse such a list.
    let is_well_formed = blocks.iter().all(|block| block.starts_with(b"{"));
    (is_changed && is_well_formed).then(|| [b"[", &blocks.join(&b',')[..], b"]"].concat())
}

/// What follows the billing line, if the text starts with one.
fn after_billing(text: Value) -> Option<String> {
    text.text().strip_prefix(b"\"")?.strip_prefix(BILLING_LINE.as_bytes())?;
    Some(text.as_str()?.split_once('\n').map_or("", |(_, rest)| rest).into())
}
