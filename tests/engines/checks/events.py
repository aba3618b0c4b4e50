"""With cache events, the gateway predicts the hits that the engine then reports."""

import os
import random
from contextlib import contextmanager

import pytest

from checks.tenants import key, tenants
from engines import BLOCK_TOKENS
from harness import RANK_HEADER
from pools import gateway_for, pool, targets
from prompts import (
    CHAT,
    COMPLETIONS,
    cached_tokens,
    chat,
    fresh_text,
    message,
    request,
)

WORDS = 160


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# Each differs from a plain chat before its long text, so a wrong rendering shows.
def plain(text):
    return chat([message("user", text)])


def turns(text):
    said = [message("system", "Be brief."), message("user", "Hi")]
    return chat([*said, message("assistant", "Hello."), message("user", text)])


def several_parts(text):
    return chat([message("user", parts("Read this.", "All of it.", text))])


def last_assistant(text):
    return chat([message("user", "Hi"), message("assistant", text)])


def continued(text):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    return last_assistant(text) | options


def developer(text):
    return chat([message("developer", "Be brief."), message("user", text)])


def late_developer(text):
    said = [message("system", "Be kind."), message("user", "Hi")]
    return chat([*said, message("developer", "Be brief."), message("user", text)])


def salted(text):
    return plain(text) | {"cache_salt": "pepper"}


CHATS = [
    plain,
    turns,
    salted,
    continued,
    several_parts,
    last_assistant,
    developer,
    late_developer,
]


@contextmanager
def following(engine, more=""):
    settings = f'cache_events = {{ tokenizer = "{os.environ["MODEL_DIR"]}" }}'
    with gateway_for(pool([engine], settings) + more) as gateway:
        ranks = len(targets(gateway))
        gateway.wait_until(
            "it follows every rank",
            lambda: gateway.admin.metric("shunter_cache_event_ranks") == ranks,
        )
        yield gateway


def predicted(gateway, route, body, tenant=None):
    """Give each rank's cached tokens, as the policy would see them."""
    query = f"path={route}&tenant={tenant}" if tenant else f"path={route}"
    (leg,) = gateway.admin.post(f"/explain?{query}", body).json()["legs"]
    ranks = sorted(leg["targets"], key=lambda target: target["facts"]["rank"])
    return [target["facts"]["cached_tokens"] for target in ranks]


def catch_up(gateway, sender, headers=None, tenant=None):
    """Wait for a rank's events so far, by sending it a prompt to look for."""
    marker = request(COMPLETIONS, "") | {"prompt": random.sample(range(99, 9999), 70)}
    assert sender.post(COMPLETIONS, marker, headers).status == 200
    gateway.wait_until(
        "the events have arrived",
        lambda: any(predicted(gateway, COMPLETIONS, marker, tenant)),
    )


def assert_agree(prediction, reply):
    assert prediction == pytest.approx(cached_tokens(reply), abs=BLOCK_TOKENS)


class EventChecks:
    """Prompts are first sent around the gateway, so only events can tell it of them."""

    @pytest.fixture
    def gateway(self, engines):
        with following(engines[0]) as gateway:
            yield gateway

    def check_prediction(self, gateway, engine, route, body):
        assert engine.post(route, body).status == 200
        catch_up(gateway, engine)

        (prediction,) = predicted(gateway, route, body)
        reply = gateway.post(route, body)

        assert cached_tokens(reply) >= WORDS - BLOCK_TOKENS
        assert_agree(prediction, reply)

    @pytest.mark.parametrize("make_chat", CHATS)
    def test_a_chats_hit_is_predicted(self, gateway, engines, make_chat):
        self.check_prediction(gateway, engines[0], CHAT, make_chat(fresh_text(WORDS)))

    def test_a_completions_hit_is_predicted(self, gateway, engines):
        body = request(COMPLETIONS, fresh_text(WORDS))
        self.check_prediction(gateway, engines[0], COMPLETIONS, body)

    def test_a_flush_is_seen(self, gateway, engines):
        body = plain(fresh_text(400))
        assert gateway.post(CHAT, body).status == 200
        assert predicted(gateway, CHAT, body) != [0]

        engines[0].flush()
        catch_up(gateway, engines[0])

        assert predicted(gateway, CHAT, body) == [0]
        assert cached_tokens(gateway.post(CHAT, body)) == 0

    @pytest.mark.parametrize("salt", [{}, {"cache_salt": "mine"}], ids=["bare", "salt"])
    def test_each_tenants_hit_is_predicted(self, engines, salt):
        body = plain(fresh_text(WORDS)) | salt
        both = tenants(a="", b="")
        with (
            following(engines[0], both) as gateway,
            gateway_for(pool(engines[:1]) + both) as replica,
        ):
            assert replica.post(CHAT, body, key("a")).status == 200
            catch_up(gateway, replica, key("a"), "a")

            assert predicted(gateway, CHAT, body, "a")[0] >= WORDS - BLOCK_TOKENS
            others = [("a", body), ("b", body), ("a", body | {"cache_salt": "other"})]
            for tenant, sent in others:
                (prediction,) = predicted(gateway, CHAT, sent, tenant)
                assert_agree(prediction, gateway.post(CHAT, sent, key(tenant)))


class RankEventChecks:
    @pytest.mark.parametrize("rank", [1, 0])
    def test_events_are_credited_to_their_rank(self, engines, rank):
        body, pin = plain(fresh_text(WORDS)), {RANK_HEADER: str(rank)}
        with following(engines[0]) as gateway:
            assert engines[0].post(CHAT, body, pin).status == 200
            catch_up(gateway, engines[0], pin)

            predictions = predicted(gateway, CHAT, body)
            reply = gateway.post(CHAT, body)

        assert predictions[rank] >= WORDS - BLOCK_TOKENS > predictions[1 - rank]
        assert_agree(predictions[rank], reply)
