// Workers labelled tenant = "NAME" serve that tenant alone, and the tenants in `pinned` use no others.
import "cache_aware" as default;

const PINNED = param("pinned", []);

fn pick(req, targets) {
    let owner = if req.tenant in PINNED { req.tenant } else { () };
    default::pick(req, targets.only(targets.label("tenant") == owner))
}
