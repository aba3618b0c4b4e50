// Workers labelled track = "canary" get a share of the conversations, and any request that asks with `x-canary: true`.
// They must serve the same model name as the others. For a new name, give weights to `routes` under `[models]`.
import "cache_aware" as default;

const SHARE = param("share", 0.05);

fn pick(req, targets) {
    let share = if req.header("x-canary") == "true" { 1 } else { SHARE };
    default::pick(req, targets.split(targets.label("track") == "canary", share))
}
