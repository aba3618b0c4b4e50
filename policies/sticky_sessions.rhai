// A session starts on the least loaded target and stays there, through reloads and as workers are added.
// It moves only when its target is down or draining, and then stays at the new one.
fn pick(req, targets) {
    targets.sticky(req.session, targets.min_by(targets.inflight))
}
