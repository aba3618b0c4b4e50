// Whenever requests wait, higher classes go first, and the lowest is shed first.
// A class comes from the tenant, or from the `x-priority` header where there are no tenants.
import "cache_aware" as default;

const CLASSES = param("classes", #{ high: 0, normal: 1, low: 2 });
const MAX_INFLIGHT = param("max_inflight", ()); // a target with this many requests is full
const SHED_LOWEST_AT = param("shed_lowest_at", 100); // a full queue sheds the rest, lowest first

// With no `max_inflight`, an engine that reports its load may have more than 64 for as long as it runs nearly all of them.
fn is_full(targets) {
    if MAX_INFLIGHT != () {
        return targets.inflight >= MAX_INFLIGHT;
    }
    (targets.inflight >= 64) & ((targets.waiting >= 8) | (targets.engine == "openai"))
}

fn pick(req, targets) {
    let class = CLASSES[req.tenant ?? req.header("x-priority") ?? ""] ?? 1;
    req.set_class(class);
    let open = targets.only(!is_full(targets));
    let verdict = if open.is_empty() { hold(class) } else { default::pick(req, open) };
    if class >= 2 && req.queue_length > SHED_LOWEST_AT && verdict.is_hold() {
        return reject(429, "The fleet is full, and low-priority requests are being shed.");
    }
    verdict
}
