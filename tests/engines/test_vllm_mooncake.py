"""A vLLM prefill worker that hands its cache to a decode worker by Mooncake."""

from functools import partial

import pytest

from checks.answers import AnswerChecks
from checks.memory import MemoryChecks
from checks.split import KilledLegChecks, SplitChecks, VllmTransferChecks
from engines import started, vllm
from pools import split_pool
from prompts import VLLM_ROUTES

ROUTES = VLLM_ROUTES
SETTINGS = 'connector = "mooncake"'
launch = partial(vllm, connector="MooncakeConnector")


@pytest.fixture(scope="module")
def engines():
    with started([launch(role="prefill"), launch(role="decode")]) as engines:
        yield engines


@pytest.fixture
def config(engines):
    return split_pool(*engines, SETTINGS)


class TestAnswers(AnswerChecks):
    pass


class TestSplit(SplitChecks, VllmTransferChecks):
    @pytest.mark.xfail(reason="decode counts the transferred cache as a hit")
    def test_a_new_prompt_is_not_counted_as_a_hit(self, gateway):
        super().test_a_new_prompt_is_not_counted_as_a_hit(gateway)


class TestMemory(MemoryChecks):
    @pytest.mark.xfail(reason="decode waits for a prefill that the gateway closed")
    def test_a_cancel_during_prefill_is_freed(self, gateway, engines):
        super().test_a_cancel_during_prefill_is_freed(gateway, engines)


class TestKilledLegs(KilledLegChecks):
    settings = SETTINGS
    launch = staticmethod(launch)
