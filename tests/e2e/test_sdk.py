"""The official OpenAI SDK, with nothing changed but its base URL."""

import openai
import pytest

from harness import RANK_HEADER
from llama import CONTEXT_TOKENS, MODEL, chat, stream_exactly, user

QUESTION = [user("What is the capital of France?")]


def test_models_are_discovered_and_listed_once(client):
    assert [model.id for model in client.models.list()] == [MODEL]


def test_chat(client):
    _, answer = chat(client, QUESTION)

    assert "Paris" in answer.choices[0].message.content
    assert answer._request_id


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completion(client):
    answer = client.completions.create(
        model=MODEL, prompt="one, two, three,", max_tokens=4, temperature=0
    )

    assert "four" in answer.choices[0].text


def test_streamed_chat(client):
    _, stream = chat(
        client, QUESTION, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream

    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason is not None
    assert last.usage.completion_tokens > 1


def test_tokens_arrive_during_generation_and_leaving_stops_it(client, engines):
    limit = CONTEXT_TOKENS - 100
    worker, stream = stream_exactly(client, limit)
    (engine,) = (engine for engine in engines if engine.url == worker)

    with stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert engine.slot()["is_processing"]

    engine.wait_until("it is idle", lambda: not engine.slot()["is_processing"])
    assert engine.slot()["next_token"][0]["n_decoded"] < limit


def test_an_engine_error_is_raised_with_its_cause(client):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, [user("word " * CONTEXT_TOKENS)], stream=True)

    assert raised.value.type == "exceed_context_size_error"


def test_a_gateway_error_is_raised_with_its_cause(client):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, QUESTION, extra_headers={RANK_HEADER: "2"})

    message = raised.value.body["message"]
    assert message == "data_parallel_rank 2 is out of range [0, 2)."
