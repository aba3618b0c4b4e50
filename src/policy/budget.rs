//! What one call of a script may spend. Rhai's own count forgets the work within callbacks, such as those of `map`.

use std::cell::Cell;

use rustix::time::{ClockId, clock_gettime};

use crate::clock::Seconds;

/// Enough for a `for` loop of 20 steps over 10,000 targets.
const MAX_OPERATIONS: u32 = 250_000;
/// Operations differ in cost, so time is limited too. That also bounds what a script can allocate.
const MAX_CPU: Seconds = 0.025;
const CLOCK_EVERY: u32 = 16;
/// An ordinary script ends sooner than this, and so never makes the system call that reads its CPU time.
const UNWATCHED: Seconds = 0.001;

thread_local! {
    static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static STARTED: Cell<Started> = const { Cell::new(Started::Wall(0.0)) };
}

#[derive(Clone, Copy)]
enum Started {
    Wall(Seconds),
    /// By the thread's own CPU time, so that a busy machine fails no script.
    Cpu(Seconds),
}

/// Runs a script on a fresh budget. One that has overspent fails even if a library function swallowed the error.
pub fn afresh<T>(run: impl FnOnce() -> Result<T, Box<rhai::EvalAltResult>>) -> Result<T, Box<rhai::EvalAltResult>> {
    OPERATIONS.set(0);
    let outcome = run();
    match OPERATIONS.replace(0) > MAX_OPERATIONS {
        true => outcome.and(Err(rhai::EvalAltResult::ErrorTooManyOperations(rhai::Position::NONE).into())),
        false => outcome,
    }
}

/// Counts an operation, and says whether the script may go on.
pub fn spend() -> bool {
    let mut operations = OPERATIONS.get().saturating_add(1);
    if operations % CLOCK_EVERY == CLOCK_EVERY / 2 && is_overdue(operations < CLOCK_EVERY) {
        operations = u32::MAX;
    }
    OPERATIONS.set(operations);
    operations <= MAX_OPERATIONS
}

fn is_overdue(is_first_look: bool) -> bool {
    let read = |clock| {
        let time = clock_gettime(clock);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    match STARTED.get() {
        _ if is_first_look => STARTED.set(Started::Wall(read(ClockId::Monotonic))),
        Started::Wall(at) if read(ClockId::Monotonic) - at < UNWATCHED => {}
        Started::Wall(_) => STARTED.set(Started::Cpu(read(ClockId::ThreadCPUTime))),
        Started::Cpu(at) => return read(ClockId::ThreadCPUTime) - at > MAX_CPU,
    }
    false
}
