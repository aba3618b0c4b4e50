//! How large a script's values may be.

use std::sync::LazyLock;

use rhai::{Dynamic, Engine, EvalAltResult, Position};

pub const MAX_STRING: usize = 64 * 1024;

/// Every limit is explicit, as Rhai's defaults differ between debug and release builds.
pub fn apply(engine: &mut Engine) -> &mut Engine {
    engine
        // 12 for the script, and 2 on the way to its hook.
        .set_max_call_levels(14)
        .set_max_expr_depths(64, 64)
        .set_max_variables(256)
        .set_max_string_size(MAX_STRING)
        .set_max_array_size(16_384)
        .set_max_map_size(1024)
}

/// Rhai counts a map's keys as no text at all. This counts them whenever a variable is used, which costs a little, so it
/// is for the scripts that can make a map.
pub fn bound_map_keys(engine: &mut Engine) {
    engine.on_var(|name, _, context| {
        let mut values = context.scope().get(name).into_iter().chain(context.this_ptr());
        if values.any(|value| key_bytes(value) > MAX_STRING) {
            return Err(EvalAltResult::ErrorDataTooLarge("Length of a map's keys".into(), Position::NONE).into());
        }
        Ok(None)
    });
}

pub fn can_hold(value: &Dynamic) -> bool {
    static LIMITS: LazyLock<Engine> = LazyLock::new(|| {
        let mut engine = Engine::new_raw();
        apply(&mut engine);
        engine
    });
    LIMITS.ensure_data_size_within_limits(value).is_ok()
}

fn key_bytes(value: &Dynamic) -> usize {
    if let Ok(map) = value.as_map_ref() {
        map.iter().map(|(key, value)| key.len() + key_bytes(value)).sum()
    } else {
        value.as_array_ref().map_or(0, |items| items.iter().map(key_bytes).sum())
    }
}
