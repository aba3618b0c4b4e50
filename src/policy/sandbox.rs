//! A Rhai engine that reaches nothing outside itself and always stops.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use rhai::packages::{Package, StandardPackage};
use rhai::{Dynamic, Engine, EvalAltResult, FuncRegistration, INT, ImmutableString, Module, Position};
use rustix::time::{ClockId, clock_gettime};

use super::api::API;
use crate::error::excerpt;
use crate::throttle::throttled;

pub const MAX_STRING: usize = 64 * 1024;
/// Enough for a `for` loop of 20 steps over 10,000 targets.
const MAX_OPERATIONS: u64 = 250_000;
/// Operations differ in cost, so time is limited too. That also bounds what a script can allocate.
const MAX_CPU_SECONDS: f64 = 0.025;
/// An ordinary script ends before this many operations, and never reads the clock.
const CLOCK_EVERY: u64 = 128;

pub fn engine() -> Engine {
    static STANDARD: LazyLock<[Arc<Module>; 2]> =
        LazyLock::new(|| [StandardPackage::new().as_shared_module(), overrides().into()]);
    let mut engine = Engine::new_raw();
    for module in STANDARD.iter().chain([&*API]) {
        engine.register_global_module(module.clone());
    }
    // Every limit is explicit, as Rhai's defaults differ between debug and release builds.
    engine
        .set_max_operations(MAX_OPERATIONS)
        .set_max_call_levels(12)
        .set_max_expr_depths(64, 64)
        .set_max_variables(256)
        .set_max_string_size(MAX_STRING)
        .set_max_array_size(16_384)
        .set_max_map_size(1024)
        // The interner is a lock that sleeps for 10 ms when contended.
        .set_max_strings_interned(0)
        .disable_symbol("eval")
        .disable_symbol("curry")
        .on_print(|text| throttled!(info, "script: {:?}", excerpt(text)))
        .on_debug(|text, _, position| throttled!(info, "script, {position}: {:?}", excerpt(text)))
        .on_progress(|operations| (operations % CLOCK_EVERY == 0 && is_overdue(operations)).then_some(Dynamic::UNIT));
    engine
}

pub fn can_hold(value: &Dynamic) -> bool {
    static LIMITS: LazyLock<Engine> = LazyLock::new(engine);
    LIMITS.ensure_data_size_within_limits(value).is_ok()
}

/// By the thread's own CPU time, so that a busy machine fails no script.
#[cold]
fn is_overdue(operations: u64) -> bool {
    thread_local!(static STARTED: Cell<f64> = const { Cell::new(0.0) });
    let time = clock_gettime(ClockId::ThreadCPUTime);
    let now = time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
    if operations == CLOCK_EVERY {
        STARTED.set(now);
    }
    now - STARTED.get() > MAX_CPU_SECONDS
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

/// Where and why a script failed, without the values involved, which may come from a prompt.
pub fn describe(file: &str, error: &EvalAltResult) -> crate::error::Diagnostic {
    use EvalAltResult::*;
    let (mut file, mut error) = (file, error);
    let mut position = error.position();
    while let ErrorInFunctionCall(_, source, inner, _) = error {
        if !inner.position().is_none() {
            (file, position) = (if source.is_empty() { file } else { source }, inner.position());
        }
        error = inner;
    }
    let message = match error {
        ErrorTooManyOperations(_) | ErrorTerminated(..) => "the script ran past its budget".into(),
        ErrorStackOverflow(_) => "calls are nested too deep".into(),
        ErrorArithmetic(message, _) => message.split([':', '\'']).next().unwrap_or_default().trim().into(),
        ErrorMismatchDataType(_, found, _) if found.contains("Vector<bool>") || found == "Mask" => {
            "a mask has a value for each target; join masks as `(a) & (b)` or `(a) | (b)`, and test one with `any` or `all`".into()
        }
        ErrorIndexNotFound(..) => "no such index".into(),
        ErrorRuntime(value, _) if !value.is_string() => format!("threw a value of type {}", value.type_name()),
        ErrorRuntime(value, _) => excerpt(&value.to_string()).escape_debug().to_string(),
        ErrorParsing(kind, _) => kind.to_string(),
        other => other.to_string().split(" (line ").next().unwrap_or_default().into(),
    };
    let position = position.line().map(|line| (line, position.position().unwrap_or(1)));
    crate::error::Diagnostic { file: file.into(), position, message }
}
