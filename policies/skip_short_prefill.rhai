// A short prompt is quicker to compute on the decode worker than to move there. Only vLLM allows that.
const SHORT_TOKENS = param("short_tokens", 512);

fn pick(req, targets) {
    if req.leg != "prefill" {
        return targets.min_by(targets.active_tokens + targets.queued_tokens);
    }
    if req.tokens < SHORT_TOKENS && targets[0].engine == "vllm" {
        return skip();
    }
    targets.min_by(targets.queued_tokens + 4 * targets.uncached_tokens)
}
