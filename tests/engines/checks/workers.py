"""`engines` is two ordinary workers."""

import pytest

from engines import BLOCK_TOKENS, MODEL
from harness import RANK_HEADER, WORKER_HEADER
from prompts import CHAT, answer, cached_tokens, chat, fresh_text, message


class WorkerChecks:
    @pytest.fixture
    def config(self, engines):
        first, second = engines
        return f"""
            [pools.main]
            workers = [
              {{ url = "{first.url}", dp_start_rank = 0 }},
              {{ url = "{second.url}", dp_start_rank = 1 }},
            ]
        """

    def test_the_model_is_found(self, gateway):
        cards = gateway.get("/v1/models").json()["data"]

        assert [card["id"] for card in cards] == [MODEL]

    def test_later_turns_hit_the_cache_of_their_worker(self, gateway, engines):
        conversations = [[message("user", fresh_text(400))] for _ in engines]
        # Opened on different workers, so that no constant choice can pass.
        replies = [
            gateway.post(CHAT, chat(said, 4), {RANK_HEADER: str(rank)})
            for rank, said in enumerate(conversations)
        ]

        # Nor can taking turns, in this order.
        for index in [1, 1, 0, 0]:
            said, previous = conversations[index], replies[index]
            said += [message("assistant", answer(previous)), message("user", "Go on.")]

            replies[index] = gateway.post(CHAT, chat(said, 4))

            assert replies[index].headers[WORKER_HEADER] == engines[index].url
            earlier = previous.json()["usage"]["prompt_tokens"]
            assert cached_tokens(replies[index]) > earlier - BLOCK_TOKENS
