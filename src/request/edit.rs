//! Changes to a request, after which all that was read from it is true again.

use super::prompt::NAMESPACE;
use super::{Kind, Request, Sampling, batch_size, named_model, named_rank};
use crate::error::Refusal;
use crate::json::{Object, Value};

/// Every name under which some engine takes a limit on new tokens.
const LIMITS: [&str; 5] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"];

impl Request {
    pub fn has_body(&self) -> bool {
        self.body.size() > 0
    }

    /// Sets a top-level field to valid JSON, or removes it. The request must have a body.
    pub fn set_field(&mut self, name: &str, json: Option<&[u8]>) -> Result<(), Refusal> {
        match json {
            Some(json) => self.body.set(name, json),
            None => self.body.remove(name),
        }
        match name {
            "model" => self.model = named_model(&self.body)?,
            "stream" => self.stream = self.body.get("stream").is_some_and(Value::is_true),
            "sampling_params" => self.sampling = Sampling::of(self.route, &self.body),
            "routed_dp_rank" | "data_parallel_rank" => self.reread_rank()?,
            _ => {}
        }
        if self.route.prompt.contains(&name) || name == "input_embeds" {
            self.batch_size = batch_size(self.route, &self.body);
        }
        if self.route.prompt.contains(&name) || NAMESPACE.contains(&name) {
            self.prompt.take();
        }
        Ok(())
    }

    pub fn reread_rank(&mut self) -> Result<(), Refusal> {
        self.rank = named_rank(&self.headers, &self.body)?;
        Ok(())
    }

    /// The most new tokens that any engine could take it to allow for one answer. `None` if some engine could find no limit.
    pub fn output_limit(&self) -> Option<f64> {
        let names = self.limit_names();
        if !self.route.has_sampling_params() {
            return loosest_limit(&self.body, names);
        }
        let mut limits = Vec::new();
        self.body.get("sampling_params")?.for_each_item(|params| {
            limits.push(self.body.nested(params).and_then(|params| loosest_limit(&params, names)));
        });
        limits.into_iter().reduce(|a, b| Some(a?.max(b?)))?
    }

    /// Sets the limit under every name that the request uses, and under the route's own if it uses none of those.
    /// `None` removes them all. A route that generates nothing has no limit to set.
    pub fn set_output_limit(&mut self, limit: Option<u64>) -> Result<(), Refusal> {
        let names = self.limit_names();
        let mut digits = itoa::Buffer::new();
        let limit = limit.map(|limit| digits.format(limit).as_bytes());
        if !self.route.generates() {
            return Ok(());
        }
        if !self.route.has_sampling_params() {
            set_limits(&mut self.body, names, limit);
            return Ok(());
        }
        let none = Object::parse(r#"{"sampling_params":{}}"#.into()).expect("valid JSON");
        let owner = if self.body.get("sampling_params").is_some() { &self.body } else { &none };
        let all = owner.get("sampling_params").expect("a field that is there");
        let mut items = Vec::new();
        all.for_each_item(|params| items.push(owner.nested(params)));
        let mut edited = Vec::new();
        for params in items {
            let mut params = params.ok_or_else(|| Refusal::invalid("`sampling_params` must be an object."))?;
            set_limits(&mut params, names, limit);
            edited.push(params.text().to_vec());
        }
        let edited = edited.join(&b',');
        let edited = if all.inside_array().is_some() { [b"[", &edited[..], b"]"].concat() } else { edited };
        self.set_field("sampling_params", Some(&edited))
    }

    /// The names of the limit that the route's engines read. The first is the usual one.
    fn limit_names(&self) -> &'static [&'static str] {
        match self.route.kind {
            Kind::Chat => &["max_tokens", "max_completion_tokens"],
            Kind::Completion | Kind::Messages => &["max_tokens"],
            Kind::Responses => &["max_output_tokens"],
            Kind::Generate => &["max_new_tokens"],
            Kind::Pooling | Kind::Utility => &[],
        }
    }
}

/// Some engines take 0 or -1 for no limit, and some read numbers in spellings that we do not.
fn loosest_limit(object: &Object, names: &[&str]) -> Option<f64> {
    names.iter().find_map(|name| object.get(name))?;
    let mut stated = LIMITS.iter().filter_map(|name| object.get(name));
    stated.try_fold(0.0, |loosest, value| Some(value.as_number().filter(|limit| *limit >= 1.0)?.max(loosest)))
}

fn set_limits(object: &mut Object, names: &[&str], limit: Option<&[u8]>) {
    let is_stated = names.iter().any(|name| object.get(name).is_some());
    for name in LIMITS {
        if object.get(name).is_some() || (!is_stated && name == names[0]) {
            match limit {
                Some(limit) => object.set(name, limit),
                None => object.remove(name),
            }
        }
    }
}
