//! Calls a script's function as `Engine::call_fn` does, but keeps each thread's lookups of the functions that it uses.
//!
//! Looking one up anew touches its reference count, over which all threads would then contend.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};

use lru::LruCache;
use rhai::{AST, Caches, Dynamic, Engine, EvalAltResult, EvalContext, Scope};

use super::budget;

/// Scripts for which a thread keeps them. Those that a reload has replaced age out.
const KEPT: NonZeroUsize = NonZeroUsize::new(64).unwrap();

thread_local!(static LOOKUPS: RefCell<LruCache<u64, Caches>> = RefCell::new(LruCache::new(KEPT)));

pub struct Script {
    pub engine: Engine,
    pub ast: AST,
    id: u64,
}

impl Script {
    pub fn new(engine: Engine, ast: AST) -> Self {
        static COMPILED: AtomicU64 = AtomicU64::new(0);
        Self { engine, ast, id: COMPILED.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn call(&self, name: &str, arguments: &mut [&mut Dynamic]) -> Result<Dynamic, Box<EvalAltResult>> {
        let (mut global, mut scope) = (self.engine.new_global_runtime_state(), Scope::new());
        global.lib.push(self.ast.shared_lib().clone());
        let outcome = LOOKUPS.with_borrow_mut(|lookups| {
            let caches = lookups.get_or_insert_mut(self.id, Caches::new);
            let mut context = EvalContext::new(&self.engine, &mut global, caches, &mut scope, None);
            budget::afresh(|| context.call_fn_raw(name, false, false, arguments))
        });
        outcome.or_else(|error| if let EvalAltResult::Exit(value, _) = *error { Ok(value) } else { Err(error) })
    }
}
