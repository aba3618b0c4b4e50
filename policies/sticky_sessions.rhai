// A session starts where the default puts it and stays there, through reloads and as workers are added.
// It moves only when its target is down or draining, and then stays at the new one.
import "cache_aware" as default;

fn pick(req, targets) {
    default::pick(req, targets.sticky(req.session))
}
