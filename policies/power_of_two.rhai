// The less loaded of two at random. Gateways that cannot see each other's load then do not all rush at one target.
fn pick(req, targets) {
    targets.sample(2).min_by(targets.inflight)
}
