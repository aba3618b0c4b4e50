"""One vLLM worker with two data-parallel ranks."""

import pytest

from checks.events import RankEventChecks
from checks.ranks import RankChecks
from engines import started, vllm
from prompts import VLLM_ROUTES

ROUTES = VLLM_ROUTES


@pytest.fixture(scope="module")
def engines():
    with started([vllm(ranks=2)]) as engines:
        yield engines


class TestRanks(RankChecks):
    pass


class TestEvents(RankEventChecks):
    pass
