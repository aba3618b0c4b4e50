//! A model's chat template, rendered as the engines render it through `transformers`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Value};

use super::messages::{TemplateTraits, pairs, prepare};
use crate::config::Files;
use crate::engine::event::ChatStyle;
use crate::json::Object;

/// Instructions for one rendering: enough for thousands of messages.
const FUEL: u64 = 20_000_000;
const CHAT: &str = "chat";

pub struct Template {
    jinja: Environment<'static>,
    traits: TemplateTraits,
}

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
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        jinja.add_template_owned(CHAT, source).context("the chat template")?;
        let traits = TemplateTraits { takes_parts: takes_parts(&jinja), knows_developer };
        Ok(Some(Self { jinja, traits }))
    }

    /// `None` if the chat has more than text in it, or the template refuses it.
    pub fn render(&self, body: &Object, style: ChatStyle) -> Option<String> {
        let field = |name| serde_json::from_slice::<Value>(body.get(name)?.text()).ok();
        let continues = field("continue_final_message").is_some_and(|value| value.is_true());
        let messages = prepare(&field("messages")?, style, self.traits, continues)?;
        let mut context = BTreeMap::from([
            (Value::from("add_generation_prompt"), field("add_generation_prompt").unwrap_or(true.into())),
            (Value::from("tools"), field("tools").filter(Value::is_true).unwrap_or(().into())),
        ]);
        context
            .extend(["documents", "reasoning_effort"].into_iter().filter_map(|name| Some((name.into(), field(name)?))));
        context.extend(field("chat_template_kwargs").and_then(|extra| pairs(&extra)).unwrap_or_default());
        context.insert("messages".into(), messages.into());
        self.jinja.get_template(CHAT).ok()?.render(context).ok()
    }
}

/// Whether the template prints the text of a message's parts, rather than failing or printing the list itself.
fn takes_parts(jinja: &Environment) -> bool {
    let chat = r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "WORD", "MARK": 0}]}]}"#;
    let render = || jinja.get_template(CHAT).ok()?.render(serde_json::from_str::<Value>(chat).ok()?).ok();
    render().is_some_and(|text| text.contains("WORD") && !text.contains("MARK"))
}

/// Jinja's own, without the escapes that make it safe within HTML.
fn to_json(value: &Value, indent: Option<Value>, options: Kwargs) -> Result<String, minijinja::Error> {
    const ESCAPES: [(&str, &str); 4] = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    options.get::<Option<bool>>("ensure_ascii")?;
    let escaped = minijinja::filters::tojson(value, indent, options)?.to_string();
    let plain = |text: &str| ESCAPES.iter().fold(text.to_owned(), |text, (escape, plain)| text.replace(escape, plain));
    Ok(Vec::from_iter(escaped.split("\\\\").map(plain)).join("\\\\"))
}
