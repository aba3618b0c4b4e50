// The target with the fewest requests for its weight.
fn pick(req, targets) {
    targets.min_by((targets.inflight + 1) / targets.weight)
}
