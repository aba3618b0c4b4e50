"""Requests for each route that generates, and what their replies say."""

import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engines import MODEL
from harness import Gateway, Reply

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
GENERATE = "/generate"
VLLM_ROUTES = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
SGLANG_ROUTES = [*VLLM_ROUTES, GENERATE]

# Each of these is one token.
WORDS = ["train", "bread", "river", "stone", "light", "green", "north", "seven"]

Body = dict[str, Any]

STREAMED: Body = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Answered:
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int


def fresh_text(words: int, rng: random.Random | None = None) -> str:
    """Make a text that no cache holds."""
    return " ".join((rng or random.Random()).choices(WORDS, k=words))


def message(role: str, content: object) -> Body:
    return {"role": role, "content": content}


def chat(messages: list[Body], tokens: int = 1) -> Body:
    return {
        "model": MODEL,
        "messages": messages,
        "max_tokens": tokens,
        "temperature": 0,
    }


def request(path: str, text: str, tokens: int = 1) -> Body:
    """Ask on any route for the likeliest tokens after a text."""
    greedy = {"model": MODEL, "temperature": 0}
    sampling = {"max_new_tokens": tokens, "temperature": 0}
    bodies = {
        CHAT: chat([message("user", text)], tokens),
        MESSAGES: chat([message("user", text)], tokens),
        COMPLETIONS: greedy | {"prompt": text, "max_tokens": tokens},
        RESPONSES: greedy | {"input": text, "max_output_tokens": tokens},
        GENERATE: {"text": text, "sampling_params": sampling},
    }
    return bodies[path]


def documents(reply: Reply) -> list[Any]:
    """Give a successful reply's JSON: one document, or one for each event."""
    assert reply.status == 200, reply.body
    if reply.headers.get_content_type() != "text/event-stream":
        return [reply.json()]
    lines = reply.body.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert not any(event.get("error") for event in events), reply.body
    return events


def values(document: Any, key: str) -> Iterator[Any]:
    """Find a key at any depth, as each route nests its answer differently."""
    if isinstance(document, dict):
        if key in document:
            yield document[key]
        document = list(document.values())
    if isinstance(document, list):
        for item in document:
            yield from values(item, key)


def answer(reply: Reply) -> str:
    """Give the generated text, however the engine cut it into events."""
    found = documents(reply)
    # A stream of `/generate` or `/v1/responses` ends by repeating its whole text.
    if "meta_info" in found[-1] or "response" in found[-1]:
        found = found[-1:]
    pieces = [*values(found, "content"), *values(found, "text")]
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    assert text, reply.body
    return text


def cached_tokens(reply: Reply) -> int:
    found = documents(reply)
    counts = [
        *values(found, "cached_tokens"),
        *values(found, "cache_read_input_tokens"),
    ]
    return max((int(count) for count in counts if count), default=0)


def ask(gateway: Gateway, body: Body) -> tuple[str, Answered]:
    start = time.monotonic()
    with gateway.posting(CHAT, body) as connection:
        response = connection.getresponse()
        # Both engines send their first event with the first token, and not before.
        lines = []
        while (line := response.readline()) and not line.startswith(b"data:"):
            lines.append(line)
        first_token_s = time.monotonic() - start
        content = b"".join([*lines, line, response.read()])
    reply = Reply(response.status, response.headers, content)
    prompt_tokens = documents(reply)[-1]["usage"]["prompt_tokens"]
    return answer(reply), Answered(first_token_s, prompt_tokens, cached_tokens(reply))
