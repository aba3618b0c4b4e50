//! Finds misspelt properties and functions in every branch of a script, which Rhai would only meet at run time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use rhai::{AST, ASTNode, Expr, FnCallExpr, Position, Stmt};
use twox_hash::XxHash3_64;

use super::{diagnose, pitfalls, sandbox};
use crate::error::{Diagnostic, nearest, suggestion};

/// Functions that the interpreter itself provides.
const KEYWORDS: [&str; 8] = ["call", "Fn", "type_of", "is_shared", "is_def_var", "is_def_fn", "param", "contains"];

/// The names that one file uses.
#[derive(Clone, Default)]
pub struct Outline {
    pub file: String,
    /// A hash of its text.
    pub fingerprint: u64,
    /// Where it compares text with a number.
    pub pitfalls: Vec<Position>,
    pub imports: Vec<Import>,
    pub calls: Vec<Call>,
    pub properties: Vec<Property>,
    /// The properties that it assigns to.
    assigned: Vec<Property>,
    /// Where the body of each named function lies.
    bodies: Vec<(String, RangeInclusive<Position>)>,
    /// Its functions, with their numbers of parameters, and the keys of its maps.
    defined: BTreeSet<(String, usize)>,
    map_keys: BTreeSet<String>,
    has_map_literal: bool,
    computed_import: Option<Position>,
}

#[derive(Clone)]
pub struct Import {
    pub path: String,
    pub alias: String,
    pub position: Position,
}

#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// The first argument, if it is a literal string.
    pub literal: Option<String>,
    /// The receiver of a method counts as one.
    arguments: usize,
    position: Position,
}

#[derive(Clone)]
pub struct Property {
    pub name: String,
    /// The variable that it is read from directly.
    owner: Option<String>,
    position: Position,
}

/// A parameter of a hook, whose type is therefore known.
pub struct Typed {
    pub hook: &'static str,
    pub variable: String,
    pub kind: &'static str,
}

/// Every native function's name and number of parameters, and for each property the types that have it.
struct Known {
    functions: BTreeSet<(String, usize)>,
    properties: BTreeMap<String, Vec<String>>,
}

static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    let mut known = Known { functions: BTreeSet::new(), properties: BTreeMap::new() };
    for function in sandbox::engine().collect_fn_metadata(None, |info| Some(info.metadata.clone()), true) {
        match function.name.strip_prefix("get$") {
            Some(name) => {
                let owner = function.params_info.first().and_then(|info| info.rsplit(' ').next()).unwrap_or_default();
                known.properties.entry(name.into()).or_default().push(owner.into());
            }
            None => _ = known.functions.insert((function.name.into(), function.num_params)),
        }
    }
    known
});

impl Call {
    fn reads_json(&self) -> bool {
        matches!(self.name.as_str(), "field" | "parse_json")
    }
}

impl Outline {
    pub fn of(file: &str, text: &str, ast: &AST) -> Result<Self, Diagnostic> {
        let mut outline = Self {
            file: file.into(),
            fingerprint: XxHash3_64::oneshot(text.as_bytes()),
            pitfalls: pitfalls::text_beside_numbers(ast),
            ..Self::default()
        };
        outline.defined = ast.iter_functions().map(|function| (function.name.into(), function.params.len())).collect();
        for function in ast.iter_fn_def().filter(|function| !function.name.starts_with("anon$")) {
            outline
                .bodies
                .push((function.name.to_string(), function.body.start_position()..=function.body.end_position()));
        }
        ast.walk(&mut |path| outline.visit(path));
        match outline.computed_import {
            Some(position) => Err(outline.at(position, "a module is named by a literal string".into())),
            None => Ok(outline),
        }
    }

    pub fn can_make_maps(&self) -> bool {
        self.has_map_literal || self.calls.iter().any(Call::reads_json)
    }

    /// The function within which a position lies.
    fn function_at(&self, position: Position) -> Option<&str> {
        self.bodies.iter().find(|(_, body)| body.contains(&position)).map(|(name, _)| name.as_str())
    }

    /// The types that the owner of a property may have. A helper's parameter is taken to be like the hooks' of its name.
    fn types_of(&self, property: &Property, typed: &[Typed]) -> Vec<&'static str> {
        let named = typed.iter().filter(|typed| property.owner.as_ref() == Some(&typed.variable));
        match named.clone().find(|typed| self.function_at(property.position) == Some(typed.hook)) {
            Some(own) => vec![own.kind],
            None => named.map(|typed| typed.kind).collect(),
        }
    }

    /// True lets the walk go on.
    fn visit(&mut self, path: &[ASTNode]) -> bool {
        match path.last() {
            Some(ASTNode::Stmt(Stmt::Import(import, position))) => match &import.0 {
                Expr::StringConstant(name, _) => {
                    let alias = if path.len() == 1 { import.1.name.to_string() } else { String::new() };
                    self.imports.push(Import { path: name.to_string(), alias, position: *position });
                }
                _ => self.computed_import = Some(*position),
            },
            Some(ASTNode::Stmt(Stmt::FnCall(call, position))) => self.note_call(call, 0, *position),
            Some(ASTNode::Stmt(Stmt::Assignment(assignment))) => {
                if let Expr::Dot(dot, ..) = &assignment.1.lhs
                    && let Expr::Property(key, position) = &dot.rhs
                {
                    self.map_keys.insert(key.2.to_string());
                    if let Expr::Variable(variable, ..) = &dot.lhs {
                        let owner = Some(variable.1.to_string());
                        self.assigned.push(Property { name: key.2.to_string(), owner, position: *position });
                    }
                }
            }
            // Rhai's walk leaves this out.
            Some(ASTNode::Stmt(Stmt::BreakLoop(Some(value), ..))) => {
                value.walk(&mut Vec::new(), &mut |path| self.visit(path));
            }
            Some(ASTNode::Expr(expr)) => self.note(expr),
            _ => {}
        }
        true
    }

    pub fn at(&self, position: Position, message: String) -> Diagnostic {
        diagnose::at(&self.file, position, message)
    }

    fn note(&mut self, expr: &Expr) {
        match expr {
            Expr::FnCall(call, position) => self.note_call(call, 0, *position),
            Expr::MethodCall(call, position) => self.note_call(call, 1, *position),
            Expr::Map(map, _) => {
                self.has_map_literal = true;
                self.map_keys.extend(map.1.keys().map(ToString::to_string));
            }
            Expr::Property(property, position) => {
                self.properties.push(Property { name: property.2.to_string(), owner: None, position: *position });
            }
            Expr::Dot(dot, ..) => {
                let first =
                    if let Expr::Dot(chain, ..) | Expr::Index(chain, ..) = &dot.rhs { &chain.lhs } else { &dot.rhs };
                if let (Expr::Variable(variable, ..), Expr::Property(property, position)) = (&dot.lhs, first) {
                    let (name, owner) = (property.2.to_string(), Some(variable.1.to_string()));
                    self.properties.push(Property { name, owner, position: *position });
                }
            }
            _ => {}
        }
    }

    fn note_call(&mut self, call: &FnCallExpr, receivers: usize, position: Position) {
        let literal =
            if let Some(Expr::StringConstant(text, _)) = call.args.first() { Some(text.to_string()) } else { None };
        if call.op_token.is_none() {
            self.calls.push(Call {
                name: call.name.to_string(),
                literal,
                arguments: call.args.len() + receivers,
                position,
            });
        }
    }
}

/// The outlines without what is used only by `function` and by the functions that it alone calls.
pub fn without(outlines: &[Outline], function: &str) -> Vec<Outline> {
    let own = reachable(outlines, [function].into());
    let defined = outlines.iter().flat_map(|outline| &outline.bodies).map(|(name, _)| name.as_str());
    let shared = reachable(outlines, defined.filter(|name| !own.contains(name)).collect());
    let narrow = |outline: &Outline| {
        let stays = |position| outline.function_at(position).is_none_or(|function| shared.contains(function));
        let mut narrowed = outline.clone();
        narrowed.calls.retain(|call| stays(call.position));
        narrowed.properties.retain(|property| stays(property.position));
        narrowed
    };
    outlines.iter().map(narrow).collect()
}

/// These functions and all that they call.
fn reachable<'a>(outlines: &'a [Outline], mut functions: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    loop {
        let known = functions.len();
        for outline in outlines {
            for call in &outline.calls {
                if outline.function_at(call.position).is_some_and(|caller| functions.contains(caller)) {
                    functions.insert(call.literal.as_deref().filter(|_| call.name == "Fn").unwrap_or(&call.name));
                }
            }
        }
        if functions.len() == known {
            return functions;
        }
    }
}

pub fn check(outlines: &[Outline], typed: &[Typed], has_map_params: bool) -> Result<(), Diagnostic> {
    let defined: BTreeSet<_> = outlines.iter().flat_map(|outline| &outline.defined).collect();
    let is_map_key = |name: &str| outlines.iter().any(|outline| outline.map_keys.contains(name));
    // Maps from outside the script can have any key, so there only a near miss counts.
    let has_foreign_maps = has_map_params || outlines.iter().any(|outline| outline.calls.iter().any(Call::reads_json));

    for outline in outlines {
        for property @ Property { name, position, .. } in &outline.properties {
            let kinds = outline.types_of(property, typed);
            let owner = kinds.first();
            let fitting = KNOWN
                .properties
                .iter()
                .filter(|(_, types)| owner.is_none() || types.iter().any(|it| kinds.contains(&&**it)));
            let fitting = fitting.map(|(name, _)| name.as_str());
            let is_near =
                || nearest(name, fitting.clone()).is_some_and(|near| strsim::damerau_levenshtein(near, name) < 3);
            let may_be_a_key =
                || owner.is_none() && (is_map_key(name) || (has_foreign_maps && (name.len() < 6 || !is_near())));
            if !fitting.clone().any(|known| known == name) && !may_be_a_key() {
                let owner = owner.map_or("there is".into(), |owner| format!("`{owner}` has"));
                return Err(outline.at(*position, format!("{owner} no property `{name}`{}", suggestion(name, fitting))));
            }
        }
        for property @ Property { name, position, .. } in &outline.assigned {
            let kinds = outline.types_of(property, typed);
            let has_setter = kinds.contains(&"Incoming") && KNOWN.functions.contains(&(format!("set${name}"), 2));
            if !kinds.is_empty() && !has_setter {
                let message =
                    format!("`{name}` cannot be set; `on_request` may set `model`, `max_tokens`, `tag` and `batch`");
                return Err(outline.at(*position, message));
            }
        }
        for Call { name, arguments, position, .. } in &outline.calls {
            // A script's own function takes a method's receiver as `this`, not as an argument.
            let is_defined = |count| defined.contains(&(name.clone(), count));
            let is_known = KNOWN.functions.contains(&(name.clone(), *arguments)) || KEYWORDS.contains(&name.as_str());
            if !(is_known || is_defined(*arguments) || is_defined(arguments.wrapping_sub(1)) || is_map_key(name)) {
                let names = KNOWN.functions.iter().chain(defined.iter().copied()).map(|(name, _)| name.as_str());
                let message = match names.clone().any(|known| known == name) {
                    true => format!("`{name}` takes another number of arguments"),
                    false => format!("there is no function `{name}`{}", suggestion(name, names)),
                };
                return Err(outline.at(*position, message));
            }
        }
    }
    Ok(())
}
