// Long prompts go to workers labelled context = "long", where they hold up no short ones.
import "cache_aware" as default;

const LONG_TOKENS = param("long_tokens", 32_000);

fn pick(req, targets) {
    let is_long = targets.label("context") == "long";
    default::pick(req, if req.tokens >= LONG_TOKENS { targets.only(is_long) } else { targets.prefer(!is_long) })
}
