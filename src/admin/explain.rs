//! `POST /explain`, whose body and headers are those of the request to explain, and `POST /explain/policy`, whose body
//! is a `Proposal`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::config::Files;
use crate::control::{ServedPool, Settings, Snapshot, Tenant};
use crate::error::{Refusal, excerpt, suggestion};
use crate::pipeline;
use crate::policy::{HookStop, Params, Policy, Side};
use crate::request::route::CHAT;
use crate::request::{Request, Route};
use crate::scheduler::Explanation;

/// The route that a field gives away, where none is named. The first counts, as a response may also have a `prompt` or a
/// `text`.
const ROUTE_BY_FIELD: [(&str, &str); 5] = [
    ("messages", "/v1/chat/completions"),
    ("input", "/v1/responses"),
    ("prompt", "/v1/completions"),
    ("text", "/generate"),
    ("input_ids", "/generate"),
];

#[derive(Serialize, Deserialize)]
pub struct Explained {
    /// A sentence on each thing that happens to the request before it reaches a pool.
    #[serde(default)]
    pub steps: Vec<String>,
    #[serde(flatten)]
    pub placement: Explanation,
}

/// A request, and a policy to try on it in place of the one in force.
#[derive(Serialize, Deserialize)]
pub struct Proposal {
    /// The request's body.
    pub request: String,
    /// A shipped policy's name, or one of `files`.
    pub policy: String,
    pub params: Params,
    /// The script and its imports. The gateway reads none from its own disk.
    pub files: BTreeMap<PathBuf, String>,
}

impl Proposal {
    fn open(body: &[u8]) -> Result<(Vec<u8>, Policy), Refusal> {
        let invalid = |error: &dyn Display| Refusal::invalid(error.to_string());
        let Self { request, policy, params, files } = serde_json::from_slice(body).map_err(|error| invalid(&error))?;
        let policy = Policy::load(&policy, &params, &mut Files::sealed(files)).map_err(|error| invalid(&error))?;
        Ok((request.into(), policy))
    }
}

/// The query may give a `path`, a `tenant`, and any number of `header`s, for those that the caller cannot send.
pub fn explain(snapshot: &Snapshot, mut head: Parts, mut body: Vec<u8>) -> Result<Explained, Refusal> {
    let mut proposed = None;
    if head.uri.path().ends_with("/policy") {
        let (request, policy) = Proposal::open(&body)?;
        (body, proposed) = (request, Some(policy));
    }
    if snapshot.settings.admin_token.is_some() {
        head.headers.remove(AUTHORIZATION);
    }
    let (mut path, mut tenant) = (None::<Cow<str>>, None);
    for (key, value) in url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()) {
        match &*key {
            "path" => path = Some(value),
            "tenant" => tenant = Some(known_tenant(&snapshot.settings, &value)?),
            "header" => head.headers.extend([header(&value)?]),
            _ => return Err(Refusal::invalid("The query takes only `path`, `tenant` and `header`.")),
        }
    }
    let Request { headers, body, .. } = Request::parse(CHAT, head.headers, body.into(), None)?;
    let guess = ROUTE_BY_FIELD.iter().find(|(field, _)| body.get(field).is_some()).map(|(_, path)| *path);
    let route = path.as_deref().or(guess).map_or(Ok(CHAT), route)?;
    let mut request = Request::new(route, headers, body, tenant.map(|tenant| tenant.name.clone()))?;
    if let Some(tenant) = tenant {
        request.isolate(&tenant.cache_salt);
    }

    let outcome = snapshot.settings.explain_hook(request);
    let mut steps = Vec::from_iter(outcome.steps.iter().map(|step| format!("on_request {step}")));
    if let Err(stop) = outcome.result {
        let mut refusal = stop.refusal();
        refusal.message = match stop {
            HookStop::Rejected(_) => format!("on_request would refuse it with {}: {}", refusal.status, refusal.message),
            HookStop::Failed(error) => format!("on_request would fail, and the request get 500: {error}"),
        };
        return Err(Refusal { status: StatusCode::UNPROCESSABLE_ENTITY, ..refusal });
    }
    if let Some(tenant) = tenant {
        steps.push(tenant.status().to_string());
        steps.extend(
            tenant.would_refuse(&outcome.request).map(|refusal| format!("It would get 429: {}", refusal.message)),
        );
    }
    let (served, request) = pipeline::preview(snapshot, outcome.request, tenant, &mut steps)?;
    let ServedPool { pool, models, .. } = &**served;
    if let Some(model) = request.model.as_deref().filter(|model| served.lacks(model)) {
        steps.push(format!("Warning: no worker of pool {} lists the model `{}`.", pool.name, excerpt(model)));
    }
    if let Some(tokenizer) = snapshot.settings.tokenizer(pool) {
        tokenizer.read(&request, models);
    }
    let now = clock::now();
    let routing = pool.routing(request.into(), now);
    let mut placement = pool.explain(&routing, now);
    if let Some(policy) = proposed {
        let verdicts =
            Vec::from_iter(placement.legs.iter().map(|leg| &*leg.verdict).chain(placement.refusal.as_deref()));
        steps.push(format!("The policy in force, {}, would say: {}.", placement.policy, verdicts.join(", and ")));
        if policy.reads_prompt && !pool.policy.reads_prompt {
            steps.push("Warning: the policy in force reads no prompts, so nothing is known to be cached.".into());
        }
        placement = pool.under(policy).explain(&routing, now);
    } else if routing.side == Some(Side::Candidate) {
        steps.push("Its conversation falls to the pool's candidate policy.".into());
    }
    Ok(Explained { steps, placement })
}

fn route(path: &str) -> Result<&'static Route, Refusal> {
    let unknown = || Refusal::invalid(format!("`{}` is not an inference route.", excerpt(path)));
    Route::find(&Method::POST, path).ok_or_else(unknown)
}

fn known_tenant<'a>(settings: &'a Settings, name: &str) -> Result<&'a Tenant, Refusal> {
    let tenants = &settings.config.tenants;
    settings.tenants.values().map(|tenant| &**tenant).find(|tenant| &*tenant.name == name).ok_or_else(|| {
        let near = suggestion(excerpt(name), tenants.keys().map(String::as_str));
        Refusal::invalid(format!("The config has no tenant `{}`{near}", excerpt(name)))
    })
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), Refusal> {
    let parse = |(name, value): (&str, &str)| {
        HeaderName::try_from(name.trim()).ok().zip(HeaderValue::from_bytes(value.trim().as_bytes()).ok())
    };
    let malformed = || Refusal::invalid(format!("`{}` is not a header, such as `x-tier: gold`.", excerpt(line)));
    line.split_once(':').and_then(parse).ok_or_else(malformed)
}
