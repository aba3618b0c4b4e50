"""Measures the error of `shunter replay` against live runs before two real workers.

Each policy gets the same requests at the same times, flushed caches and a new gateway.
"""

import argparse
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO

from prediction import STATUS, TRACE, LiveRun, Means, report

from compare import ENGINES
from engines import Engine, started
from harness import Gateway, serve
from pools import pool, targets
from prompts import STREAMED, Body, ask, chat, fresh_text, message

POLICIES = ["cache_aware", "round_robin"]
CHATS_PER_S = 0.3
TURNS = 4
PAUSE_S = 4

Schedule = list[tuple[float, Body]]


def chats(seconds: float, seed: int) -> Schedule:
    """The answers in a history are made up, so that every run sends the same text."""
    rng = random.Random(seed)
    schedule = []
    start = 0.0
    while start < seconds:
        messages = [message("user", fresh_text(rng.randint(60, 300), rng))]
        at = start
        for _ in range(TURNS):
            if at < seconds:
                body = chat(messages, rng.randint(4, 12))
                schedule.append((at, body | STREAMED | {"ignore_eos": True}))
            reply = message("assistant", fresh_text(8, rng))
            messages = [*messages, reply, message("user", fresh_text(15, rng))]
            at += PAUSE_S * (0.5 + rng.random())
        start += rng.expovariate(CHATS_PER_S)
    return schedule


def play(gateway: Gateway, schedule: Schedule) -> list[Means]:
    def send(entry: tuple[float, Body]) -> Means:
        at, body = entry
        time.sleep(at)
        start = time.monotonic()
        _, answered = ask(gateway, body)
        return Means(answered.first_token_s, time.monotonic() - start)

    with ThreadPoolExecutor(len(schedule)) as threads:
        return list(threads.map(send, schedule))


def run_live(
    engines: Sequence[Engine],
    policy: str,
    schedule: Schedule,
    folder: Path,
    log: IO[bytes],
) -> LiveRun:
    for engine in engines:
        engine.flush()
    folder.mkdir(parents=True)
    config = pool(engines, f'policy = "{policy}"\n[telemetry]\nrecord = "{TRACE}"')
    with serve(folder, config, log) as gateway:
        gateway.wait_until(
            "every target is up",
            lambda: {target["state"] for target in targets(gateway)} == {"up"},
        )
        times = play(gateway, schedule)
        (folder / STATUS).write_bytes(gateway.admin.get("/status").body)
        # A gateway that is asked to stop writes out the rest of its trace.
        gateway.process.terminate()
        gateway.process.wait()
    return LiveRun.of(policy, folder, times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--seconds", type=float, default=60, help="of each run")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs' files")
    args = parser.parse_args()
    launch = ENGINES[args.engine]
    with (
        NamedTemporaryFile(prefix="shunter-predict-", delete=False) as log,
        TemporaryDirectory() as scratch,
    ):
        print(f"The engines and the gateway log to {log.name}.", flush=True)
        folder = args.keep or Path(scratch)
        with started([launch(), launch()], log) as engines:
            # An engine's first requests are slow, which must not count against a run.
            run_live(engines, "round_robin", chats(6, 0), folder / "warm-up", log)
            schedule = chats(args.seconds, 1)
            runs = [
                run_live(engines, it, schedule, folder / it, log) for it in POLICIES
            ]
        report(Path(os.environ["SHUNTER"]), runs)


if __name__ == "__main__":
    main()
