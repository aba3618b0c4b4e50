//! A request in the hands of `on_request`, and the rules for what may be changed in it.

use http::header::CONNECTION;
use http::{HeaderName, HeaderValue};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::engine::sanitize::{strips_field, strips_header};
use crate::error::{Refusal, excerpt};
use crate::request::{RANK_HEADER, Request};
use crate::upstream::is_hop_by_hop;

const MAX_TAG: usize = 64;
/// With the client's own 32 KiB, this keeps a head below the size at which engines hang up.
const MAX_HEADER_BYTES: usize = 8 * 1024;

/// Why an edit cannot be made, in words that quote no value.
pub type Forbidden = String;

pub struct Draft {
    pub request: Request,
    /// What has been done, in words, if anyone wants to know.
    pub steps: Option<Vec<String>>,
    /// The fields of which the script has been given only the start.
    pub cut_fields: Vec<String>,
    path: Option<String>,
    /// Kept apart from the prompt's hashes, which a change of model undoes.
    tokens: Option<u32>,
    header_bytes: usize,
}

impl Draft {
    pub fn new(request: Request, path: Option<String>, steps: Option<Vec<String>>) -> Self {
        let tokens = request.prompt.get().map(|prompt| prompt.tokens);
        Self { request, steps, cut_fields: Vec::new(), path, tokens, header_bytes: 0 }
    }

    pub fn path(&self) -> &str {
        self.path.as_deref().unwrap_or(self.request.route.path)
    }

    pub fn tokens(&mut self) -> u32 {
        *self.tokens.get_or_insert_with(|| self.request.prompt().tokens)
    }

    /// Sets a field to valid JSON, or removes it. A request with no JSON body stays as it is.
    pub fn set_field(&mut self, name: &str, json: Option<&[u8]>) -> Result<(), Forbidden> {
        if name == "cache_salt" {
            return Err("`cache_salt` keeps tenants apart, so a hook cannot change it".into());
        }
        if json.is_some() && self.cut_fields.iter().any(|cut| cut == name) {
            return Err("this field was too large to read whole, so setting it would lose the rest".into());
        }
        let is_there = self.request.body.fields().any(|(known, _)| known == name.as_bytes());
        if !self.request.has_body() || (json.is_none() && !is_there) {
            return Ok(());
        }
        self.request.set_field(name, json).map_err(|refusal| refusal.message)?;
        if self.request.route.prompt.contains(&name) {
            self.tokens = None;
        }
        self.note(|| match json {
            Some(json) => {
                let fate = fate(|trusted| strips_field(name.as_bytes(), trusted));
                format!("set `{name}` to {}{fate}", excerpt(&String::from_utf8_lossy(json)))
            }
            None => format!("removed `{name}`"),
        });
        Ok(())
    }

    /// Fails if the client has put its limit where none can be set.
    pub fn set_output_limit(&mut self, limit: Option<u64>) -> Result<(), Refusal> {
        self.request.set_output_limit(limit)?;
        if self.request.route.generates() {
            self.note(|| match limit {
                Some(limit) => format!("limited the answer to {limit} tokens"),
                None => "removed the limit on the answer".into(),
            });
        }
        Ok(())
    }

    /// Sets a header, or removes it. What is not printable ASCII is percent-encoded, so that a value stays one value.
    pub fn set_header(&mut self, name: &str, value: Option<&str>) -> Result<(), Forbidden> {
        let name = HeaderName::try_from(name).map_err(|_| "that is no name for a header")?;
        if is_the_gateways(&name) {
            return Err(format!("the gateway alone decides the header `{name}`"));
        }
        if let Some(value) = value {
            let value = utf8_percent_encode(value, CONTROLS).to_string();
            self.header_bytes += name.as_str().len() + value.len();
            if self.header_bytes > MAX_HEADER_BYTES {
                return Err("a hook may set 8 KiB of headers".into());
            }
            let fate = || fate(|trusted| strips_header(&name, trusted));
            self.note(|| format!("set the header `{name}` to `{}`{}", excerpt(&value), fate()));
            self.keep_end_to_end(&name);
            self.request.headers.insert(&name, HeaderValue::try_from(value).expect("printable ASCII"));
        } else if self.request.headers.remove(&name).is_some() {
            self.note(|| format!("removed the header `{name}`"));
        }
        if name == RANK_HEADER {
            self.request.reread_rank().map_err(|refusal| refusal.message)?;
        }
        Ok(())
    }

    /// A tag may come from a client and ends in logs and labels, so it is cut short, and odd characters become `_`.
    pub fn set_tag(&mut self, tag: &str) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "_-.:/".contains(c) { c } else { '_' };
        let tag: String = tag.chars().take(MAX_TAG).map(plain).collect();
        self.note(|| if tag.is_empty() { "removed the tag".into() } else { format!("tagged it `{tag}`") });
        self.request.tag = (!tag.is_empty()).then(|| tag.into());
    }

    pub fn set_batch(&mut self, is_batch: bool) {
        if std::mem::replace(&mut self.request.is_batch, is_batch) != is_batch {
            self.note(|| format!("marked it as {} traffic", if is_batch { "batch" } else { "interactive" }));
        }
    }

    /// A client could otherwise have the hook's header dropped, by naming it in `Connection`.
    fn keep_end_to_end(&mut self, name: &HeaderName) {
        let Some(options) = self.request.header(CONNECTION.as_str()) else { return };
        let is_named = |option: &&str| option.trim().eq_ignore_ascii_case(name.as_str());
        if options.split(',').any(|option| is_named(&option)) {
            let others = Vec::from_iter(options.split(',').filter(|option| !is_named(option))).join(",");
            self.request.headers.insert(CONNECTION, HeaderValue::try_from(others).expect("parts of a valid value"));
        }
    }

    fn note(&mut self, step: impl FnOnce() -> String) {
        if let Some(steps) = &mut self.steps {
            steps.push(step());
        }
    }
}

/// The headers that frame a message, or say who sent it.
fn is_the_gateways(name: &HeaderName) -> bool {
    let is_framing = matches!(
        name.as_str(),
        "host" | "content-encoding" | "content-length" | "content-type" | "expect" | "accept-encoding"
    );
    is_framing || is_hop_by_hop(name) || matches!(name.as_str(), "authorization" | "x-api-key" | "x-request-id")
}

/// What becomes of a field or header on the way to a worker, given whether it is stripped for a trusted key.
fn fate(is_stripped: impl Fn(bool) -> bool) -> &'static str {
    match (is_stripped(true), is_stripped(false)) {
        (true, _) => ", which is stripped on the way to a worker",
        (false, true) => ", which is stripped unless the tenant is trusted",
        (false, false) => "",
    }
}
