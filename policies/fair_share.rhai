// A full fleet is divided between the tenants by their shares, in tokens served. Unlike the default, which waits for an
// engine to show that it is full, this takes a target to be full at a stated number of requests.
import "cache_aware" as default;

const SHARES = param("shares", #{}); // by tenant; its `share` in the config if not listed
const MAX_INFLIGHT = param("max_inflight", 64);

fn pick(req, targets) {
    req.set_share(SHARES[req.tenant ?? ""]);
    let open = targets.only(targets.inflight < MAX_INFLIGHT);
    if open.is_empty() { hold(0) } else { default::pick(req, open) }
}
