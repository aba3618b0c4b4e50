// A request hook: a request for an answer gets these fields, unless it has its own.
const FIELDS = param("fields", #{ temperature: 0.7 });

fn on_request(req) {
    if !req.generates {
        return;
    }
    for name in FIELDS.keys() {
        if req.field(name) == () {
            req.set_field(name, FIELDS[name]);
        }
    }
}
