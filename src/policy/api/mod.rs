//! Everything that a script can call. The same registrations give the editor definitions and the lint's names.

mod columns;
mod request;
mod targets;

use std::sync::{Arc, LazyLock};

use http::StatusCode;
use rhai::{Dynamic, EvalAltResult, FuncRegistration, INT, ImmutableString, Module, Position};

pub use request::Req;
pub use targets::{Chosen, Targets};

use super::Verdict;
use crate::error::Refusal;

type Fallible<T> = Result<T, Box<EvalAltResult>>;

/// Thrown on selecting from an empty set, which is the fleet's doing rather than the script's fault.
#[derive(Clone)]
pub struct NoTarget;

pub static API: LazyLock<Arc<Module>> = LazyLock::new(|| {
    let mut api = Module::new();
    api.set_custom_type::<Verdict>("Verdict");
    request::register(&mut api);
    targets::register(&mut api);
    columns::register(&mut api);
    register_verdicts(&mut api);
    api.build_index();
    api.into()
});

fn register_verdicts(api: &mut Module) {
    let doc = "Waits in the pool's queue to be asked again. The lowest order is asked first.";
    function("hold(order: float) -> Verdict", doc).set_into_module(api, Verdict::Hold);
    function("hold(order: int) -> Verdict", doc).set_into_module(api, |order: INT| Verdict::Hold(order as f64));
    function("skip() -> Verdict", "From the prefill leg: lets decode do it all, where the engine allows that.")
        .set_into_module(api, || Verdict::Skip);
    function("reject(status: int, message: string) -> Verdict", "Answers the client with an error.").set_into_module(
        api,
        |status: INT, message: ImmutableString| -> Fallible<Verdict> {
            let status = u16::try_from(status).ok().filter(|status| (400..600).contains(status));
            let status = status.and_then(|status| StatusCode::from_u16(status).ok());
            let status = status.ok_or("the status of a rejection is from 400 to 599")?;
            Ok(Verdict::Reject(Refusal::new(status, "rejected_by_policy", message.as_str())))
        },
    );
}

/// Starts a registration from a signature such as `only(targets: Targets, mask: Mask) -> Targets`.
fn function(signature: &str, doc: &str) -> FuncRegistration {
    let (name, rest) = signature.split_once('(').expect("a parameter list");
    let (parameters, result) = rest.rsplit_once(") -> ").expect("a result type");
    let types = parameters.split(", ").filter(|parameter| !parameter.is_empty()).chain([result]);
    FuncRegistration::new(name).with_params_info(types).with_comments([format!("/// {doc}")]).with_volatility(true)
}

fn getter(owner: &str, name: &str, result: &str, doc: &str) -> FuncRegistration {
    function(&format!("get${name}(_: {owner}) -> {result}"), doc)
}

fn no_target() -> Box<EvalAltResult> {
    EvalAltResult::ErrorRuntime(Dynamic::from(NoTarget), Position::NONE).into()
}

fn or_unit(value: Option<impl Into<Dynamic>>) -> Dynamic {
    value.map_or(Dynamic::UNIT, Into::into)
}
