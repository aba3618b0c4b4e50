//! A Rhai engine that reaches nothing outside itself and always stops.

use std::sync::{Arc, LazyLock};

use rhai::packages::{Package, StandardPackage};
use rhai::{Dynamic, Engine, EvalAltResult, FuncRegistration, INT, ImmutableString, Module, Position, Token};

use super::api::API;
use super::budget;
use super::limits::{self, MAX_STRING};
use crate::error::excerpt;
use crate::throttle::throttled;

pub fn engine() -> Engine {
    static STANDARD: LazyLock<[Arc<Module>; 2]> =
        LazyLock::new(|| [StandardPackage::new().as_shared_module(), overrides().into()]);
    let mut engine = Engine::new_raw();
    for module in STANDARD.iter().chain([&*API]) {
        engine.register_global_module(module.clone());
    }
    limits::apply(&mut engine)
        // The interner is a lock that sleeps for 10 ms when contended.
        .set_max_strings_interned(0)
        .disable_symbol("eval")
        .disable_symbol("curry")
        .on_print(|text| throttled!(info, "script: {:?}", excerpt(text)))
        .on_debug(|text, _, position| throttled!(info, "script, {position}: {:?}", excerpt(text)))
        .on_progress(|_| (!budget::spend()).then_some(Dynamic::UNIT));
    // Rhai reserves this word and has no use for it, whereas it is the natural name for the default policy.
    #[allow(deprecated, reason = "the call is only marked as volatile, and Rhai is pinned")]
    engine.on_parse_token(|token, _, _| match token {
        Token::Reserved(word) if word.as_str() == "default" => Token::Identifier(word),
        token => token,
    });
    engine
}

/// Standard functions that could outrun the budget within one operation.
fn overrides() -> Module {
    type Fallible = Result<(), Box<EvalAltResult>>;
    fn replace(text: &mut ImmutableString, from: &str, to: &str) -> Fallible {
        if text.matches(from).count() * to.len() > MAX_STRING {
            return Err(EvalAltResult::ErrorDataTooLarge("Length of string".into(), Position::NONE).into());
        }
        *text = text.replace(from, to).into();
        Ok(())
    }
    let mut module = Module::new();
    let replacing = || FuncRegistration::new("replace").with_purity(false);
    replacing().set_into_module(&mut module, replace);
    replacing().set_into_module(&mut module, |text: &mut ImmutableString, from: char, to: &str| {
        replace(text, &from.to_string(), to)
    });
    let sleeping = || FuncRegistration::new("sleep").with_volatility(true);
    sleeping().set_into_module(&mut module, |_: INT| -> Fallible { Err("a policy cannot sleep; use `hold`".into()) });
    sleeping().set_into_module(&mut module, |_: f64| -> Fallible { Err("a policy cannot sleep; use `hold`".into()) });
    module
}
