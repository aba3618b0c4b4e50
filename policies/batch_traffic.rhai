// A request hook: batch traffic waits behind its own tenant's other requests, and is tagged in the log and the metrics.
// A client marks it with `x-priority: batch`, or by asking for the model "NAME:batch".
const HEADER = param("header", "x-priority");
const SUFFIX = param("suffix", ":batch");

fn on_request(req) {
    let model = req.model ?? "";
    let is_named = model.ends_with(SUFFIX);
    if is_named {
        req.model = model.sub_string(0, model.len() - SUFFIX.len());
    }
    if is_named || req.header(HEADER) == "batch" {
        req.batch = true;
        req.tag("batch");
    }
}
