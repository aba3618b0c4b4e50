"""Requests for each route that generates, and what their replies say."""

import json
import random
from collections.abc import Iterator
from typing import Any

from engines import MODEL
from harness import Reply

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
