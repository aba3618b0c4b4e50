// A request hook: it refuses prompts that are too long, and fields that you do not allow.
const MAX_PROMPT_TOKENS = param("max_prompt_tokens", 128_000);
const FORBIDDEN_FIELDS = param("forbidden_fields", ["prompt_logprobs"]);

fn on_request(req) {
    for name in FORBIDDEN_FIELDS {
        if req.field(name) != () {
            reject(400, `The field ${name} is not allowed here.`);
        }
    }
    if req.tokens > MAX_PROMPT_TOKENS {
        reject(413, `The prompt is over the limit of about ${MAX_PROMPT_TOKENS} tokens.`);
    }
}
