//! Everything that a script can call. The same registrations give the editor definitions and the lint's names.

mod columns;
mod incoming;
mod request;
mod signature;
mod split;
mod targets;
mod types;
mod values;

use std::sync::{Arc, LazyLock};

use http::StatusCode;
use rhai::{Dynamic, INT, ImmutableString, Module};

pub use incoming::Incoming;
pub use request::{Req, prefill_target};
pub use signature::{NoTarget, refuse};
pub use types::{Chosen, Targets};

use self::signature::{Fallible, function};
use super::verdict::Verdict;
use crate::error::Refusal;

pub static API: LazyLock<Arc<Module>> = LazyLock::new(|| {
    let mut api = Module::new();
    api.set_custom_type::<Verdict>("Verdict");
    request::register(&mut api);
    incoming::register(&mut api);
    targets::register(&mut api);
    split::register(&mut api);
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
    function("reject(status: int, message: string) -> Verdict", "Answers the client with an error.")
        .set_into_module(api, |status: INT, message: ImmutableString| {
            rejection(status, "rejected_by_policy", &message).map(Verdict::Reject)
        });
    function("is_hold(verdict: ?) -> bool", "Whether a policy's answer is a `hold`.")
        .set_into_module(api, |verdict: Dynamic| matches!(verdict.try_cast(), Some(Verdict::Hold(_))));
}

pub fn rejection(status: INT, code: &'static str, message: &str) -> Fallible<Refusal> {
    let status = u16::try_from(status).ok().filter(|status| (400..600).contains(status));
    let status = status.and_then(|status| StatusCode::from_u16(status).ok());
    Ok(Refusal::new(status.ok_or("the status of a rejection is from 400 to 599")?, code, message))
}
