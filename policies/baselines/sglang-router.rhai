// The `cache_aware` policy of sglang-router (https://github.com/sgl-project/sglang), with its command line's defaults.
// A request goes to its longest match, unless that is short or the fleet is out of balance.
//
// It differs from the original in that sglang-router matches characters, in a tree whose size is not the caches'.

const CACHE_THRESHOLD = param("cache_threshold", 0.3);
const BALANCE_ABS = param("balance_abs_threshold", 64);
const BALANCE_REL = param("balance_rel_threshold", 1.5);

fn pick(req, targets) {
    let most = targets.inflight.max();
    let fewest = targets.inflight.min();
    let is_imbalanced = most - fewest > BALANCE_ABS && most > BALANCE_REL * fewest;
    let longest = targets.cached_tokens.max();
    if is_imbalanced || longest <= CACHE_THRESHOLD * req.tokens {
        return targets.min_by(targets.inflight);
    }
    // Its tree names one worker for a prefix, whatever the others that have it are doing.
    targets.prefer(targets.cached_tokens == longest)[0]
}
