"""Two SGLang workers."""

import pytest

from checks.agents import AgentChecks
from checks.answers import AnswerChecks
from checks.events import EventChecks
from checks.memory import MemoryChecks, assert_serves
from checks.tenants import TenantChecks
from checks.trainers import TrainerChecks
from checks.usage import UsageChecks
from checks.workers import WorkerChecks
from engines import MODEL, sglang, started
from prompts import CHAT, COMPLETIONS, SGLANG_ROUTES, request

ROUTES = SGLANG_ROUTES


@pytest.fixture(scope="module")
def engines():
    with started([sglang(), sglang()]) as engines:
        yield engines


class TestAnswers(AnswerChecks):
    pass


class TestWorkers(WorkerChecks):
    pass


class TestAgents(AgentChecks):
    pass


class TestTrainers(TrainerChecks):
    pass


class TestTenants(TenantChecks):
    pass


class TestUsage(UsageChecks):
    pass


class TestEvents(EventChecks):
    pass


class TestMemory(MemoryChecks):
    @pytest.fixture
    def engines(self, engines):
        return engines[:1]


def is_alive(engine):
    try:
        return engine.post(CHAT, request(CHAT, "Hi")).status == 200
    except OSError:
        return False


# This must come last, as it kills a worker.
def test_a_request_that_kills_a_worker_spares_the_other(gateway, engines):
    # The id is outside the vocabulary, which SGLang does not check.
    reply = gateway.post(COMPLETIONS, {"model": MODEL, "prompt": [999999]})

    assert reply.status >= 400
    assert any(is_alive(engine) for engine in engines)
    assert_serves(gateway)
