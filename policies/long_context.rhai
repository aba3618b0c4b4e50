// Long prompts go to workers labelled context = "long", where they hold up no short ones.
const LONG_TOKENS = param("long_tokens", 32_000);

fn pick(req, targets) {
    let is_long = targets.label("context") == "long";
    targets = if req.tokens >= LONG_TOKENS { targets.only(is_long) } else { targets.prefer(!is_long) };
    targets.min_by(targets.queued_tokens + 4 * targets.uncached_tokens + 100 * targets.inflight)
}
