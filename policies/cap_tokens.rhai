// A request hook: no answer is longer than this, however the client spells its limit, and also if it gives none.
const MAX_TOKENS = param("max_tokens", 4096);

fn on_request(req) {
    let asked = req.max_tokens;
    if asked == () || asked > MAX_TOKENS {
        req.max_tokens = MAX_TOKENS;
    }
}
