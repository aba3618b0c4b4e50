"""Two vLLM workers."""

import pytest

from checks.agents import AgentChecks
from checks.answers import AnswerChecks
from checks.events import EventChecks
from checks.memory import MemoryChecks
from checks.tenants import TenantChecks
from checks.trainers import TrainerChecks
from checks.usage import VllmUsageChecks
from checks.workers import WorkerChecks
from engines import started, vllm
from harness import WORKER_HEADER
from pools import gateway_for, pool, targets
from prompts import CHAT, VLLM_ROUTES, answer, documents, request

ROUTES = VLLM_ROUTES


@pytest.fixture(scope="module")
def engines():
    with started([vllm(), vllm()]) as engines:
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


class TestUsage(VllmUsageChecks):
    pass


class TestEvents(EventChecks):
    pass


class TestMemory(MemoryChecks):
    @pytest.fixture
    def engines(self, engines):
        return engines[:1]


def test_a_batch_of_chats_is_answered(gateway, engines):
    chats = [request(CHAT, text)["messages"] for text in ("One, two,", "Monday,")]
    body = request(CHAT, "", 4) | {"messages": chats}

    through, direct = (to.post(f"{CHAT}/batch", body) for to in (gateway, engines[0]))

    assert answer(through) == answer(direct)


def test_token_ids_are_answered(gateway, engines):
    path, params = "/inference/v1/generate", {"max_tokens": 4, "temperature": 0}
    body = {"token_ids": [504, 905], "sampling_params": params}

    through, direct = (documents(to.post(path, body)) for to in (gateway, engines[0]))

    assert through[0]["choices"] == direct[0]["choices"]


def test_a_sleeping_worker_gets_no_requests_until_it_wakes(engines):
    sleeper, other = engines

    def is_up():
        states = {target["url"]: target["state"] for target in targets(gateway)}
        return states[sleeper.url] == "up"

    def serving():
        replies = [gateway.post(CHAT, request(CHAT, "Hi")) for _ in range(4)]
        assert {reply.status for reply in replies} == {200}
        return {reply.headers[WORKER_HEADER] for reply in replies}

    with gateway_for(pool(engines, 'policy = "round_robin"')) as gateway:
        assert sleeper.post("/sleep", {}).status == 200
        try:
            gateway.wait_until("it sees the sleep", lambda: not is_up(), patience_s=15)
            assert serving() == {other.url}
        finally:
            assert sleeper.post("/wake_up", {}).status == 200

        gateway.wait_until("it sees the worker wake", is_up)
        assert serving() == {sleeper.url, other.url}
