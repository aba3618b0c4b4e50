//! A chat's messages, changed as an engine changes them before it hands them to the template.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::engine::event::ChatStyle;

/// What a template can take, which the engines find out from its source.
#[derive(Clone, Copy)]
pub struct TemplateTraits {
    /// It loops over a message's parts, so they are not joined for it.
    pub takes_parts: bool,
    pub knows_developer: bool,
}

/// `None` if the chat has more than text in it. `continues` is whether the request continues its last message.
pub fn prepare(messages: &Value, style: ChatStyle, traits: TemplateTraits, continues: bool) -> Option<Vec<Value>> {
    let separator = (!traits.takes_parts).then_some(style.part_separator);
    let mut messages: Vec<_> = messages.try_iter().ok()?.map(|it| message(&it, separator)).collect::<Option<_>>()?;
    if style.developer_is_system && !traits.knows_developer && messages.iter().any(|it| has_role(it, "developer")) {
        messages = with_one_system_message(messages)?;
    }
    if let Some(last) = messages.last_mut().filter(|last| style.last_assistant_is_user && has_role(last, "assistant")) {
        let content = last.get_attr("content").ok()?;
        let has_reasoning = last.get_attr("reasoning_content").ok()?.as_str().is_some();
        if !continues && !has_reasoning && content.kind() == ValueKind::String {
            *last = plain_message("user", content);
        }
    }
    Some(messages)
}

/// A template gets content as one string if there is a `separator`, and a tool call's arguments parsed.
fn message(message: &Value, separator: Option<&str>) -> Option<Value> {
    let content = message.get_attr("content").ok()?;
    let content = match content.kind() {
        ValueKind::String => content,
        ValueKind::Seq => {
            let texts = texts(&content)?;
            separator.map_or(content, |separator| texts.join(separator).into())
        }
        _ => "".into(),
    };
    let calls = message.get_attr("tool_calls").ok()?;
    let message = with(message, "content", content)?;
    if calls.kind() != ValueKind::Seq {
        return Some(message);
    }
    let parsed = |call: &Value| {
        let function = call.get_attr("function").ok()?;
        let arguments = serde_json::from_str(function.get_attr("arguments").ok()?.as_str()?).ok()?;
        with(call, "function", with(&function, "arguments", arguments)?)
    };
    let calls = Vec::from_iter(calls.try_iter().ok()?.map(|call| parsed(&call).unwrap_or(call)));
    with(&message, "tool_calls", calls.into())
}

/// Makes system messages of the developer's. If that leaves one anywhere but first, all are merged at the start.
fn with_one_system_message(mut messages: Vec<Value>) -> Option<Vec<Value>> {
    for message in messages.iter_mut().filter(|message| has_role(message, "developer")) {
        *message = with(message, "role", "system".into())?;
    }
    if !messages.iter().skip(1).any(|message| has_role(message, "system")) {
        return Some(messages);
    }
    let mut contents = Vec::new();
    for system in messages.extract_if(.., |message| has_role(message, "system")) {
        contents.push(texts(&system.get_attr("content").ok()?)?.join("\n"));
    }
    contents.retain(|content| !content.is_empty());
    messages.insert(0, plain_message("system", contents.join("\n\n").into()));
    Some(messages)
}

/// The text of each part of a message's content, or `None` if a part is something else.
fn texts(content: &Value) -> Option<Vec<String>> {
    if let Some(text) = content.as_str() {
        return Some(vec![text.into()]);
    }
    content.try_iter().ok()?.map(|part| Some(part.get_attr("text").ok()?.as_str()?.to_owned())).collect()
}

fn has_role(message: &Value, role: &str) -> bool {
    message.get_attr("role").is_ok_and(|stated| stated.as_str() == Some(role))
}

fn plain_message(role: &str, content: Value) -> Value {
    Value::from_pairs([(Value::from("role"), Value::from(role)), (Value::from("content"), content)])
}

pub fn pairs(map: &Value) -> Option<Vec<(Value, Value)>> {
    Some(map.as_object()?.try_iter_pairs()?.collect())
}

fn with(map: &Value, key: &str, value: Value) -> Option<Value> {
    Some(Value::from_pairs(pairs(map)?.into_iter().chain([(key.into(), value)])))
}
