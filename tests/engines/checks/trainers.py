"""One call reaches every worker. `engines` is two workers."""

import json

import pytest

from checks.events import predicted
from checks.memory import assert_serves, endless, wait_until_free
from engines import Sglang
from harness import read_reply
from pools import TRAINERS, pool
from prompts import CHAT, cached_tokens, fresh_text, request


def command(gateway, engines, path, body=None):
    reply = gateway.post(path, body or {})

    assert reply.status == 200, reply.body
    assert reply.json()["successful"] == [engine.url for engine in engines]


def wait_until_one_is_busy(gateway, engines):
    gateway.wait_until("one is busy", lambda: any(e.kv_usage() for e in engines))


class TrainerChecks:
    @pytest.fixture
    def config(self, engines):
        return pool(engines, TRAINERS)

    def test_a_flush_empties_the_caches_and_the_index(self, gateway, engines):
        body = request(CHAT, fresh_text(200))
        assert gateway.post(CHAT, body).status == 200
        assert any(predicted(gateway, CHAT, body))

        command(gateway, engines, "/flush_cache?timeout=10")

        assert not any(predicted(gateway, CHAT, body))
        assert [cached_tokens(e.post(CHAT, body)) for e in engines] == [0, 0]

    @pytest.mark.parametrize("path", ["/pause_generation", "/abort_request"])
    def test_open_requests_are_ended(self, gateway, engines, path):
        with gateway.posting(CHAT, endless(20, stream=False)) as connection:
            wait_until_one_is_busy(gateway, engines)
            try:
                command(gateway, engines, path, {"abort_all": True})
                reply = read_reply(connection)
            finally:
                command(gateway, engines, "/continue_generation")

        assert reply.json()["choices"][0]["finish_reason"] == "abort"
        assert_serves(gateway)
        wait_until_free(*engines)

    def test_a_request_outlasts_a_pause_in_place(self, gateway, engines):
        body = request(CHAT, fresh_text(20), 40) | {"ignore_eos": True}
        with gateway.posting(CHAT, body) as connection:
            wait_until_one_is_busy(gateway, engines)
            command(gateway, engines, "/pause_generation", {"mode": "in_place"})
            command(gateway, engines, "/continue_generation")

            assert read_reply(connection).json()["usage"]["completion_tokens"] == 40

    def test_a_request_is_aborted_by_its_id(self, gateway, engines):
        with gateway.posting(CHAT, endless(20) | {"rid": "mine"}) as connection:
            stream = connection.getresponse()
            # SGLang's id is the client's `rid`, and vLLM makes its own.
            rid = json.loads(stream.readline().removeprefix(b"data: "))["id"]

            command(gateway, engines, "/abort_request", {"rid": rid})

            assert b'"abort"' in stream.read()
        assert (rid == "mine") == isinstance(engines[0], Sglang)
        wait_until_free(*engines)
