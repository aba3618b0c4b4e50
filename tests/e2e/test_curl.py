"""curl, for what an SDK hides: framing, large uploads and the bytes of an error."""

import json
import socket
import subprocess

import pytest

from harness import PATIENCE_S, serve
from llama import MODEL, user

CHAT = "/v1/chat/completions"
MEGABYTE = 1 << 20
QUESTION = {
    "model": MODEL,
    "temperature": 0,
    "max_tokens": 12,
    "messages": [user("What is the capital of France?")],
}


def curl(url, body, header="Expect:"):
    """POST a body; return the status and the answer. A cut answer fails curl."""
    command = ["curl", "--disable", "--silent", "--show-error", "--noproxy", "*"]
    command += ["--header", "Content-Type: application/json", "--header", header]
    command += ["--data-binary", "@-", "--write-out", "%{http_code}"]
    # curl's default is to upload anyway after a second, hiding a missing 100.
    command += ["--expect100-timeout", str(2 * PATIENCE_S)]
    output = subprocess.check_output(
        [*command, url],
        input=body if isinstance(body, str) else json.dumps(body),
        encoding="utf-8",
        timeout=PATIENCE_S,
    )
    return int(output[-3:]), output[:-3]


def error_message(answer):
    error = json.loads(answer)["error"]
    assert error["type"]
    return error["message"]


def test_a_stream_is_whole_events_ending_in_done(gateway):
    status, answer = curl(gateway.url + CHAT, {**QUESTION, "stream": True})

    assert status == 200
    *events, done, rest = answer.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "Paris" in "".join(delta.get("content") or "" for delta in deltas)


@pytest.mark.parametrize(
    "header", ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"]
)
def test_a_megabyte_body_is_served(gateway, header):
    # The question comes last, so only a body that arrives whole can be answered.
    body = {"padding": "x" * MEGABYTE, **QUESTION}

    status, answer = curl(gateway.url + CHAT, body, header)

    assert status == 200, answer
    assert "Paris" in json.loads(answer)["choices"][0]["message"]["content"]


def test_a_megabyte_prompt_gets_the_engines_own_refusal(gateway, engines):
    body = {**QUESTION, "messages": [user("ask " * (MEGABYTE // 4))]}

    status, answer = curl(gateway.url + CHAT, body)

    assert status == 400
    # The refusal counts the prompt's tokens, so equality shows that none was lost.
    assert json.loads(answer)["error"]["n_prompt_tokens"] > MEGABYTE // 4
    assert (status, answer) == curl(engines[0].url + CHAT, body)


def test_client_errors_do_not_count_against_a_worker(gateway, engines):
    body = {"model": MODEL, "messages": "not a list"}
    refusal = curl(engines[0].url + CHAT, body)
    assert refusal[0] == 400

    for _ in range(20):
        assert curl(gateway.url + CHAT, body) == refusal
    assert curl(gateway.url + CHAT, QUESTION)[0] == 200


@pytest.mark.parametrize("body", ['{"messages": [', "[]", "{} {}"])
def test_a_body_that_is_not_one_json_object_is_400(gateway, body):
    status, answer = curl(gateway.url + CHAT, body)

    assert status == 400
    assert "JSON" in error_message(answer)


@pytest.mark.parametrize("path", ["/slots", "/props", "/lora-adapters"])
def test_an_engines_administrative_routes_are_not_forwarded(gateway, engines, path):
    assert engines[0].get(path).status == 200
    assert gateway.get(path).status == 404


def test_an_unknown_model_is_404(tmp_path, engines):
    # A lone pool takes any name, so this needs two.
    config = f"""
        [pools.first]
        models = ["first"]
        workers = [{{ url = "{engines[0].url}" }}]

        [pools.second]
        models = ["second"]
        workers = [{{ url = "{engines[1].url}" }}]
    """
    with serve(tmp_path, config) as gateway:
        status, answer = curl(gateway.url + CHAT, {**QUESTION, "model": "third"})

    assert status == 404
    assert "third" in error_message(answer)


def test_no_worker_up_is_503(tmp_path):
    # Bound but not listening: connections are refused, and nobody else gets the port.
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        config = f"""
            [pools.chat]
            workers = [{{ url = "http://127.0.0.1:{dead.getsockname()[1]}" }}]
        """
        with serve(tmp_path, config) as gateway:
            status, answer = curl(gateway.url + CHAT, QUESTION)
            assert gateway.get("/ready").status == 503

    assert status == 503
    assert "worker" in error_message(answer)
