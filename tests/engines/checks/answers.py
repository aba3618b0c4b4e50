"""A client cannot tell the gateway from the engine."""

import uuid

import pytest

from prompts import CHAT, COMPLETIONS, answer, fresh_text, request

# Not ASCII, and with characters that JSON escapes, to show a splice in the wrong place.
QUESTION = 'Grüße, "世界" }\n\\ Count from one to twenty: one, two, three,'
# Each is valid from a client, and wrong for vLLM's prefill leg unless it is edited.
OPTIONS = {
    "no-limit": {"max_tokens": None, "stop": [" "], "min_tokens": 3},
    "newer-limit": {"max_completion_tokens": 9},
    "usage": {"stream": True, "stream_options": {"include_usage": True}},
    "minimum": {"min_tokens": 4, "stop_token_ids": [2], "ignore_eos": False},
}


def question():
    return f"{fresh_text(60)} {QUESTION}"


def uncached(body):
    """Keep an answer from resting on the cache that another request left."""
    return body | {"cache_salt": uuid.uuid4().hex}


class AnswerChecks:
    @pytest.fixture
    def direct(self, engines):
        return engines[-1].post

    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
    def test_an_answer_equals_a_direct_one(self, gateway, direct, route, stream):
        body = request(route, question(), 6) | {"stream": stream}

        assert answer(gateway.post(route, body)) == answer(
            direct(route, uncached(body))
        )

    @pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
    def test_options_mean_the_same(self, gateway, direct, options):
        body = request(CHAT, question(), 6) | options

        assert answer(gateway.post(CHAT, body)) == answer(direct(CHAT, uncached(body)))

    def test_a_clients_own_transfer_fields_do_nothing(self, gateway, direct):
        body = request(CHAT, question(), 6)
        own = {"disagg_prefill_dp_rank": 9, "kv_transfer_params": "not an object"}

        reply = gateway.post(CHAT, body | own | {"bootstrap_room": "not a number"})

        assert answer(reply) == answer(direct(CHAT, uncached(body)))

    @pytest.mark.parametrize(
        "prompt",
        [["One, two,", "Red, green,", "Monday,"], [[504, 905], [339]], [504, 905]],
        ids=["texts", "lists-of-ids", "ids"],
    )
    def test_each_prompt_of_a_batch_is_answered(self, gateway, direct, prompt):
        body = request(COMPLETIONS, "", 4) | {"prompt": prompt}

        reply = gateway.post(COMPLETIONS, body)

        assert answer(reply) == answer(direct(COMPLETIONS, uncached(body)))
