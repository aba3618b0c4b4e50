"""`engines` is one worker with two ranks."""

import pytest

from engines import BLOCK_TOKENS
from harness import RANK_HEADER
from pools import targets
from prompts import CHAT, RESPONSES, cached_tokens, fresh_text, request

WORDS = 100


def holders(engine, route, body):
    """Ask the engine itself which ranks have a prompt cached, and so have run it."""

    def holds(rank):
        pinned = body | {"routed_dp_rank": rank}
        reply = engine.post(route, pinned, {RANK_HEADER: str(rank)})
        return cached_tokens(reply) >= WORDS - BLOCK_TOKENS

    return [rank for rank in (0, 1) if holds(rank)]


class RankChecks:
    def test_both_ranks_are_found(self, gateway):
        assert [target["rank"] for target in targets(gateway)] == [0, 1]

    @pytest.mark.parametrize("rank", [1, 0])
    def test_the_rank_in_the_header_runs(self, gateway, engines, route, rank):
        body = request(route, fresh_text(WORDS))
        stale = body | {"routed_dp_rank": 1 - rank}

        assert gateway.post(route, stale, {RANK_HEADER: str(rank)}).status == 200
        assert holders(engines[0], route, body) == [rank]

    @pytest.mark.parametrize("field", ["routed_dp_rank", "data_parallel_rank"])
    @pytest.mark.parametrize("rank", [1, 0])
    def test_the_rank_in_the_body_runs(self, gateway, engines, field, rank):
        body = request(CHAT, fresh_text(WORDS))

        assert gateway.post(CHAT, body | {field: rank}).status == 200
        assert holders(engines[0], CHAT, body) == [rank]

    @pytest.mark.parametrize("rank", [1, 0])
    def test_a_repeat_goes_to_the_rank_that_has_it(self, gateway, rank):
        body = request(CHAT, fresh_text(400))
        assert gateway.post(CHAT, body, {RANK_HEADER: str(rank)}).status == 200

        assert cached_tokens(gateway.post(CHAT, body)) >= 400

    def test_stored_responses_are_found(self, gateway):
        for rank in "0101":
            body = request(RESPONSES, fresh_text(5), 2) | {"store": True}
            stored = gateway.post(RESPONSES, body, {RANK_HEADER: rank}).json()["id"]

            assert gateway.get(f"{RESPONSES}/{stored}").json()["id"] == stored
