// Each target in turn. It reads no prompt and no load.
fn pick(req, targets) {
    targets.next()
}
