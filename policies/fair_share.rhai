// When every target is full, the next free place goes to the tenant with the fewest requests running for its share.
const SHARES = param("shares", #{}); // by tenant; 1 if not listed
const MAX_INFLIGHT = param("max_inflight", 64);

fn pick(req, targets) {
    let best = targets.min_by(targets.inflight);
    if best.inflight < MAX_INFLIGHT {
        return best;
    }
    hold(req.tenant_inflight.to_float() / (SHARES[req.tenant ?? ""] ?? 1))
}
