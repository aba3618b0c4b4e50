// The cache moves between prefill and decode within one zone, as long as some zone has both up.

fn pick_prefill(req, targets) {
    targets = targets.prefer(targets.label("zone").is_in(req.decoders.label("zone")));
    targets.min_by(targets.queued_tokens + 4 * targets.uncached_tokens)
}

fn pick_decode(req, targets, prefill) {
    if prefill != () {
        targets = targets.prefer(targets.label("zone") == prefill.label("zone"));
    }
    targets.min_by(targets.active_tokens)
}
