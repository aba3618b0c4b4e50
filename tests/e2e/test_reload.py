"""A script is edited while the gateway serves."""

import pytest

from llama import chat, stream_exactly, user

STREAM_TOKENS = 128


def script_choosing(name):
    # By label, not position: a worker that drops out cannot pass for an edit.
    # A request that names a rank sees one target, and takes it.
    return f"""
        fn pick(req, targets) {{
            if req.rank != () {{ return targets[0]; }}
            targets.only(targets.label("name") == "{name}").next()
        }}
    """


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "policy.rhai"
    path.write_text(script_choosing("first"))
    return path


def save(gateway, path, text):
    before = gateway.reloads()
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)
    gateway.wait_until("it has reloaded", lambda: gateway.reloads() > before)


def next_worker(client):
    worker, _ = chat(client, [user("Hello")], max_tokens=1)
    return worker


def test_an_edit_in_mid_stream_moves_the_next_request_and_spares_the_stream(
    gateway, client, engines, policy
):
    first, second = engines
    worker, stream = stream_exactly(client, STREAM_TOKENS)
    assert worker == first.url
    opening = next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert first.slot()["is_processing"]

    with first.paused():
        save(gateway, policy, script_choosing("second"))
        assert next_worker(client) == second.url

    *chunks, last = stream
    assert {chunk.id for chunk in chunks} == {opening.id}
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.completion_tokens == STREAM_TOKENS


def test_a_broken_edit_changes_nothing_until_it_is_mended(
    gateway, client, engines, policy
):
    first, second = engines
    edited = script_choosing("second")

    save(gateway, policy, edited.rstrip().removesuffix("}"))
    assert next_worker(client) == first.url

    save(gateway, policy, edited)
    assert next_worker(client) == second.url
