#!/usr/bin/env python3
"""Measure the error of `shunter replay` against live runs on mixed fleets of mocks.

Each policy gets a gateway and a fleet of its own, and all get the same requests at the
same times. The mocks follow another model than the one that `replay` simulates.
"""

import argparse
import asyncio
import json
import random
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import traffic
from mock_engine import BYTES_PER_TOKEN, MODEL, Engine, Hardware
from prediction import CONFIG, STATUS, TRACE, LiveRun, Means, report
from processes import LISTEN, admin, pool, wait_for

BY_LABEL = "by_label.rhai"
SCRIPT = """fn pick(req, targets) {
    if req.tokens > 4000 { targets = targets.prefer(targets.label("gpu") == "fast"); }
    targets.min_by(targets.inflight)
}
"""


@dataclass
class Case:
    """Each worker has a `gpu` label."""

    fleet: list[tuple[str, Hardware]]
    shape: traffic.Shape
    policies: list[str]
    settings: str = ""


FAST = Hardware(20_000, 0.012, cache_tokens=300_000, batch_cost=0.03, jitter=0.1)
SLOW = replace(FAST, prefill_rate=8000, step=0.025, cache_tokens=100_000)
LARGE = Hardware(45_000, 0.02, 16_384, 0.02, cache_tokens=500_000, batch_cost=0.08)
MEDIUM = Hardware(22_000, 0.03, 2048, cache_tokens=150_000, jitter=0.3)
SMALL = Hardware(14_000, 0.018, 1024, 0.05, max_running=4, cache_tokens=90_000)
CASES = {
    "chats": Case(
        [("fast", FAST), ("fast", FAST), ("slow", SLOW), ("slow", SLOW)],
        traffic.Shape(2.5, 4, 1024, 4, 600, 50, 5),
        ["cache_aware", BY_LABEL, "round_robin"],
    ),
    "agents": Case(
        [("fast", LARGE), *[("medium", MEDIUM)] * 2, *[("slow", SMALL)] * 2],
        traffic.Shape(0.7, 2, 6144, 10, 900, 40, 3),
        ["cache_aware", "baseline/dynamo", "least_loaded"],
        "ask_usage = true",
    ),
}


def bodies(
    shape: traffic.Shape, seconds: float, seed: int
) -> list[tuple[float, bytes]]:
    width = traffic.BLOCK_TOKENS * BYTES_PER_TOKEN
    made = []
    for at, tokens, output, ids in traffic.requests(
        shape, seconds, random.Random(seed)
    ):
        text = "".join(f"{block:7} " * (width // 8) for block in ids)
        message = {"role": "user", "content": text[: tokens * BYTES_PER_TOKEN]}
        body = {"model": MODEL, "messages": [message], "max_tokens": output}
        made.append((at, json.dumps(body | {"stream": True}).encode()))
    return made


async def ask(port: int, delay_s: float, body: bytes) -> Means:
    await asyncio.sleep(delay_s)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = time.monotonic()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: gateway\r\n"
    kind = b"content-type: application/json\r\n"
    writer.write(b"%s%scontent-length: %d\r\n\r\n%s" % (head, kind, len(body), body))
    if b" 200 " not in (status := await reader.readline()):
        raise SystemExit(f"a request failed: {status!r}")
    await reader.readuntil(b"data: ")
    first_token_s = time.monotonic() - start
    while b"[DONE]" not in await reader.readuntil(b"\n\n"):
        pass
    whole_s = time.monotonic() - start
    await reader.readuntil(b"0\r\n\r\n")
    writer.close()
    return Means(first_token_s, whole_s)


@asynccontextmanager
async def mock(label: str, hardware: Hardware) -> AsyncIterator[str]:
    """Give the worker's entry in a config."""
    engine = Engine(hardware)
    server = await asyncio.start_server(engine.accept, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield f'{{ url = "{url}", labels = {{ gpu = "{label}" }} }}'
    finally:
        server.close()
        engine.stop()


async def run_live(
    args: argparse.Namespace, case: Case, policy: str, folder: Path, port: int
) -> LiveRun:
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(mock(*it)) for it in case.fleet]
        folder.mkdir(parents=True)
        (folder / BY_LABEL).write_text(SCRIPT)
        (folder / CONFIG).write_text(
            f'[server]\nlisten = "127.0.0.1:{port}"\nadmin = "127.0.0.1:{port + 1}"\n'
            f'[telemetry]\nrecord = "{TRACE}"\n[pools.main]\npolicy = "{policy}"\n'
            f"workers = [{', '.join(workers)}]\n{case.settings}\n"
        )
        command = [args.binary, "serve", "--config", folder / CONFIG]
        gateway = await asyncio.create_subprocess_exec(
            *command, stderr=subprocess.DEVNULL
        )
        stack.push_async_callback(gateway.wait)
        stack.callback(gateway.terminate)
        requests = bodies(case.shape, args.seconds, args.seed)
        await asyncio.to_thread(
            wait_for, lambda: {it["state"] for it in pool(port)["targets"]} == {"up"}
        )
        times = await asyncio.gather(*(ask(port, 1 + at, it) for at, it in requests))
        (folder / STATUS).write_bytes(await asyncio.to_thread(admin, "/status", port))
    return LiveRun.of(policy, folder, times)


async def run_case(args: argparse.Namespace, case: Case, folder: Path) -> list[LiveRun]:
    runs = (
        run_live(args, case, policy, folder / str(index), args.port + 2 * index)
        for index, policy in enumerate(case.policies)
    )
    return await asyncio.gather(*runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda path: Path(path).resolve())
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--port", type=int, default=LISTEN, help="the first of six")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs' files")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        report(args.binary, asyncio.run(run_case(args, CASES[args.case], folder)))


if __name__ == "__main__":
    main()
