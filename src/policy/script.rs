//! A policy: a script that has been compiled and checked, and the calls of its hooks.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rhai::{Dynamic, Engine, EvalAltResult, Position};

use super::api::{self, Chosen, NoTarget, Req, Targets};
use super::call::Script;
use super::context::PickContext;
use super::facts::Needs;
use super::lint::{self, Outline};
use super::shipped::SHIPPED;
use super::verdict::{Effects, Verdict};
use super::{compile, diagnose, facts};
use crate::config::{Files, Role};
use crate::error::{Diagnostic, suggestion};
use crate::fleet::Tiebreak;

/// The hooks, with the type of each parameter.
const HOOKS: [(&str, &[&str]); 3] = [
    ("pick", &["Request", "Targets"]),
    ("pick_prefill", &["Request", "Targets"]),
    ("pick_decode", &["Request", "Targets", "Target"]),
];

pub struct Policy {
    /// A shipped policy's name, or the script's path.
    pub name: String,
    pub text: String,
    /// Whether it uses a fact for which the prompt must be read.
    pub reads_prompt: bool,
    /// Whether it uses one for which sessions must be followed.
    pub follows_sessions: bool,
    /// Whether it tells tenants apart, in which case their order in the queue is its own business.
    pub reads_tenant: bool,
    /// Whether it uses `excess_tokens`, and so knows what a hold needs.
    pub reads_excess: bool,
    script: Script,
    outlines: Vec<Outline>,
    /// The hook for each role, in the order of `Role`.
    hooks: [Option<&'static str>; 3],
}

impl Policy {
    /// `spec` is a shipped policy's name or a path.
    pub fn load(
        spec: &str,
        params: &BTreeMap<String, serde_json::Value>,
        files: &mut Files,
    ) -> Result<Self, Diagnostic> {
        let (name, text) = match SHIPPED.iter().find(|shipped| shipped.name.eq_ignore_ascii_case(spec)) {
            Some(shipped) => (shipped.name.to_owned(), shipped.script.to_owned()),
            None => match files.read(spec) {
                Ok(text) => (files.locate(spec).display().to_string(), text),
                Err(error) if spec.contains(['.', '/']) => return Err(error),
                Err(_) => {
                    let near = suggestion(spec, SHIPPED.iter().map(|shipped| shipped.name));
                    return Err(Diagnostic::new(spec, format!("no such file or shipped policy{near}")));
                }
            },
        };
        let mut compiler = compile::Compiler::new(files, Path::new(spec).parent().unwrap_or(Path::new("")), params);
        let ast = compiler.main(&name, &text)?;
        let whole_file = |message: String| diagnose::at(&name, Position::START, message);

        let mut typed = BTreeMap::new();
        for function in ast.iter_functions() {
            let Some((hook, types)) = HOOKS.iter().find(|(hook, _)| *hook == function.name) else { continue };
            if function.params.len() != types.len() {
                return Err(whole_file(format!("`{hook}` takes {} parameters: {}", types.len(), types.join(", "))));
            }
            typed.extend(function.params.iter().map(ToString::to_string).zip(types.iter().copied()));
        }
        lint::check(&compiler.outlines, &typed, params.values().any(|value| value.is_object() || value.is_array()))?;

        let [pick, prefill, decode] =
            HOOKS.map(|(hook, _)| ast.iter_functions().any(|f| f.name == hook).then_some(hook));
        if pick.or(prefill.and(decode)).is_none() {
            return Err(whole_file("a policy needs `fn pick(req, targets)`".into()));
        }
        let (script, outlines) = (Script::new(compiler.engine, ast), compiler.outlines);
        let properties = || outlines.iter().flat_map(|outline| &outline.properties);
        let needs = properties().map(|property| facts::needs(&property.name)).max().unwrap_or(Needs::Nothing);
        let (reads_prompt, follows_sessions) = (needs >= Needs::Prompts, needs == Needs::Sessions);
        let reads_tenant = properties().any(|property| property.name.starts_with("tenant"));
        let reads_excess = properties().any(|property| property.name == "excess_tokens");
        let hooks = [pick, prefill.or(pick), decode.or(pick)];
        let policy =
            Self { name, text, reads_prompt, follows_sessions, reads_tenant, reads_excess, script, outlines, hooks };

        if let Some(unused) = params.keys().find(|name| !policy.literals("param").any(|known| known == *name)) {
            let near = suggestion(unused, policy.literals("param"));
            return Err(Diagnostic::new(&policy.name, format!("the script has no parameter `{unused}`{near}")));
        }
        Ok(policy)
    }

    /// Runs the hook for one leg. `prefill` is the choice for the leg before.
    pub fn ask(
        &self,
        context: &Arc<PickContext>,
        prefill: Option<(&Arc<PickContext>, u32)>,
    ) -> (Result<Verdict, Diagnostic>, Effects) {
        let verdict = self.call_hook(context, prefill);
        (verdict, std::mem::take(&mut context.effects.lock()))
    }

    fn call_hook(
        &self,
        context: &Arc<PickContext>,
        prefill: Option<(&Arc<PickContext>, u32)>,
    ) -> Result<Verdict, Diagnostic> {
        let hook = self.hooks[context.leg as usize].ok_or_else(|| {
            diagnose::at(&self.name, Position::START, "a worker that both prefills and decodes needs `fn pick`".into())
        })?;
        let (req, targets) = (&mut Dynamic::from(Req(context.clone())), &mut Dynamic::from(Targets::all(context)));
        let outcome = if hook == "pick_decode" {
            let prefill = prefill.map(|(context, position)| Chosen { context: context.clone(), position });
            self.script.call(hook, &mut [req, targets, &mut prefill.map_or(Dynamic::UNIT, Dynamic::from)])
        } else {
            self.script.call(hook, &mut [req, targets])
        };
        let value: Dynamic = match outcome {
            Ok(value) => value,
            Err(error) if matches!(error.unwrap_inner(), EvalAltResult::ErrorRuntime(v, _) if v.is::<NoTarget>()) => {
                return Ok(Verdict::NoTarget);
            }
            Err(error) => {
                // Rhai drops the position of an error that ends the budget.
                let error = diagnose::describe(&self.name, &error);
                return Err(Diagnostic { position: error.position.or(self.at_hook(hook, "").position), ..error });
            }
        };
        if let Some(chosen) = value.read_lock::<Chosen>() {
            return match context.eligible.binary_search(&chosen.position) {
                Ok(_) => Ok(Verdict::Go(chosen.position)),
                Err(_) => Err(self.at_hook(hook, "returned a target of the other leg")),
            };
        }
        match value.try_cast_result::<Verdict>() {
            Ok(Verdict::Skip) if context.leg != Role::Prefill => {
                Err(self.at_hook(hook, "skipped a leg other than prefill"))
            }
            Ok(Verdict::Hold(order)) if order.is_nan() => {
                Err(self.at_hook(hook, "held with an order that is not a number"))
            }
            Ok(verdict) => Ok(verdict),
            Err(other) => {
                let kind = self.script.engine.map_type_name(other.type_name());
                Err(self.at_hook(hook, &format!("returned {kind}, not a target, `hold`, `reject` or `skip`")))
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
        self.calls().any(|call| matches!(call.name.as_str(), "reject" | "only"))
    }

    /// The literal strings that it passes first to `function`.
    pub fn literals(&self, function: &str) -> impl Iterator<Item = &str> {
        self.calls().filter(move |call| call.name == function).filter_map(|call| call.literal.as_deref())
    }

    fn calls(&self) -> impl Iterator<Item = &lint::Call> {
        self.outlines.iter().flat_map(|outline| &outline.calls)
    }

    fn at_hook(&self, hook: &str, message: &str) -> Diagnostic {
        let start =
            self.script.ast.iter_fn_def().find(|function| function.name == hook).map(|f| f.body.start_position());
        diagnose::at(&self.name, start.unwrap_or(Position::NONE), format!("`{hook}` {message}"))
    }
}

/// The script API as a `.d.rhai` file, for editors.
pub fn definitions() -> String {
    let mut engine = Engine::new_raw();
    engine.register_global_module(api::API.clone());
    let api = engine.definitions().include_standard_packages(false).with_headers(true).single_file();
    format!(
        "{api}\n/// A value from the pool's `params` in the config, or `fallback`.\nfn param(name: String, fallback: ?) -> ?;\n"
    )
}
