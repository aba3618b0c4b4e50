//! A policy: a script that has been compiled and checked, and the calls of its hooks.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;

use foldhash::fast::FixedState;
use rhai::{Dynamic, Engine, EvalAltResult, Position};

use super::api::{self, Chosen, NoTarget, Req, Targets};
use super::context::{PickContext, Side};
use super::facts::Needs;
use super::hook::{Hook, ON_REQUEST};
use super::lint::{self, Outline};
use super::program::{Params, Program, ScriptFile};
use super::shipped::SHIPPED;
use super::verdict::{Effects, Verdict};
use super::{diagnose, facts};
use crate::config::{Files, Role};
use crate::error::Diagnostic;
use crate::fleet::Tiebreak;
use crate::request::{Request, conversation, mix};

/// What completes a script that has only `on_request`.
const DEFAULT_PICK: &str =
    "\nimport \"cache_aware\" as default_policy; fn pick(req, targets) { default_policy::pick(req, targets) }";

pub struct Policy {
    /// A shipped policy's name, or the script's path.
    pub name: String,
    pub text: String,
    /// Changes with the script, its imports and its parameters.
    pub fingerprint: u64,
    pub candidate: Option<CandidatePolicy>,
    pub reads_tenant: bool,
    /// Whether it uses a fact for which the prompt must be read.
    pub reads_prompt: bool,
    /// Whether it uses one for which sessions must be followed.
    pub follows_sessions: bool,
    /// Whether it tells tenants apart and gives orders of its own, in which case their turns in the queue are its business.
    pub orders_tenants: bool,
    /// Whether it uses `excess_tokens`, and so knows what a hold needs.
    pub reads_excess: bool,
    /// The script's `on_request`.
    pub request_hook: Option<Arc<Hook>>,
    program: Program,
    /// The hook for each role, in the order of `Role`.
    hooks: [Option<&'static str>; 3],
}

/// A policy that routes a share of the conversations in place of its pool's own.
pub struct CandidatePolicy {
    pub policy: Arc<Policy>,
    pub share: f64,
}

impl Policy {
    pub fn with_candidate(self, candidate: CandidatePolicy) -> Self {
        // A prompt is hashed, or tokenized, before its side is known.
        Self { reads_prompt: self.reads_prompt || candidate.policy.reads_prompt, candidate: Some(candidate), ..self }
    }

    /// Which policy routes a request. `None` if there is no candidate.
    pub fn side_of(&self, request: &Request) -> Option<Side> {
        // The salt keeps the side apart from those of a public name's weights, and of `split`.
        const SALT: u64 = 0x7369_6465;
        let share = self.candidate.as_ref()?.share;
        let draw = (mix(conversation::key(request) ^ SALT) >> 11) as f64 / (1_u64 << 53) as f64;
        Some(if draw < share { Side::Candidate } else { Side::Current })
    }

    pub fn for_side(&self, side: Option<Side>) -> &Self {
        self.candidate.as_ref().filter(|_| side == Some(Side::Candidate)).map_or(self, |candidate| &candidate.policy)
    }

    /// `spec` is a shipped policy's name or a path.
    pub fn load(spec: &str, params: &Params, files: &mut Files) -> Result<Self, Diagnostic> {
        let file = ScriptFile::find(spec, files)?;
        let mut program = Program::compile(&file, params, files)?;
        let picks = ["pick", "pick_prefill", "pick_decode"];
        let mut request_hook = None;
        if program.defines(ON_REQUEST) {
            request_hook = Some(Arc::new(Hook::compile(&file, params, files)?));
            if !picks.iter().any(|hook| program.defines(hook)) {
                let completed = ScriptFile { text: file.text.clone() + DEFAULT_PICK, ..file.clone() };
                program = Program::compile(&completed, params, files)?;
            }
        }
        let [pick, prefill, decode] = picks.map(|hook| program.defines(hook).then_some(hook));
        if pick.or(prefill.and(decode)).is_none() {
            let message = "a script needs `fn pick(req, targets)` or `fn on_request(req)`";
            return Err(diagnose::at(&file.name, Position::START, message.into()));
        }
        program.check_params(params)?;

        // What `on_request` reads or refuses says nothing of how the script routes.
        program.outlines = lint::without(&program.outlines, ON_REQUEST);
        let properties = || program.outlines.iter().flat_map(|outline| &outline.properties);
        let needs = properties().map(|property| facts::needs(&property.name)).max().unwrap_or(Needs::Nothing);
        let reads_tenant = properties().any(|property| property.name.starts_with("tenant"));
        let sets_shares = program.calls().any(|call| call.name == "set_share");
        let texts = program.outlines.iter().map(|outline| outline.fingerprint);
        Ok(Self {
            fingerprint: FixedState::default().hash_one((Vec::from_iter(texts), serde_json::json!(params).to_string())),
            candidate: None,
            reads_tenant,
            name: file.name,
            text: file.text,
            reads_prompt: needs >= Needs::Prompts,
            follows_sessions: needs == Needs::Sessions,
            orders_tenants: reads_tenant && !sets_shares && program.outlines.iter().any(gives_own_orders),
            reads_excess: properties().any(|property| property.name == "excess_tokens"),
            request_hook,
            hooks: [pick, prefill.or(pick), decode.or(pick)],
            program,
        })
    }

    /// Runs the hook for one leg.
    pub fn ask(&self, context: &Arc<PickContext>) -> (Result<Verdict, Diagnostic>, Effects) {
        let verdict = self.call_hook(context);
        (verdict, std::mem::take(&mut context.effects.lock()))
    }

    fn call_hook(&self, context: &Arc<PickContext>) -> Result<Verdict, Diagnostic> {
        let program = &self.program;
        let hook = self.hooks[context.leg as usize].ok_or_else(|| {
            diagnose::at(&self.name, Position::START, "a worker that both prefills and decodes needs `fn pick`".into())
        })?;
        let (req, targets) = (&mut Dynamic::from(Req(context.clone())), &mut Dynamic::from(Targets::all(context)));
        let outcome = if hook == "pick_decode" {
            program.script.call(hook, &mut [req, targets, &mut api::prefill_target(context)])
        } else {
            program.script.call(hook, &mut [req, targets])
        };
        let value: Dynamic = match outcome {
            Ok(value) => value,
            Err(error) if matches!(error.unwrap_inner(), EvalAltResult::ErrorRuntime(v, _) if v.is::<NoTarget>()) => {
                return Ok(Verdict::NoTarget);
            }
            Err(error) => return Err(program.describe(hook, &error)),
        };
        if let Some(chosen) = value.read_lock::<Chosen>() {
            return match context.eligible.binary_search(&chosen.position) {
                Ok(_) => Ok(Verdict::Go(chosen.position)),
                Err(_) => Err(program.at_hook(hook, "returned a target of the other leg")),
            };
        }
        match value.try_cast_result::<Verdict>() {
            Ok(Verdict::Skip) if context.leg != Role::Prefill => {
                Err(program.at_hook(hook, "skipped a leg other than prefill"))
            }
            Ok(Verdict::Hold(order)) if order.is_nan() => {
                Err(program.at_hook(hook, "held with an order that is not a number"))
            }
            Ok(verdict) => Ok(verdict),
            Err(other) => {
                let kind = program.script.engine.map_type_name(other.type_name());
                Err(program.at_hook(hook, &format!("returned {kind}, not a target, `hold`, `reject` or `skip`")))
            }
        }
    }

    /// The least loaded target, for when the script has failed.
    pub fn fallback(context: &Arc<PickContext>) -> Verdict {
        let requests = facts::inflight(context, &context.targets);
        let chosen = Targets::all(context).lowest(|position| requests[position], Tiebreak::Rotate);
        chosen.map_or(Verdict::NoTarget, |chosen| Verdict::Go(chosen.position))
    }

    /// Whether it could forbid a request or a target, in which case no fallback is safe.
    pub fn may_forbid(&self) -> bool {
        self.program.calls().any(|call| matches!(call.name.as_str(), "reject" | "only"))
            || self.candidate.as_ref().is_some_and(|candidate| candidate.policy.may_forbid())
    }

    pub fn pitfalls(&self) -> Vec<Diagnostic> {
        self.program.pitfalls()
    }

    /// The literal strings that it passes first to `function`.
    pub fn literals(&self, function: &str) -> impl Iterator<Item = &str> {
        self.program.literals(function)
    }
}

/// The default's orders know nothing of tenants, so a script that only narrows its choice leaves them their turns.
fn gives_own_orders(outline: &Outline) -> bool {
    let is_default = Path::new(&outline.file).file_stem().is_some_and(|stem| stem == SHIPPED[0].name);
    let reads_tenant = outline.properties.iter().any(|property| property.name.starts_with("tenant"));
    (reads_tenant || !is_default) && outline.calls.iter().any(|call| matches!(call.name.as_str(), "hold" | "set_class"))
}

/// The script API as a `.d.rhai` file, for editors.
pub fn definitions() -> String {
    let mut engine = Engine::new_raw();
    engine.register_global_module(api::API.clone());
    let api = engine.definitions().include_standard_packages(false).with_headers(true).single_file();
    format!(
        "{api}\n/// A value from `params` in the config, or `fallback`.\nfn param(name: String, fallback: ?) -> ?;\n"
    )
}
