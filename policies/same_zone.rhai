// The cache moves between prefill and decode within one zone, as long as some zone has both up.
import "cache_aware" as default;

fn pick_prefill(req, targets) {
    default::pick(req, targets.prefer(targets.label("zone").is_in(req.decoders.label("zone"))))
}

fn pick_decode(req, targets, prefill) {
    if prefill != () {
        targets = targets.prefer(targets.label("zone") == prefill.label("zone"));
    }
    default::pick(req, targets)
}
