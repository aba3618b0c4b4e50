#!/usr/bin/env python3
"""Compare the default policy with round robin, on mock engines that could mislead it.

For a whole answer, the first token is the answer. A request that is still waiting when
a run ends counts with the time that it has waited. Needs two idle cores.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mock_engine import BYTES_PER_TOKEN, EMBEDDINGS, MESSAGES, MODEL, Engine, Hardware
from processes import gateway

RELEASED = Path(__file__).resolve().parents[1] / "tests/released/cache_aware.rhai"
POLICIES = {
    "round_robin": "round_robin",
    "default": "cache_aware",
    "released": str(RELEASED),
}
FIRST_PORT = 28020
CHAT = "/v1/chat/completions"
# The time that an open loop's last requests have to finish, in seconds.
GRACE = 1.5

Job = Coroutine[Any, Any, None]


@dataclass
class Exchange:
    sent: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    outcome: str = "open"


class Clients:
    def __init__(self, port: int, seconds: float) -> None:
        self.port, self.seconds = port, seconds
        self.random = random.Random(1)
        self.exchanges: list[Exchange] = []
        self.tasks: list[asyncio.Task[None]] = []

    def spawn(self, job: Job) -> None:
        self.tasks.append(asyncio.create_task(job))

    async def ask(self, tokens: int, path: str = CHAT, **fields: object) -> None:
        self.exchanges.append(Exchange())
        await self.send(self.exchanges[-1], tokens, path, fields)

    async def disturb(self, **fields: object) -> None:
        """Sends a request that is left out of the figures."""
        await self.send(Exchange(), 600, CHAT, fields)

    async def send(
        self, exchange: Exchange, tokens: int, path: str, fields: dict[str, object]
    ) -> None:
        text = self.random.randbytes(tokens * BYTES_PER_TOKEN // 2).hex(" ", 4)
        text = text[: tokens * BYTES_PER_TOKEN]
        messages = [{"role": "user", "content": text}]
        chat = {"messages": messages, "stream": True, "max_tokens": 10}
        prompt = {"input": text} if path == EMBEDDINGS else chat
        body = json.dumps({"model": MODEL, **prompt, **fields})
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write((head + body).encode())
            reply = b""
            while chunk := await reader.read(1 << 16):
                reply += chunk
                if exchange.first_token is None and b'"word"' in reply:
                    exchange.first_token = time.monotonic() - exchange.sent
            is_whole = reply.count(b'"word"') == tokens_expected(prompt | fields)
            exchange.outcome = "done" if is_whole else "failed"
        finally:
            writer.close()

    async def open_loop(self, rate: float, tokens: int = 600, path: str = CHAT) -> None:
        start, at, gaps = time.monotonic(), 0.0, random.Random(2)
        while at < self.seconds:
            await asyncio.sleep(start + at - time.monotonic())
            self.spawn(self.ask(tokens, path))
            at += gaps.expovariate(rate)
        await asyncio.wait(self.tasks, timeout=GRACE)

    async def closed_loop(self, clients: int, ask: Callable[[], Job]) -> None:
        async def repeat() -> None:
            while True:
                await ask()

        for _ in range(clients):
            self.spawn(repeat())
        await asyncio.sleep(self.seconds)

    def figures(self) -> str:
        now = time.monotonic()
        times = sorted(each.first_token or now - each.sent for each in self.exchanges)
        outcomes = [each.outcome for each in self.exchanges]
        counts = len(outcomes), outcomes.count("done"), outcomes.count("failed")
        seconds = sum(times) / len(times), times[len(times) * 95 // 100]
        return "{:6}{:6}{:7}{:8.3f}{:8.3f}".format(*counts, *seconds)


def tokens_expected(body: Any) -> int:
    return int(body["max_tokens"]) if body.get("stream") else 1


async def grammars(clients: Clients) -> None:
    for _ in range(2):
        clients.spawn(clients.disturb(mock_lag=4))
    await asyncio.sleep(0.2)
    await clients.open_loop(5)


async def cold_start(clients: Clients) -> None:
    await clients.disturb(mock_lag=8)
    await clients.open_loop(45)


async def base64(clients: Clients) -> None:
    part = {"type": "image_embeds", "image_embeds": "QUJD" * 250_000}
    messages = [{"role": "user", "content": content} for content in ("See", [part])]
    for _ in range(2):
        clients.spawn(clients.disturb(messages=messages, stream=False, max_tokens=200))
    await asyncio.sleep(0.2)
    await clients.open_loop(10)


@dataclass
class Case:
    fleet: list[Hardware]
    traffic: Callable[[Clients], Job]
    # The policies run side by side, unless the traffic would keep a core busy.
    is_heavy: bool = False


USUAL = Hardware()
SLOW = replace(USUAL, prefill_rate=USUAL.prefill_rate / 4, step=USUAL.step * 4)
CASES = {
    "embeddings": Case(
        [Hardware(prefill_rate=400_000, step_tokens=16_384)] * 2,
        lambda c: c.closed_loop(64, lambda: c.ask(500, EMBEDDINGS)),
        is_heavy=True,
    ),
    "round-trip": Case(
        [Hardware(prefill_rate=100_000, round_trip=0.04)] * 2,
        lambda c: c.open_loop(120),
        is_heavy=True,
    ),
    "withheld": Case([Hardware(withheld=1)] * 4, lambda c: c.open_loop(30)),
    "withheld-messages": Case(
        [Hardware(withheld=1)] * 4, lambda c: c.open_loop(30, path=MESSAGES)
    ),
    "grammars": Case([USUAL] * 2, grammars),
    "whole-answers": Case(
        [Hardware(prefill_rate=60_000)] * 2,
        lambda c: c.closed_loop(64, lambda: c.ask(2000, stream=False)),
    ),
    "cold-start": Case([USUAL] * 4, cold_start),
    "base64": Case([USUAL] * 2, base64),
    "weights": Case([replace(USUAL, weight=4), SLOW], lambda c: c.open_loop(20)),
    "slow-worker": Case([USUAL] * 3 + [SLOW], lambda c: c.open_loop(40)),
    "full-cache": Case(
        [USUAL] * 3 + [Hardware(kv_usage=0.99, max_running=1)],
        lambda c: c.open_loop(40),
    ),
}


async def measure(binary: Path, case: Case, policy: str, seconds: float) -> str:
    port = FIRST_PORT + 2 * list(POLICIES).index(policy)
    clients = Clients(port, seconds)
    engines = [Engine(hardware) for hardware in case.fleet]
    config = f"[pools.main]\npolicy = {json.dumps(POLICIES[policy])}\n"
    async with AsyncExitStack() as stack:
        for engine in engines:
            server = await asyncio.start_server(engine.accept, "127.0.0.1", 0)
            stack.callback(server.close)
            stack.callback(engine.stop)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            config += f'[[pools.main.workers]]\nurl = "{url}"\n'
            config += f"weight = {engine.hardware.weight}\n"
        folder = Path(stack.enter_context(TemporaryDirectory()))
        # The engines have to answer its probes while it starts.
        starting = gateway(binary, folder, config, port)
        await asyncio.to_thread(stack.enter_context, starting)
        await case.traffic(clients)
        figures = clients.figures()
        for task in clients.tasks:
            task.cancel()
    return f"{policy:12}{figures}  " + " ".join(str(each.requests) for each in engines)


async def compare(binary: Path, names: list[str], seconds: float) -> None:
    print(f"{'':46}first token, s")
    print(f"{'':30}  sent  done failed    mean     p95  requests by worker")
    for name in names:
        case = CASES[name]
        runs = [measure(binary, case, policy, seconds) for policy in POLICIES]
        if case.is_heavy:
            lines = [await run for run in runs]
        else:
            lines = await asyncio.gather(*runs)
        print(*(f"{name:18}{line}" for line in lines), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=4, help="of traffic in a run")
    options = parser.parse_args()
    asyncio.run(compare(options.binary.resolve(), options.only, options.seconds))


if __name__ == "__main__":
    main()
