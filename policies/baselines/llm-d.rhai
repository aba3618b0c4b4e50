// The rule that llm-d (https://llm-d.ai) recommends: its `prefix-cache-affinity-filter`, then its `token-load-scorer`.
// A request keeps to the targets that have most of its prompt, unless they are far behind the others.
//
// It differs from the original in that llm-d counts a prefill whole until its first token, and may explore at random.

const AFFINITY = param("affinity_threshold", 0.8);
const MAX_PENALTY_MS = param("max_ttft_penalty_ms", 18_000);
// Prompt tokens a second. llm-d measured this for Qwen3-32B on two H100s.
const PEAK_PREFILL = param("peak_prefill_throughput", 15_928);
// llm-d matches no more of a prompt than this.
const MATCHED_TOKENS = 131_072;

fn pick(req, targets) {
    let is_sticky = targets.cached_tokens >= AFFINITY * min(req.tokens, MATCHED_TOKENS);
    let candidates = targets.prefer(is_sticky);
    let penalty = candidates.queued_tokens.min() - targets.queued_tokens.min();
    if 1000 * penalty > MAX_PENALTY_MS * PEAK_PREFILL {
        candidates = targets;
    }
    candidates.min_by(targets.queued_tokens + targets.uncached_tokens)
}

// Its `active-request-scorer`.
fn pick_decode(req, targets, prefill) {
    targets.min_by(targets.inflight)
}
