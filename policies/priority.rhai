// When every target is full, higher classes go first and the lowest is shed first.
// A class comes from the tenant, or from the `x-priority` header where there are no tenants.
const CLASSES = param("classes", #{ high: 0, normal: 1, low: 2 });
const MAX_INFLIGHT = param("max_inflight", 64);
const SHED_LOWEST_AT = param("shed_lowest_at", 100); // a full queue sheds the rest, lowest first

fn pick(req, targets) {
    let best = targets.min_by(targets.inflight);
    if best.inflight < MAX_INFLIGHT {
        return best;
    }
    let class = CLASSES[req.tenant ?? req.header("x-priority") ?? ""] ?? 1;
    if class >= 2 && req.queue_length > SHED_LOWEST_AT {
        return reject(429, "The fleet is full, and low-priority requests are being shed.");
    }
    hold(class) // equals keep their order of arrival
}
