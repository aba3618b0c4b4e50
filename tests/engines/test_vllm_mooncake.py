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
    pass


class TestMemory(MemoryChecks):
    pass


class TestKilledLegs(KilledLegChecks):
    settings = SETTINGS
    launch = staticmethod(launch)
