// A client's rank holds for both legs. With no rank, a session stays on one target. With neither, the default chooses.
import "cache_aware" as default;

fn pick(req, targets) {
    // The gateway itself keeps a named rank for decode. Prefill, which may have fewer ranks, is up to the script.
    if req.leg == "prefill" {
        targets = targets.prefer(targets.rank == req.prefill_rank);
    }
    if req.session != () {
        return targets.by_hash(req.session);
    }
    default::pick(req, targets)
}
