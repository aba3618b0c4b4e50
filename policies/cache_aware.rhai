const MISS_WEIGHT = param("miss_weight", 4);
const REQUEST_TOKENS = param("request_tokens", 100);
const HOLD_ABOVE = param("hold_above", 2048);
const AGEING = param("ageing", 0.2);

fn pick(req, targets) {
    if req.leg == "decode" {
        return targets.min_by(targets.active_tokens + 3000 * targets.inflight);
    }
    let best = targets.min_by(targets.queued_tokens + MISS_WEIGHT * targets.uncached_tokens + REQUEST_TOKENS * targets.inflight);
    if best.queued_tokens > HOLD_ABOVE && best.engine != "openai" {
        return hold(best.uncached_tokens + AGEING * req.arrival_tokens);
    }
    best
}
