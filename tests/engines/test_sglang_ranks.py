"""One SGLang worker with two data-parallel ranks."""

import pytest

from checks.events import RankEventChecks
from checks.ranks import RankChecks
from engines import sglang, started
from prompts import SGLANG_ROUTES

ROUTES = SGLANG_ROUTES


@pytest.fixture(scope="module")
def engines():
    with started([sglang(ranks=2)]) as engines:
        yield engines


class TestRanks(RankChecks):
    pass


class TestEvents(RankEventChecks):
    pass
