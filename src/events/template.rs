//! A model's chat template, rendered as the engines render it through `transformers`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Value};

use crate::config::Files;
use crate::json::Object;

/// Instructions for one rendering: enough for thousands of messages.
const FUEL: u64 = 20_000_000;
const CHAT: &str = "chat";

pub struct Template(Environment<'static>);

impl Template {
    /// `None` for a model that has none.
    pub fn load(folder: &Path, files: &mut Files) -> Result<Option<Self>> {
        let config = files.read(folder.join("tokenizer_config.json"))?;
        let config: serde_json::Value = serde_json::from_str(&config).context("tokenizer_config.json")?;
        let stated = &config["chat_template"];
        let default = stated.as_array().and_then(|named| named.iter().find(|it| it["name"] == "default"));
        let stated = default.map_or(stated, |default| &default["template"]).as_str().map(String::from);
        let Some(source) = files.read(folder.join("chat_template.jinja")).ok().or(stated) else { return Ok(None) };

        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        for (name, token) in config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(token) = token.as_str().or(token["content"].as_str()) {
                jinja.add_global(name.clone(), token.to_owned());
            }
        }
        // These tags only mark the model's own words, for training.
        let source = source.replace(" endgeneration ", " endwith ");
        let source = source.replace("{% generation ", "{% with ").replace("{%- generation ", "{%- with ");
        jinja.add_template_owned(CHAT, source).context("the chat template")?;
        Ok(Some(Self(jinja)))
    }

    /// `None` if the chat has more than text in it, or the template refuses it.
    pub fn render(&self, body: &Object) -> Option<String> {
        let field = |name| serde_json::from_slice::<Value>(body.get(name)?.text()).ok();
        let messages: Option<Vec<_>> = field("messages")?.try_iter().ok()?.map(|it| message(&it)).collect();
        let mut context = BTreeMap::from([
            (Value::from("add_generation_prompt"), field("add_generation_prompt").unwrap_or(true.into())),
            (Value::from("tools"), field("tools").filter(Value::is_true).unwrap_or(().into())),
        ]);
        context
            .extend(["documents", "reasoning_effort"].into_iter().filter_map(|name| Some((name.into(), field(name)?))));
        context.extend(field("chat_template_kwargs").and_then(|extra| pairs(&extra)).unwrap_or_default());
        context.insert("messages".into(), messages?.into());
        self.0.get_template(CHAT).ok()?.render(context).ok()
    }
}

/// The engines hand a template its content as one string, and a tool call's arguments parsed.
fn message(message: &Value) -> Option<Value> {
    let content = message.get_attr("content").ok()?;
    let content = match content.kind() {
        ValueKind::String => content,
        ValueKind::Seq => {
            let text = |part: Value| Some(part.get_attr("text").ok()?.as_str()?.to_owned());
            content.try_iter().ok()?.map(text).collect::<Option<Vec<_>>>()?.join("\n").into()
        }
        _ => "".into(),
    };
    let (message, calls) = (with(message, "content", content)?, message.get_attr("tool_calls").ok()?);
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

fn pairs(map: &Value) -> Option<Vec<(Value, Value)>> {
    Some(map.as_object()?.try_iter_pairs()?.collect())
}

fn with(map: &Value, key: &str, value: Value) -> Option<Value> {
    Some(Value::from_pairs(pairs(map)?.into_iter().chain([(key.into(), value)])))
}

/// Jinja's own, without the escapes that make it safe within HTML.
fn to_json(value: &Value, indent: Option<Value>, options: Kwargs) -> Result<String, minijinja::Error> {
    const ESCAPES: [(&str, &str); 4] = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    options.get::<Option<bool>>("ensure_ascii")?;
    let escaped = minijinja::filters::tojson(value, indent, options)?.to_string();
    let plain = |text: &str| ESCAPES.iter().fold(text.to_owned(), |text, (escape, plain)| text.replace(escape, plain));
    Ok(Vec::from_iter(escaped.split("\\\\").map(plain)).join("\\\\"))
}
