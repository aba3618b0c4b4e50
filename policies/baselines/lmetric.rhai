// LMetric (arXiv:2603.15202, and https://github.com/blitz-serving/blitz-router): the prefill that a target would have,
// times the size that its batch would have. The paper's detector of hot spots is left out.

fn pick(req, targets) {
    // A prompt always has a token to compute, even if all of it is cached.
    let prefill = targets.queued_tokens + targets.uncached_tokens.max(1);
    targets.min_by(prefill * (targets.inflight + 1))
}

// The paper has no separate decode workers, so this takes the factor that applies to them.
fn pick_decode(req, targets, prefill) {
    targets.min_by(targets.inflight)
}
