"""Streams that outlive their workers, and errors that come after a comment."""

import openai
import pytest

from cutting import (
    CHAT,
    COMPLETIONS,
    MODEL,
    assert_cut_streams_resume,
    assert_stream_outlives_a_kill,
    open_stream,
    sdk,
)
from harness import free_addresses, kill, serve
from llama import start_engine


def test_cut_streams_resume(tmp_path, engines):
    # With 8-bit weights, a greedy answer depends on how its tokens were batched.
    routes = [CHAT, COMPLETIONS]
    assert_cut_streams_resume(tmp_path, engines[0], routes, equal_share=0.5)


def test_a_stream_outlives_a_kill(tmp_path):
    first, second = free_addresses(2)
    with start_engine(first) as one, start_engine(second) as other:
        assert_stream_outlives_a_kill(tmp_path, [one, other], kill)


def test_the_sdk_raises_an_error_that_comes_after_a_comment(tmp_path):
    config = """
        timeouts.keep_alive = "50ms"
        pools.main = { registration = true, wait_for_worker = "1s" }
    """
    with serve(tmp_path, config) as gateway, sdk(gateway) as client:
        for stream in [
            open_stream(client, CHAT, "Hi"),
            open_stream(client, COMPLETIONS, "Hi"),
            client.responses.create(model=MODEL, input="Hi", stream=True),
        ]:
            with pytest.raises(openai.APIError, match="No worker is up"):
                list(stream)
