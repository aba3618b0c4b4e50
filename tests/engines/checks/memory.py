"""However a request ends, the engines get its KV cache back."""

from contextlib import contextmanager

import pytest

from engines import CONTEXT_TOKENS
from prompts import CHAT, answer, fresh_text, request

# An engine keeps blocks for 30 s when its partner dies. Its other timeouts, which would
# hide a leak, are far longer than this, and so is an endless answer.
RELEASE_PATIENCE_S = 60
BAD_FIELDS = {
    "no-messages": {"messages": None},
    "bad-option": {"top_p": 7},
    "long-prompt": request(CHAT, "train " * CONTEXT_TOKENS),
    # vLLM's prefill leg has its own limit, so only decode refuses this.
    "long-answer": {"max_tokens": 2 * CONTEXT_TOKENS},
}


def endless(words, stream=True):
    body = request(CHAT, fresh_text(words), CONTEXT_TOKENS - words - 100)
    return body | {"ignore_eos": True, "stream": stream}


def wait_until_busy(engine):
    engine.wait_until("it holds KV cache", lambda: engine.kv_usage() > 0)


def wait_until_free(*engines):
    for engine in engines:
        engine.wait_until(
            f"{engine.url} holds no KV cache",
            lambda engine=engine: engine.kv_usage() == 0,
            RELEASE_PATIENCE_S,
        )


@contextmanager
def prefilling(gateway, engine, stream=True):
    """Hold a request open from when the engine has begun on its prompt."""
    with gateway.posting(CHAT, endless(1200, stream)) as connection:
        wait_until_busy(engine)
        yield connection


def assert_serves(gateway):
    assert answer(gateway.post(CHAT, request(CHAT, fresh_text(40), 4)))


class MemoryChecks:
    """The first of `engines` must compute the prompt, and the last must decode."""

    def test_a_cancelled_stream_is_freed(self, gateway, engines):
        with gateway.posting(CHAT, endless(60)) as connection:
            response = connection.getresponse()
            assert response.readline().startswith(b"data: ")
            wait_until_busy(engines[-1])
            response.close()

        wait_until_free(*engines)
        assert_serves(gateway)

    def test_a_cancelled_whole_answer_is_freed(self, gateway, engines):
        with gateway.posting(CHAT, endless(60, stream=False)):
            decode = engines[-1]
            wait_until_busy(decode)
            held = decode.kv_usage()
            decode.wait_until("the answer grows", lambda: decode.kv_usage() > held)

        wait_until_free(*engines)
        assert_serves(gateway)

    @pytest.mark.parametrize("fields", BAD_FIELDS.values(), ids=BAD_FIELDS)
    def test_a_bad_request_is_refused_and_freed(self, gateway, engines, fields):
        reply = gateway.post(CHAT, request(CHAT, fresh_text(60)) | fields)

        assert reply.status == 400, reply.body
        assert_serves(gateway)
        assert gateway.admin.metric("shunter_target_failures_total") == 0
        wait_until_free(*engines)

    def test_a_cancel_during_prefill_is_freed(self, gateway, engines):
        for stream in (False, True):
            with prefilling(gateway, engines[0], stream):
                pass

            assert_serves(gateway)
            wait_until_free(*engines)
