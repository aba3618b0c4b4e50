// Workers labelled track = "canary" get a share of the requests, and any that ask with `x-canary: true`.
const SHARE = param("share", 0.05);

fn pick(req, targets) {
    let is_canary = targets.label("track") == "canary";
    let wanted = req.header("x-canary") == "true" || chance(SHARE);
    targets.prefer(if wanted { is_canary } else { !is_canary }).min_by(targets.inflight)
}
