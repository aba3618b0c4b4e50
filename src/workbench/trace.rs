//! Reads a trace: a JSON line for each request, in Mooncake's format or in the one that the gateway records.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::workload::Arrival;
use crate::clock::Seconds;
use crate::error::{Diagnostic, excerpt};
use crate::observe::Recorded;
use crate::request::{BYTES_PER_TOKEN, Block, Prompt, PromptHasher, Route, route};

/// The tokens that an id stands for in Mooncake's own traces.
pub const ID_TOKENS: u32 = 512;
/// Beyond any model's context, and a bound on the work that one line can cause.
pub(super) const MAX_TOKENS: u32 = 20_000_000;
/// A century. Far beyond that, a time is too coarse for a step to add to it.
const MAX_SPAN: Seconds = 3e9;

impl Recorded {
    fn into_arrival(self, block_tokens: u32) -> Result<Arrival, String> {
        if self.input_length.max(self.output_length) > MAX_TOKENS {
            return Err(format!("a length is over {MAX_TOKENS} tokens"));
        }
        let blocks = match self.version {
            0 => self.blocks_from_ids(block_tokens)?,
            1..=Self::VERSION => self.prefixes.iter().map(|&(hash, end)| Block { hash, end }).collect(),
            newer => return Err(format!("version {newer} of the format needs a newer shunter")),
        };
        if !blocks.iter().map(|block| block.end).chain([self.input_length]).is_sorted() {
            return Err("the prefixes do not grow towards `input_length`".into());
        }
        let prompt = Prompt { tokens: self.input_length, blocks };
        let path = self.route.as_deref().unwrap_or(route::CHAT.path);
        let route = Route::find(&Method::POST, path).ok_or_else(|| format!("`{}` is not a route", excerpt(path)))?;
        let is_invalid = |(name, value): &(&String, &String)| {
            name.parse::<HeaderName>().is_err() || value.parse::<HeaderValue>().is_err()
        };
        if let Some((name, _)) = self.headers.iter().find(is_invalid) {
            return Err(format!("the header `{}` is not valid", excerpt(name)));
        }
        Ok(Arrival {
            at: self.timestamp / 1e3,
            route,
            prompt,
            output: self.output_length,
            stream: self.stream.unwrap_or(true),
            session: self.session,
            tenant: self.tenant.clone(),
            model: self.model.as_deref().map(Into::into),
            line: Some(Arc::new(Self { hash_ids: Vec::new(), prefixes: Vec::new(), ..self })),
        })
    }

    /// Stands in text for each id, so that the prompt is cut into blocks just as a live one would be.
    fn blocks_from_ids(&self, block_tokens: u32) -> Result<Vec<Block>, String> {
        let (ids, tokens) = (self.hash_ids.len() as u32, self.input_length);
        // A last, partial block may or may not have an id.
        if !(0..=1).contains(&(i64::from(ids) - i64::from(tokens / block_tokens))) {
            return Err(format!(
                "{ids} `hash_ids` do not fit {tokens} tokens in blocks of {block_tokens}; is --block-tokens right?"
            ));
        }
        let (mut hasher, mut left) = (PromptHasher::new(0), self.input_length);
        for id in &self.hash_ids {
            let bytes = left.min(block_tokens) as usize * BYTES_PER_TOKEN;
            hasher.push(&id.to_le_bytes().repeat(bytes.div_ceil(8))[..bytes]);
            left = left.saturating_sub(block_tokens);
        }
        Ok(hasher.finish().blocks)
    }
}

/// The arrivals in order of time. A Mooncake id stands for `block_tokens` tokens.
pub fn parse(file: &str, text: &str, block_tokens: u32) -> Result<Vec<Arrival>, Diagnostic> {
    let mut arrivals = read_lines(file, text, |line: Recorded| line.into_arrival(block_tokens))?;
    // The gateway writes each line when its request ends.
    arrivals.sort_by(|a, b| a.at.total_cmp(&b.at));
    let start = arrivals.first().ok_or_else(|| Diagnostic::new(file, "the trace has no request"))?.at;
    arrivals.iter_mut().for_each(|arrival| arrival.at -= start);
    if arrivals.iter().any(|arrival| arrival.at > MAX_SPAN) {
        return Err(Diagnostic::new(file, "the trace spans over a century; a `timestamp` is in milliseconds"));
    }
    Ok(arrivals)
}

/// Converts each JSON line of a file, and points at the one that is wrong.
pub(super) fn read_lines<Line: DeserializeOwned, T>(
    file: &str,
    text: &str,
    convert: impl Fn(Line) -> Result<T, String>,
) -> Result<Vec<T>, Diagnostic> {
    let read = |(number, line)| {
        let at =
            |column, message: &str| Diagnostic { position: Some((number, column)), ..Diagnostic::new(file, message) };
        let line = serde_json::from_str(line).or_else(|strict| read_leniently(line, strict)).map_err(|error| {
            let hint = if error.is_data() { "" } else { "; a trace has one JSON object on each line" };
            at(
                error.column().max(1),
                &format!("{}{hint}", error.to_string().split(" at line ").next().unwrap_or_default()),
            )
        })?;
        convert(line).map_err(|message| at(1, &message))
    };
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(read).collect()
}

/// Reads a line as pandas writes it, with `6758.0` for a whole number and `null` for what is absent.
fn read_leniently<Line: DeserializeOwned>(line: &str, strict: serde_json::Error) -> serde_json::Result<Line> {
    let written: Value = serde_json::from_str(line)?;
    let mut tidied = written.clone();
    tidy(&mut tidied);
    // Only the strict error has a column.
    if tidied == written { Err(strict) } else { serde_json::from_value(tidied) }
}

fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(tidy);
        }
        Value::Number(number) if number.is_f64() => match number.as_f64().filter(|float| float.fract() == 0.0) {
            Some(whole) if (0.0..u64::MAX as f64).contains(&whole) => *value = (whole as u64).into(),
            _ => {}
        },
        _ => {}
    }
}
