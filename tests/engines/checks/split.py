"""Prefill and decode apart. `engines` is a prefill worker and a decode worker."""

from checks.memory import prefilling, wait_until_free
from engines import BLOCK_TOKENS, MODEL, started
from harness import read_reply
from pools import gateway_for, split_pool
from prompts import CHAT, answer, fresh_text, request

ADDED_FIELDS = [b"bootstrap_", b"dp_rank", b"kv_transfer_params", b"transfer_id"]


def reported_hits(gateway, body):
    """Send a request, and give the cached tokens that the metrics count for it."""
    names = [
        "shunter_cached_tokens_total",
        "shunter_target_reported_cached_tokens_total",
    ]
    before = [gateway.admin.metric(name) for name in names]
    ended = gateway.admin.metric("shunter_requests_total")
    assert answer(gateway.post(CHAT, body))
    gateway.wait_until(
        "the request is counted",
        lambda: gateway.admin.metric("shunter_requests_total") > ended,
    )
    after = [gateway.admin.metric(name) for name in names]
    return max(new - old for new, old in zip(after, before, strict=True))


class SplitChecks:
    def test_an_error_shows_nothing_that_the_gateway_added(self, gateway, route):
        reply = gateway.post(route, {"model": MODEL})

        assert reply.status == 400, reply.body
        assert [name for name in ADDED_FIELDS if name in reply.body] == []

    def test_a_new_prompt_is_not_counted_as_a_hit(self, gateway):
        body = request(CHAT, fresh_text(200), 4)

        # Every chat begins with the template's own system prompt.
        assert reported_hits(gateway, body) <= BLOCK_TOKENS


class VllmTransferChecks:
    def test_decode_gets_the_cache_from_prefill(self, gateway, engines, route):
        def transferred():
            name = "vllm:prompt_tokens_by_source_total"
            return engines[1].metric(name, source="external_kv_transfer")

        before = transferred()

        assert answer(gateway.post(route, request(route, fresh_text(100), 4)))
        assert transferred() - before >= 100 - BLOCK_TOKENS

    def test_several_choices_are_answered(self, gateway, engines):
        options = {"n": 2, "temperature": 1}

        reply = gateway.post(CHAT, request(CHAT, fresh_text(60), 4) | options)

        assert len(reply.json()["choices"]) == 2
        wait_until_free(*engines)


class KilledLegChecks:
    """These must come last in their module. A subclass says how to `launch` a role."""

    settings = ""

    def test_prefill_is_freed_when_decode_dies(self, engines):
        prefill = engines[0]
        with (
            started([self.launch(role="decode")]) as (decode,),
            gateway_for(split_pool(prefill, decode, self.settings)) as gateway,
            prefilling(gateway, prefill, stream=False) as connection,
        ):
            decode.kill()

            assert read_reply(connection).status in (502, 503)
            wait_until_free(prefill)

    def test_decode_is_freed_when_prefill_dies(self, gateway, engines):
        prefill, decode = engines
        with prefilling(gateway, prefill, stream=False) as connection:
            prefill.kill()

            assert read_reply(connection).status in (502, 503)
            wait_until_free(decode)
