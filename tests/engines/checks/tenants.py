"""Tenants share an engine's cache only if the config groups them."""

import pytest

from engines import BLOCK_TOKENS
from pools import gateway_for, pool
from prompts import CHAT, cached_tokens, fresh_text, request

WORDS = 100


def tenants(**settings):
    tables = (
        f'[tenants.{name}]\nkeys = "key-of-{name}"\n{more}\n'
        for name, more in settings.items()
    )
    return "".join(tables)


def key(tenant):
    return {"Authorization": f"Bearer key-of-{tenant}"}


class TenantChecks:
    @pytest.fixture(autouse=True)
    def _empty_cache(self, engines):
        """Forget even the system prompt that the tenants' other chats began with."""
        engines[0].flush()

    def test_tenants_share_no_cache(self, engines, route):
        body = request(route, fresh_text(WORDS))
        with gateway_for(pool(engines[:1]) + tenants(a="", b="")) as gateway:
            hits = [cached_tokens(gateway.post(route, body, key(t))) for t in "aab"]

        assert hits[1] >= WORDS - BLOCK_TOKENS
        assert hits[2] == 0

    def test_the_same_salt_does_not_join_tenants(self, engines):
        body = request(CHAT, fresh_text(WORDS)) | {"cache_salt": "same"}
        with gateway_for(pool(engines[:1]) + tenants(a="", b="")) as gateway:
            hits = [cached_tokens(gateway.post(CHAT, body, key(t))) for t in "aab"]

        assert hits[1] >= WORDS - BLOCK_TOKENS
        assert hits[2] == 0

    def test_a_group_shares_its_cache(self, engines):
        ours, theirs = 'cache_group = "ours"', 'cache_group = "theirs"'
        body = request(CHAT, fresh_text(WORDS))
        config = pool(engines[:1]) + tenants(a=ours, b=ours, c=theirs)
        with gateway_for(config) as gateway:
            hits = [cached_tokens(gateway.post(CHAT, body, key(t))) for t in "abc"]

        assert hits[1] >= WORDS - BLOCK_TOKENS
        assert hits[2] == 0
