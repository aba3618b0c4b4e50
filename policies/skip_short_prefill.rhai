// A short prompt is quicker to compute on the decode worker than to move there. Only vLLM allows that.
import "cache_aware" as default;

const SHORT_TOKENS = param("short_tokens", 512);

fn pick(req, targets) {
    if req.leg == "prefill" && req.tokens < SHORT_TOKENS && targets[0].engine == "vllm" {
        return skip();
    }
    default::pick(req, targets)
}
