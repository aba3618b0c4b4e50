"""Claude Code keeps its worker, and hits its cache. `engines` is two workers."""

import uuid

from engines import BLOCK_TOKENS
from harness import WORKER_HEADER
from prompts import MESSAGES, answer, cached_tokens, chat, fresh_text, message

WORDS = 300


def turn(rules, said):
    billing = f"x-anthropic-billing-header: cc_version=2.1.200; cch={uuid.uuid4().hex};"
    system = [
        {"type": "text", "text": billing},
        {"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}},
    ]
    return chat(said, 2) | {"system": system}


class AgentChecks:
    def test_claude_codes_billing_line_costs_no_hit(self, gateway):
        rules, said = fresh_text(WORDS), [message("user", "Hi")]
        first = reply = gateway.post(MESSAGES, turn(rules, said))

        for _ in range(3):
            said += [message("assistant", answer(reply)), message("user", "Go on.")]
            reply = gateway.post(MESSAGES, turn(rules, said))

            assert reply.headers[WORKER_HEADER] == first.headers[WORKER_HEADER]
            assert cached_tokens(reply) >= WORDS - BLOCK_TOKENS
