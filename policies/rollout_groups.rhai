// For RL: the samples of one group share a prompt, so they go to one rank and it is prefilled once.
// A new group goes where the least context is being decoded, and the default places whatever has no group.
import "cache_aware" as default;

const GROUP_HEADER = param("group_header", "x-rollout-group");

fn pick(req, targets) {
    let group = req.header(GROUP_HEADER) ?? req.session;
    if group == () { default::pick(req, targets) } else { targets.sticky(group, targets.min_by(targets.active_tokens)) }
}
