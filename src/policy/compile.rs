//! From a script and its imports to something that can be called without running a top level or touching a file.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rhai::module_resolvers::StaticModuleResolver;
use rhai::{AST, Dynamic, Engine, EvalAltResult, Module, OptimizationLevel, Scope};

use super::diagnose::describe;
use super::lint::Outline;
use super::{budget, limits, sandbox, shipped};
use crate::config::Files;
use crate::error::Diagnostic;

pub struct Compiler<'a> {
    files: &'a mut Files,
    /// Imports are looked for here.
    folder: PathBuf,
    pub engine: Engine,
    modules: StaticModuleResolver,
    /// The imports under way, outermost first.
    importing: Vec<String>,
    /// One for each file compiled.
    pub outlines: Vec<Outline>,
}

impl<'a> Compiler<'a> {
    pub fn new(files: &'a mut Files, folder: &Path, params: &BTreeMap<String, serde_json::Value>) -> Self {
        let params: BTreeMap<String, Dynamic> = params
            .iter()
            .map(|(name, value)| (name.clone(), rhai::serde::to_dynamic(value).unwrap_or_default()))
            .collect();
        let mut engine = sandbox::engine();
        engine.register_fn("param", move |name: &str, default: Dynamic| param(name, params.get(name), default));
        let (modules, importing, outlines) = Default::default();
        Self { files, folder: folder.into(), engine, modules, importing, outlines }
    }

    /// Compiles the policy itself, whose top-level values and imports every function can then use by name.
    pub fn main(&mut self, file: &str, text: &str) -> Result<AST, Diagnostic> {
        let (scope, outline) = self.top_level(file, text)?;
        let mut globals = Module::new();
        for (name, _, value) in scope.iter() {
            globals.set_var(name, value);
        }
        globals.build_index();
        let globals = Arc::new(globals);
        self.engine.register_global_module(globals.clone()).register_static_module("global", globals);
        for import in outline.imports.iter().filter(|import| !import.alias.is_empty()) {
            let module = self.modules.iter().find(|(path, _)| *path == import.path).map(|(_, module)| module.clone());
            self.engine.register_static_module(&import.alias, module.unwrap_or_default());
        }
        self.strictly(file, text, &scope)
    }

    /// Loads what a file imports, and runs its top level once.
    fn top_level(&mut self, file: &str, text: &str) -> Result<(Scope<'static>, Outline), Diagnostic> {
        // Not optimised, so that the lint also sees branches that the present parameters turn off.
        self.engine.set_strict_variables(false).set_optimization_level(OptimizationLevel::None);
        let ast = self.engine.compile(text).map_err(|error| describe(file, &error.into()))?;
        let outline = Outline::of(file, text, &ast)?;
        if outline.can_make_maps() {
            limits::bound_map_keys(&mut self.engine);
        }
        for import in &outline.imports {
            self.import(&import.path).map_err(|error| match error.position {
                Some(_) => error,
                None => outline.at(import.position, format!("cannot import {error}")),
            })?;
        }
        self.engine.set_module_resolver(self.modules.clone());
        let mut scope = Scope::new();
        budget::afresh(|| self.engine.run_ast_with_scope(&mut scope, &ast)).map_err(|error| describe(file, &error))?;
        self.outlines.push(outline.clone());
        Ok((scope, outline))
    }

    fn strictly(&mut self, file: &str, text: &str, constants: &Scope) -> Result<AST, Diagnostic> {
        self.engine.set_strict_variables(true).set_optimization_level(OptimizationLevel::Simple);
        let compiled = self.engine.compile_with_scope(constants, text);
        let mut ast = compiled.map_err(|error| describe(file, &error.into()))?;
        ast.set_source(file);
        Ok(ast)
    }

    fn import(&mut self, name: &str) -> Result<(), Diagnostic> {
        if self.modules.contains_path(name) {
            return Ok(());
        }
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Diagnostic::new(name, "a module lies in the policy's folder or below it"));
        }
        if self.importing.iter().any(|outer| outer == name) {
            return Err(Diagnostic::new(name, "it imports itself"));
        }
        let stem = name.trim_end_matches(".rhai");
        let path = self.folder.join(format!("{stem}.rhai"));
        let shipped = shipped::find(stem);
        // The read comes first in any case, so that a file which appears later is noticed.
        let (file, text) = match (self.files.read(&path), shipped) {
            (Err(_), Some(shipped)) if !self.files.exists(&path) => (shipped.name.into(), shipped.script.into()),
            (text, _) => (self.files.locate(&path).display().to_string(), text?),
        };
        self.importing.push(name.into());
        let (scope, _) = self.top_level(&file, &text)?;
        self.importing.pop();
        let ast = self.strictly(&file, &text, &scope)?;
        let mut module = self.evaluate(&file, &ast)?;
        if shipped.is_some()
            && let Some(entry) = entry_for_any_leg(&ast)
        {
            self.modules.insert(name, module.clone());
            self.engine.set_module_resolver(self.modules.clone());
            let entry = self.strictly(&file, &format!("import {name:?} as policy; {entry}"), &Scope::new())?;
            module.combine(self.evaluate(&file, &entry)?).build_index();
        }
        self.modules.insert(name, module);
        Ok(())
    }

    fn evaluate(&self, file: &str, ast: &AST) -> Result<Module, Diagnostic> {
        budget::afresh(|| Module::eval_ast_as_new(Scope::new(), ast, &self.engine))
            .map_err(|error| describe(file, &error))
    }
}

/// A `pick` for an imported policy that does what the gateway would: it calls the hook for the request's leg, and never
/// with no targets. `None` if the module is no policy.
fn entry_for_any_leg(ast: &AST) -> Option<String> {
    let defines = |name| ast.iter_functions().any(|function| function.name == name);
    let mut body = String::from("if targets.is_empty() { return targets.next(); }");
    if defines("pick_prefill") {
        body += r#"if req.leg == "prefill" { return policy::pick_prefill(req, targets); }"#;
    }
    if defines("pick_decode") {
        body += r#"if req.leg == "decode" { return policy::pick_decode(req, targets, req.prefill); }"#;
    }
    (defines("pick") || defines("pick_prefill"))
        .then(|| format!("fn pick(req, targets) {{ {body} policy::pick(req, targets) }}"))
}

/// The config's value, which must be of the same kind as the script's default.
fn param(name: &str, given: Option<&Dynamic>, default: Dynamic) -> Result<Dynamic, Box<EvalAltResult>> {
    let is_number = |value: &Dynamic| value.is_int() || value.is_float();
    match given {
        None => Ok(default),
        Some(given) if default.is_float() && given.is_int() => Ok((given.as_int()? as f64).into()),
        Some(given) if default.is_unit() || given.type_name() == default.type_name() => Ok(given.clone()),
        Some(given) if is_number(given) && is_number(&default) => Ok(given.clone()),
        Some(given) => {
            Err(format!("the parameter `{name}` is given as {}, not {}", given.type_name(), default.type_name()).into())
        }
    }
}
