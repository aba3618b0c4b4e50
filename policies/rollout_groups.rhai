// For RL: the samples of one group share a prompt, so they go to one rank and it is prefilled once.
// A new group goes where the least context is being decoded.
const GROUP_HEADER = param("group_header", "x-rollout-group");

fn pick(req, targets) {
    targets.sticky(req.header(GROUP_HEADER) ?? req.session, targets.min_by(targets.active_tokens))
}
