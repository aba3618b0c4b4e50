//! A script that has been found, compiled and checked, whether for routing or as the request hook.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rhai::{EvalAltResult, Position};

use super::call::Script;
use super::compile::Compiler;
use super::lint::{self, Call, Outline, Typed};
use super::{diagnose, shipped};
use crate::config::Files;
use crate::error::{Diagnostic, suggestion};

pub type Params = BTreeMap<String, serde_json::Value>;

/// The hooks, with the type of each parameter.
const HOOKS: [(&str, &[&str]); 4] = [
    ("on_request", &["Incoming"]),
    ("pick", &["Request", "Targets"]),
    ("pick_prefill", &["Request", "Targets"]),
    ("pick_decode", &["Request", "Targets", "Target"]),
];

#[derive(Clone)]
pub struct ScriptFile {
    /// A shipped script's name, or the path.
    pub name: String,
    pub text: String,
    /// Imports are looked for here.
    pub folder: PathBuf,
}

pub struct Program {
    pub name: String,
    pub script: Script,
    pub outlines: Vec<Outline>,
}

impl ScriptFile {
    /// `spec` is a shipped script's name or a path.
    pub fn find(spec: &str, files: &mut Files) -> Result<Self, Diagnostic> {
        let (name, text) = match shipped::find(spec) {
            Some(shipped) => (shipped.name.to_owned(), shipped.script.to_owned()),
            None => match files.read(spec) {
                Ok(text) => (files.locate(spec).display().to_string(), text),
                Err(error) if spec.contains(['.', '/']) => return Err(error),
                Err(_) => {
                    let near = suggestion(spec, shipped::SHIPPED.iter().map(|shipped| shipped.name));
                    return Err(Diagnostic::new(spec, format!("no such file or shipped policy{near}")));
                }
            },
        };
        Ok(Self { name, text, folder: Path::new(spec).parent().unwrap_or(Path::new("")).into() })
    }
}

impl Program {
    pub fn compile(file: &ScriptFile, params: &Params, files: &mut Files) -> Result<Self, Diagnostic> {
        let mut compiler = Compiler::new(files, &file.folder, params);
        let ast = compiler.main(&file.name, &file.text)?;
        let mut typed = Vec::new();
        for function in ast.iter_functions() {
            let Some((hook, types)) = HOOKS.iter().find(|(hook, _)| *hook == function.name) else { continue };
            if function.params.len() != types.len() {
                let noun = if types.len() == 1 { "parameter" } else { "parameters" };
                let message = format!("`{hook}` takes {} {noun}: {}", types.len(), types.join(", "));
                return Err(diagnose::at(&file.name, Position::START, message));
            }
            let parameters = function.params.iter().zip(*types);
            typed.extend(parameters.map(|(variable, kind)| Typed { hook, variable: variable.to_string(), kind }));
        }
        lint::check(&compiler.outlines, &typed, params.values().any(|value| value.is_object() || value.is_array()))?;
        Ok(Self { name: file.name.clone(), script: Script::new(compiler.engine, ast), outlines: compiler.outlines })
    }

    pub fn check_params(&self, params: &Params) -> Result<(), Diagnostic> {
        let Some(unused) = params.keys().find(|name| !self.literals("param").any(|known| known == *name)) else {
            return Ok(());
        };
        let near = suggestion(unused, self.literals("param"));
        Err(Diagnostic::new(&self.name, format!("the script has no parameter `{unused}`{near}")))
    }

    /// The places that run without an error, but cannot do what they seem to.
    pub fn pitfalls(&self) -> Vec<Diagnostic> {
        let message =
            "this compares text with a number, which never matches; use `parse_int` or `parse_float` on the text";
        let places = self.outlines.iter().flat_map(|it| it.pitfalls.iter().map(move |position| (&it.file, *position)));
        places.map(|(file, position)| diagnose::at(file, position, message.into())).collect()
    }

    pub fn defines(&self, function: &str) -> bool {
        self.script.ast.iter_functions().any(|defined| defined.name == function)
    }

    /// The literal strings that it passes first to `function`.
    pub fn literals(&self, function: &str) -> impl Iterator<Item = &str> {
        self.calls().filter(move |call| call.name == function).filter_map(|call| call.literal.as_deref())
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.outlines.iter().flat_map(|outline| &outline.calls)
    }

    /// Where and why a call of `hook` failed.
    pub fn describe(&self, hook: &str, error: &EvalAltResult) -> Diagnostic {
        // Rhai drops the position of an error that ends the budget.
        let error = diagnose::describe(&self.name, error);
        Diagnostic { position: error.position.or(self.at_hook(hook, "").position), ..error }
    }

    pub fn at_hook(&self, hook: &str, message: &str) -> Diagnostic {
        let function = self.script.ast.iter_fn_def().find(|function| function.name == hook);
        let start = function.map_or(Position::NONE, |function| function.body.start_position());
        diagnose::at(&self.name, start, format!("`{hook}` {message}"))
    }
}
