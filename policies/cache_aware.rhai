// Each request goes where its first token should come soonest, counting what it would cost the others too.
// Quantities are in prompt tokens, so the numbers suit engines of any speed.

// A token that is prefilled again delays later requests as well as this one.
const MISS_WEIGHT = param("miss_weight", 3.5);
// Each running request slows the others a little.
const REQUEST_TOKENS = param("request_tokens", 100);
// A request waits here until its target has only this much to spare. An engine's own queue is first come, first served
// and final; ours lets short prompts go first, and lets a request change its mind.
const HOLD_ABOVE = param("hold_above", 256);
// How fast waiting makes up for a long prompt.
const AGEING = param("ageing", 0.15);
// The longest that a session is kept out so that those in the caches are not evicted.
const MAX_WAIT_MS = 1000 * param("max_wait_s", 300);

fn pick(req, targets) {
    // Agents send their whole context with each turn. If they outgrew the caches, each turn would evict another's.
    let is_agent = req.return_rate > 0.85;
    if is_agent {
        let has_room = targets.room_tokens >= 0;
        if !has_room.any() && req.waited_ms < MAX_WAIT_MS {
            return hold(1e15 + req.arrival_tokens); // behind all who wait only for prefill
        }
        targets = targets.prefer(has_room);
    }

    // A prefix that many prompts use, such as a system prompt, repays being copied to another target.
    let cached = targets.cached_tokens;
    let common = req.shared_tokens;
    let work = (req.tokens + REQUEST_TOKENS) - cached.max(common) - cached.min(common) / (1 + req.shared_uses) ** 2;
    let work = work.max(REQUEST_TOKENS);

    let wait = targets.queued_tokens + targets.held_tokens + REQUEST_TOKENS * targets.inflight;
    // A miss costs more in a saturated or crowded fleet, and most on a target where it stalls many running answers.
    let miss_weight = max(MISS_WEIGHT * (1 + 3 * targets.saturation.mean()), targets.inflight.mean() / 2);
    let miss_weight = miss_weight + targets.inflight / 25;
    let best = targets.min_by((wait + work) / (targets.weight * targets.speed) + (miss_weight - 1) * work);

    // A prompt with next to nothing to prefill would be first in line anyway, and only waits if others already do.
    let is_busy = best.excess_tokens > HOLD_ABOVE && best.uncached_tokens + best.held_tokens > HOLD_ABOVE;
    // Holding does not help where others fill the engine's queue, or where one URL may hide a whole cluster.
    if is_busy && best.outside_tokens == 0 && best.engine != "openai" {
        // An agent's cached context would be evicted if it waited long behind others' cold ones.
        let head_start = if is_agent { 8 * best.cached_tokens } else { 0 };
        return hold(best.uncached_tokens - head_start + AGEING * req.arrival_tokens);
    }
    best
}

// A decoding step reads every running request's context, and has a cost for each request besides.
fn pick_decode(req, targets, prefill) {
    targets.min_by((targets.active_tokens + 3000 * (targets.inflight + 1)) / (targets.weight * targets.speed))
}
