"""Compares the default policy with round robin, before real workers.

Both policies get the same requests, flushed caches and a new gateway, and they take
turns to go first. A whole answer's first token comes with its last.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPException
from tempfile import NamedTemporaryFile
from typing import IO

import agents
from engines import Engine, Launch, sglang, started, vllm
from harness import Gateway
from pools import gateway_for, pool
from prompts import STREAMED, Answered, Body, ask, chat, fresh_text, message

ENGINES: dict[str, Callable[[], Launch]] = {"vllm": vllm, "sglang": sglang}
POLICIES = {"default": "", "round_robin": 'policy = "round_robin"'}
# The default learns from these. Round robin is steady once each agent has had a turn.
UNCOUNTED_TURNS = {"default": 56, "round_robin": agents.AGENTS}


@dataclass
class Traffic:
    """Clients that start together, and each ask again as soon as they are answered."""

    name: str
    clients: int
    turns: int
    keeps_history: bool
    streams: bool
    opening_words: int
    later_words: int
    answer_tokens: int


TRAFFIC = [
    Traffic("burst of short chats", 32, 1, False, True, 20, 0, 12),
    Traffic("whole answers", 8, 2, False, False, 80, 80, 16),
    Traffic("multi-turn chats", 5, 4, True, True, 300, 15, 8),
]


@dataclass
class Totals:
    sent: int = 0
    wall_s: float = 0
    answered: list[Answered] = field(default_factory=list)


def converse(gateway: Gateway, traffic: Traffic, seed: str) -> list[Answered]:
    """Be one client, who gives up at the first failure."""
    rng = random.Random(seed)
    options: Body = {"ignore_eos": True}
    if traffic.streams:
        options |= STREAMED
    history: list[Body] = []
    results = []
    for turn in range(traffic.turns):
        words = traffic.later_words if turn else traffic.opening_words
        messages = [*history, message("user", fresh_text(words, rng))]
        try:
            text, result = ask(gateway, chat(messages, traffic.answer_tokens) | options)
        except (AssertionError, HTTPException, OSError) as error:
            print(f"a request failed: {error!r}")
            break
        results.append(result)
        if traffic.keeps_history:
            history = [*messages, message("assistant", text)]
    return results


def run(gateway: Gateway, traffic: Traffic, seed: int, totals: Totals) -> None:
    start = time.monotonic()
    with ThreadPoolExecutor(traffic.clients) as threads:
        clients = [
            threads.submit(converse, gateway, traffic, f"{seed} {client}")
            for client in range(traffic.clients)
        ]
        for client in clients:
            totals.answered += client.result()
    totals.wall_s += time.monotonic() - start
    totals.sent += traffic.clients * traffic.turns


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def figures(totals: Totals) -> list[str]:
    counts = [f"{len(totals.answered)} of {totals.sent}", f"{totals.wall_s:.1f} s"]
    if len(totals.answered) < 2:
        return counts
    times = [result.first_token_s for result in totals.answered]
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    cached = sum(result.cached_tokens for result in totals.answered)
    prompts = sum(result.prompt_tokens for result in totals.answered)
    mean = statistics.mean(times)
    return [*counts, f"{mean:.2f} s", f"{p95:.2f} s", f"{cached / prompts:.0%}"]


def compare(engines: Sequence[Engine], rounds: int, log: IO[bytes]) -> None:
    # An engine's first requests are slow, which must not count against a policy.
    with gateway_for(pool(engines, POLICIES["round_robin"]), log) as gateway:
        run(gateway, TRAFFIC[0], -1, Totals())
    first_token = ["mean first token", "p95 first token"]
    print_row("traffic", "policy", "completed", "wall time", *first_token, "cache hits")
    print_row(*["---"] * 7)
    for traffic in TRAFFIC:
        totals = {policy: Totals() for policy in POLICIES}
        order = list(POLICIES)
        for seed in range(rounds):
            for policy in order:
                for engine in engines:
                    engine.flush()
                with gateway_for(pool(engines, POLICIES[policy]), log) as gateway:
                    run(gateway, traffic, seed, totals[policy])
            order.reverse()
        for policy in POLICIES:
            print_row(traffic.name, policy, *figures(totals[policy]))


def compare_agents(engine: Engine, policies: Sequence[str], log: IO[bytes]) -> None:
    first_token = ["median first token", "longest first token"]
    print_row("policy", "turns a second", *first_token, "cache hits")
    print_row(*["---"] * 5)
    for policy in policies:
        outcome = agents.measure(engine, POLICIES[policy], UNCOUNTED_TURNS[policy], log)
        print_row(
            policy,
            f"{outcome.turns_per_s:.2f}",
            f"{statistics.median(outcome.first_tokens_s):.2f} s",
            f"{max(outcome.first_tokens_s):.1f} s",
            f"{outcome.hit_rate:.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--rounds", type=int, default=2, help="runs of each policy")
    parser.add_argument(
        "--agents",
        nargs="*",
        choices=POLICIES,
        help="play agents that outgrow one vLLM worker, under these policies or both",
    )
    args = parser.parse_args()
    if args.agents is not None and args.engine != "vllm":
        parser.error("--agents reads vLLM's counters")
    launch = ENGINES[args.engine]
    with NamedTemporaryFile(prefix="shunter-compare-", delete=False) as log:
        print(f"The engines and the gateway log to {log.name}.", flush=True)
        if args.agents is None:
            with started([launch(), launch()], log) as engines:
                compare(engines, args.rounds, log)
        else:
            with started([vllm(cache_tokens=agents.CACHE_TOKENS)], log) as [engine]:
                compare_agents(engine, args.agents or list(POLICIES), log)


if __name__ == "__main__":
    main()
