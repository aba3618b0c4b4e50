//! What each registration of a function needs.

use rhai::{Dynamic, EvalAltResult, FuncRegistration, INT, Position};

use crate::error::Refusal;

pub type Fallible<T> = Result<T, Box<EvalAltResult>>;

/// Thrown on selecting from an empty set, which is the fleet's doing rather than the script's fault.
#[derive(Clone)]
pub struct NoTarget;

/// Starts a registration from a signature such as `only(targets: Targets, mask: Mask) -> Targets`.
pub fn function(signature: &str, doc: &str) -> FuncRegistration {
    let (name, rest) = signature.split_once('(').expect("a parameter list");
    let (parameters, result) = rest.rsplit_once(") -> ").expect("a result type");
    let types = parameters.split(", ").filter(|parameter| !parameter.is_empty()).chain([result]);
    FuncRegistration::new(name).with_params_info(types).with_comments([format!("/// {doc}")]).with_volatility(true)
}

pub fn getter(owner: &str, name: &str, result: &str, doc: &str) -> FuncRegistration {
    function(&format!("get${name}(_: {owner}) -> {result}"), doc)
}

pub fn no_target() -> Box<EvalAltResult> {
    EvalAltResult::ErrorRuntime(Dynamic::from(NoTarget), Position::NONE).into()
}

/// Ends `on_request` with a refusal, which no `catch` can stop.
pub fn refuse(refusal: Refusal) -> Box<EvalAltResult> {
    EvalAltResult::ErrorTerminated(Dynamic::from(refusal), Position::NONE).into()
}

pub fn or_unit(value: Option<impl Into<Dynamic>>) -> Dynamic {
    value.map_or(Dynamic::UNIT, Into::into)
}

pub fn number(value: f64, whole: bool) -> Dynamic {
    if whole { (value as INT).into() } else { value.into() }
}
