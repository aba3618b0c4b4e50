"""An SGLang prefill worker with two ranks that hands its cache to a decode worker."""

import random

import pytest

from checks.answers import AnswerChecks
from checks.memory import MemoryChecks, wait_until_busy, wait_until_free
from checks.split import KilledLegChecks, SplitChecks
from engines import sglang, started
from harness import read_reply
from pools import TRAINERS, gateway_for, split_pool
from prompts import (
    CHAT,
    GENERATE,
    SGLANG_ROUTES,
    answer,
    cached_tokens,
    fresh_text,
    request,
)

ROUTES = SGLANG_ROUTES


@pytest.fixture(scope="module")
def engines():
    with started([sglang(ranks=2, role="prefill"), sglang(role="decode")]) as engines:
        yield engines


@pytest.fixture
def config(engines):
    return split_pool(*engines, TRAINERS)


def post_to_both(engines, route, body, prefill_rank=0):
    """Send both legs by hand, since neither worker answers alone."""
    prefill, decode = engines
    meeting = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": random.randrange(1, 2**62),
        "disagg_prefill_dp_rank": prefill_rank,
    }
    with prefill.posting(route, body | meeting | {"routed_dp_rank": prefill_rank}):
        return decode.post(route, body | meeting)


class TestAnswers(AnswerChecks):
    @pytest.fixture
    def direct(self, engines):
        return lambda route, body: post_to_both(engines, route, body)


class TestSplit(SplitChecks):
    def test_the_chosen_prefill_rank_runs(self, engines):
        seen = set()
        with gateway_for(split_pool(*engines, 'policy = "round_robin"')) as gateway:
            for _ in range(2):
                body = request(CHAT, fresh_text(100), 2)
                rank = int(gateway.post(CHAT, body).headers["x-shunter-prefill-rank"])
                seen.add(rank)

                assert cached_tokens(post_to_both(engines, CHAT, body, 1 - rank)) < 100
                assert cached_tokens(post_to_both(engines, CHAT, body, rank)) >= 100
        assert seen == {0, 1}

    def test_the_prompts_logprobs_come_from_prefill(self, gateway):
        body = request(GENERATE, fresh_text(20), 2)
        options = {"return_logprob": True, "logprob_start_len": 0}

        meta = gateway.post(GENERATE, body | options).json()["meta_info"]

        assert len(meta["input_token_logprobs"]) == meta["prompt_tokens"]
        assert len(meta["output_token_logprobs"]) == 2

    def test_an_abort_during_prefill_ends_both_legs(self, gateway, engines):
        body = request(GENERATE, fresh_text(1200), 4000) | {"rid": "mine"}
        with gateway.posting(GENERATE, body) as connection:
            wait_until_busy(engines[0])

            assert gateway.post("/abort_request", {"rid": "mine"}).status == 200

            reply = read_reply(connection)
        # Decode reports it as a failed transfer, or as an abort, by how far it had got.
        assert b"abort" in reply.body.lower(), reply.body
        wait_until_free(*engines)

    def test_a_batch_of_generate_is_answered_in_order(self, gateway):
        texts = ["One, two,", "Red, green,", "Monday,"]
        singly = [gateway.post(GENERATE, request(GENERATE, text, 4)) for text in texts]

        batch = gateway.post(GENERATE, request(GENERATE, "", 4) | {"text": texts})

        assert [item["text"] for item in batch.json()] == list(map(answer, singly))


class TestMemory(MemoryChecks):
    pass


class TestKilledLegs(KilledLegChecks):
    launch = staticmethod(sglang)
