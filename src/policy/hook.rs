//! The request hook: a script's `on_request`, which edits or refuses a request before a pool is chosen.

use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use rhai::{Dynamic, EvalAltResult, INT, ImmutableString, Position};

use super::api::{self, Incoming};
use super::diagnose;
use super::draft::Draft;
use super::program::{Params, Program, ScriptFile};
use crate::config::Files;
use crate::error::{Diagnostic, Refusal};
use crate::request::Request;

pub const ON_REQUEST: &str = "on_request";

pub struct Hook {
    program: Program,
}

pub struct HookOutcome {
    /// With the edits that were made before any stop.
    pub request: Request,
    pub result: Result<(), HookStop>,
    /// What the hook did, in words, if that was asked for.
    pub steps: Vec<String>,
}

pub enum HookStop {
    Rejected(Refusal),
    Failed(Diagnostic),
}

impl HookStop {
    /// What the client is told.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Rejected(refusal) => refusal.clone(),
            Self::Failed(_) => {
                Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "hook_failed", "The request hook failed.")
            }
        }
    }
}

impl Hook {
    /// `spec` is a shipped script's name or a path.
    pub fn load(spec: &str, params: &Params, files: &mut Files) -> Result<Self, Diagnostic> {
        let hook = Self::compile(&ScriptFile::find(spec, files)?, params, files)?;
        if !hook.program.defines(ON_REQUEST) {
            return Err(diagnose::at(hook.name(), Position::START, "the script has no `fn on_request(req)`".into()));
        }
        hook.program.check_params(params)?;
        Ok(hook)
    }

    pub(super) fn compile(file: &ScriptFile, params: &Params, files: &mut Files) -> Result<Self, Diagnostic> {
        let mut program = Program::compile(file, params, files)?;
        // Here `reject` ends the script, so that a guard which forgets `return` still guards.
        program.script.engine.register_fn("reject", |status: INT, message: ImmutableString| {
            Err::<(), _>(api::refuse(api::rejection(status, "rejected_by_hook", &message)?))
        });
        Ok(Self { program })
    }

    /// A shipped script's name, or the script's path.
    pub fn pitfalls(&self) -> Vec<Diagnostic> {
        self.program.pitfalls()
    }

    pub fn name(&self) -> &str {
        &self.program.name
    }

    /// The literal strings that it passes first to `function`.
    pub fn literals(&self, function: &str) -> impl Iterator<Item = &str> {
        self.program.literals(function)
    }

    /// `path` is the one that the client asked for, where the route stands for many.
    pub fn run(&self, request: Request, path: Option<String>) -> HookOutcome {
        self.call(Draft::new(request, path, None))
    }

    /// Runs it, and also says what it did.
    pub fn explain(&self, request: Request) -> HookOutcome {
        self.call(Draft::new(request, None, Some(Vec::new())))
    }

    fn call(&self, draft: Draft) -> HookOutcome {
        let shared = Arc::new(Mutex::new(draft));
        let outcome = self.program.script.call(ON_REQUEST, &mut [&mut Dynamic::from(Incoming(shared.clone()))]);
        let result = self.judge(outcome);
        let draft = Arc::into_inner(shared).expect("a script keeps nothing after its call").into_inner();
        HookOutcome { request: draft.request, result, steps: draft.steps.unwrap_or_default() }
    }

    fn judge(&self, outcome: Result<Dynamic, Box<EvalAltResult>>) -> Result<(), HookStop> {
        match outcome {
            Ok(value) if value.is_unit() || value.is::<Incoming>() => Ok(()),
            Ok(other) => {
                let kind = self.program.script.engine.map_type_name(other.type_name());
                let message = format!("returned {kind}; it returns nothing, and refuses with `reject`");
                Err(HookStop::Failed(self.program.at_hook(ON_REQUEST, &message)))
            }
            Err(error) => Err(match error.unwrap_inner() {
                EvalAltResult::ErrorTerminated(value, _) if value.is::<Refusal>() => {
                    HookStop::Rejected(value.clone_cast())
                }
                _ => HookStop::Failed(self.program.describe(ON_REQUEST, &error)),
            }),
        }
    }
}
