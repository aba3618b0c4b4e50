//! Seeded property tests of the parts that do no I/O. A failure names its seed.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

mod documents;
mod json;
mod layers;
mod prefix;
mod prompt;
mod quota;
mod resume;
mod scheduler;
mod simulated;
mod sweep;

/// Runs `property` with a generator for each of `count` seeds.
fn for_seeds(count: u64, property: impl Fn(&mut fastrand::Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..count {
        let outcome = std::panic::catch_unwind(|| property(&mut fastrand::Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "with seed {seed}");
    }
}
