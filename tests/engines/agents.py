"""Agents whose contexts outgrow the cache of one real vLLM worker.

With one worker there is no choice to make, so round robin stands for every router
that sends each request on at once.
"""

import itertools
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import IO

from engines import Engine
from harness import Gateway
from pools import gateway_for, pool
from prompts import STREAMED, ask, chat, fresh_text, message

CACHE_TOKENS = 6144
AGENTS = 8
TURNS = 24
OPENING_WORDS = 1100
LATER_WORDS = 10
ANSWER_TOKENS = 2
PAUSE_S = 0.2
COUNTED_S = 60
PATIENCE_S = 900


@dataclass
class Turn:
    ended: float
    first_token_s: float


@dataclass
class Outcome:
    turns_per_s: float
    first_tokens_s: list[float]
    hit_rate: float
    """By the engine's own counters."""


def session(gateway: Gateway, rng: random.Random, turns: int) -> Iterator[Turn]:
    messages = [message("user", fresh_text(OPENING_WORDS, rng))]
    for _ in range(turns):
        body = chat(messages, ANSWER_TOKENS) | STREAMED | {"ignore_eos": True}
        text, answered = ask(gateway, body)
        yield Turn(time.monotonic(), answered.first_token_s)
        messages.append(message("assistant", text))
        messages.append(message("user", fresh_text(LATER_WORDS, rng)))
        time.sleep(PAUSE_S)


def work(gateway: Gateway, agent: int, turns: list[Turn], stop: Event) -> None:
    """Be one agent. Its first session is cut so that they do not all end together."""
    rng = random.Random(agent)
    for length in itertools.chain([TURNS - agent], itertools.repeat(TURNS)):
        for turn in session(gateway, rng, length):
            turns.append(turn)
            if stop.is_set():
                return


def hits_and_queries(engine: Engine) -> tuple[float, float]:
    hits = engine.metric("vllm:prefix_cache_hits_total")
    return hits, engine.metric("vllm:prefix_cache_queries_total")


def measure(engine: Engine, policy: str, first_turns: int, log: IO[bytes]) -> Outcome:
    """Count from the end of so many turns. Those left waiting count in the times."""
    engine.flush()
    turns: list[Turn] = []
    stop = Event()
    with (
        gateway_for(pool([engine], policy), log) as gateway,
        ThreadPoolExecutor(AGENTS) as threads,
    ):
        agents = [
            threads.submit(work, gateway, agent, turns, stop) for agent in range(AGENTS)
        ]
        try:
            gateway.wait_until(
                "the first turns end", lambda: len(turns) >= first_turns, PATIENCE_S
            )
            hits_before, queries_before = hits_and_queries(engine)
            time.sleep(COUNTED_S)
            answered = len(turns) - first_turns
            hits, queries = hits_and_queries(engine)
        finally:
            stop.set()
        for agent in agents:
            agent.result()
    return Outcome(
        answered / COUNTED_S,
        [turn.first_token_s for turn in turns[first_turns:]],
        (hits - hits_before) / (queries - queries_before),
    )
