from contextlib import ExitStack

import openai
import pytest

from harness import PATIENCE_S, free_addresses, serve
from llama import one_pool, start_engine


@pytest.fixture(scope="session")
def engines():
    with ExitStack() as stack:
        yield [stack.enter_context(start_engine(at)) for at in free_addresses(2)]


@pytest.fixture
def policy():
    return "cache_aware"


@pytest.fixture
def gateway(tmp_path, engines, policy):
    with serve(tmp_path, one_pool(engines, policy)) as gateway:
        gateway.wait_for_ranks(len(engines))
        yield gateway


@pytest.fixture
def client(gateway):
    # The SDK's retries would hide a request that the gateway failed.
    with openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_S
    ) as client:
        yield client
