use std::collections::BTreeSet;
use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, ensure};

use super::policy_spec::PolicySpec;
use super::remote::{Address, Remote};
use super::terminal::{inert, print, table};
use crate::admin::explain::{Explained, Proposal};
use crate::config::Files;
use crate::policy::{Policy, TARGET_FACTS};
use crate::scheduler::{Candidate, Explanation, LegExplanation};

#[derive(clap::Args)]
#[command(after_help = r#"Example: shunter explain '{"model": "qwen", "prompt": "Hello"}' -H 'x-tier: gold'"#)]
pub struct Options {
    /// The request's body: JSON, a file that holds it, or - for standard input.
    #[arg(default_value = "-")]
    request: String,
    /// A header of the request. The flag repeats.
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The request's route [default: judged by the body's fields].
    #[arg(long)]
    path: Option<String>,
    /// The tenant whose request it is.
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Try this policy on the fleet as it is, in place of the one in force: a file or a shipped name.
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    policy: Option<PolicySpec>,
    /// Print JSON instead of tables.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: Address,
}

pub fn run(Options { request, header, path, tenant, policy, json, admin }: Options) -> Result<()> {
    let query = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(path.map(|path| ("path", path)))
        .extend_pairs(tenant.map(|tenant| ("tenant", tenant)))
        .extend_pairs(header.iter().map(|header| ("header", header)))
        .finish();
    let (route, body) = match policy {
        Some(policy) => ("/explain/policy", serde_json::to_vec(&propose(policy, body(request)?)?)?),
        None => ("/explain", body(request)?),
    };
    let explanation: Explained = Remote::new(admin)?.ask("POST", &format!("{route}?{query}"), &body)?;
    print(&if json { serde_json::to_string(&explanation)? } else { inert(&describe(&explanation)) }).map(drop)
}

/// Loading the script here finds its imports, and its mistakes.
fn propose(PolicySpec { name, params, .. }: PolicySpec, request: Vec<u8>) -> Result<Proposal> {
    let mut files = Files::default();
    Policy::load(&name, &params, &mut files)?;
    Ok(Proposal { request: String::from_utf8(request)?, policy: name, params, files: files.contents() })
}

fn body(request: String) -> Result<Vec<u8>> {
    if request.trim_start_matches('\u{feff}').trim_start().starts_with(['{', '[']) {
        return Ok(request.into());
    }
    if request != "-" {
        return std::fs::read(&request).with_context(|| format!("cannot read {request}"));
    }
    let mut body = Vec::new();
    ensure!(!std::io::stdin().is_terminal(), "give the request as JSON, as a file's name or on standard input");
    std::io::stdin().read_to_end(&mut body)?;
    Ok(body)
}

fn describe(Explained { steps, placement }: &Explained) -> String {
    let Explanation { pool, policy, tokens, refusal, legs, .. } = placement;
    let steps: String = steps.iter().map(|step| format!("{step}\n")).collect();
    let summary = format!("{steps}pool {pool}, policy {policy}, about {tokens} prompt tokens");
    let refusal = refusal.iter().map(|refusal| format!("The script is not asked. {refusal}"));
    Vec::from_iter([summary].into_iter().chain(legs.iter().map(describe_leg)).chain(refusal)).join("\n\n")
}

fn describe_leg(LegExplanation { leg, verdict, script_error, targets, .. }: &LegExplanation) -> String {
    let facts = || TARGET_FACTS.iter().map(|fact| fact.name);
    let row = |target: &Candidate| {
        let mark = match target {
            Candidate { chosen: true, .. } => '*',
            Candidate { awaited: true, .. } => '>',
            Candidate { ruled_out: Some(_), .. } => '-',
            _ => ' ',
        };
        let name = format!("{mark} {}", target.url);
        let values = [target.score].into_iter().chain(facts().map(|name| target.facts.get(name)?.as_f64()));
        let rounded = |value: f64| if value.abs() < 1000.0 { (value * 100.0).round() / 100.0 } else { value.round() };
        [name]
            .into_iter()
            .chain(values.map(|value| value.map_or("-".into(), |value| rounded(value).to_string())))
            .collect()
    };
    let header = Vec::from_iter(["  worker", "score"].into_iter().chain(facts()));
    let failure = script_error.as_ref().map(|error| format!("The script failed: {error}\n")).unwrap_or_default();
    let leg = if leg == "regular" { "verdict" } else { leg };
    let reasons = BTreeSet::from_iter(targets.iter().filter_map(|target| target.ruled_out.as_ref()));
    let left_out = reasons.into_iter().map(|reason| {
        let count = targets.iter().filter(|target| target.ruled_out.as_ref() == Some(reason)).count();
        format!("- {count} left out: {reason}\n")
    });
    let left_out: String = left_out.collect();
    format!("{}\n{left_out}{failure}{leg}: {verdict}", table(&header, 1..header.len(), targets.iter().map(row)))
}
