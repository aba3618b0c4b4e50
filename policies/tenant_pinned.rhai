// Workers labelled tenant = "NAME" serve that tenant alone, and the tenants in `pinned` use no others.
const PINNED = param("pinned", []);

fn pick(req, targets) {
    let owner = if req.tenant in PINNED { req.tenant } else { () };
    targets = targets.only(targets.label("tenant") == owner);
    targets.min_by(targets.queued_tokens + 4 * targets.uncached_tokens + 100 * targets.inflight)
}
