// A request hook: a request for the model "auto" gets one by its `x-tier` header, or else by its prompt's length.
const AUTO = param("auto", "auto");
const TIERS = param("tiers", #{ fast: "small", best: "large" });
const SHORT_MODEL = param("short_model", "small");
const LONG_MODEL = param("long_model", "large");
const LONG_TOKENS = param("long_tokens", 8000);

fn on_request(req) {
    if req.model != AUTO {
        return;
    }
    let named = TIERS[req.header("x-tier") ?? ""];
    req.model = named ?? if req.tokens >= LONG_TOKENS { LONG_MODEL } else { SHORT_MODEL };
}
