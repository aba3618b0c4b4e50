// The cost function of NVIDIA Dynamo's KV router (https://github.com/ai-dynamo/dynamo), with the defaults of 1.6.1: the
// prefill that a target would have, less a credit for what it has cached, plus the contexts that it is decoding.
// It does better on long conversations with `prefill_load_scale = 16`.
//
// It differs from the original in that Dynamo counts a prefill whole until its first token, and a block that running
// requests share only once.

const PREFILL_SCALE = param("prefill_load_scale", 1.0);
const OVERLAP_CREDIT = param("overlap_score_credit", 1.0);

fn pick(req, targets) {
    let prefill = targets.queued_tokens + req.tokens - OVERLAP_CREDIT * targets.cached_tokens;
    targets.min_by(PREFILL_SCALE * prefill.max(0) + targets.active_tokens)
}

fn pick_decode(req, targets, prefill) {
    targets.min_by(targets.active_tokens)
}
