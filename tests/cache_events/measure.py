"""Predicted and real cache hits on a simulated worker, with and without events.

Usage: shunter-events-python tests/cache_events/measure.py BINARY
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import OrderedDict
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from publisher import Publishers

RANKS, PAGE, KV_TOKENS = 4, 64, 65_536
CONVERSATIONS, TURNS, TURN_TOKENS, REQUESTS = 80, 10, 256, 1200
SCENARIOS = [
    "nothing else",
    "a flush every 200 requests",
    "outside traffic evicts",
    "a second, unshared router",
]


class Caches:
    """For each rank, pages that go least recently used first."""

    def __init__(self):
        self.publishers = Publishers("sglang", RANKS)
        self.pages = [OrderedDict() for _ in range(RANKS)]

    def serve(self, rank, ids):
        """Gives the tokens that were cached."""
        pages, hashes = self.pages[rank], []
        for start in range(0, len(ids), PAGE):
            hashes.append(abs(hash((*hashes[-1:], *ids[start : start + PAGE]))))
        hits = next(
            (count for count, page in enumerate(hashes) if page not in pages),
            len(hashes),
        )
        for page in reversed(hashes):
            pages[page] = pages.pop(page, None)
        evicted = [
            pages.popitem(last=False)[0] for _ in range(len(pages) - KV_TOKENS // PAGE)
        ]
        stored = {
            "block_hashes": hashes[hits:],
            "token_ids": ids[hits * PAGE :],
            "block_size": PAGE,
        }
        stored |= {
            "type": "BlockStored",
            "parent_block_hash": hashes[hits - 1] if hits else None,
        }
        self.publishers.publish(
            [{"type": "BlockRemoved", "block_hashes": evicted}, stored], rank
        )
        return hits * PAGE

    def flush(self):
        for rank, pages in enumerate(self.pages):
            pages.clear()
            self.publishers.publish([{"type": "AllBlocksCleared"}], rank)


class Worker(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        path, info = self.server.caches.publishers.page()
        self.answer(
            info | {"max_total_num_tokens": KV_TOKENS} if self.path == path else {}
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.answer(
            {"cached": self.server.caches.serve(body["routed_dp_rank"], body["prompt"])}
        )

    def answer(self, value):
        body = json.dumps(value).encode()
        self.send_response_only(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return json.load(connection.getresponse())


def drive(scenario, caches, clients, admin):
    dice, conversations = random.Random(1), [[] for _ in range(CONVERSATIONS)]
    tokens = real = predicted = wrong = 0

    def fresh(count):
        return dice.choices(range(50_000), k=count)

    def next_turn():
        ids = dice.choice(conversations)
        ids[:] = (ids if len(ids) < TURNS * TURN_TOKENS else []) + fresh(TURN_TOKENS)
        return ids

    for request in range(1, REQUESTS + 1):
        if scenario == SCENARIOS[1] and request % 200 == 0:
            caches.flush()
        elif scenario == SCENARIOS[2]:
            caches.serve(dice.randrange(RANKS), fresh(1024))
        elif scenario == SCENARIOS[3]:
            caches.serve(dice.randrange(RANKS), next_turn())
        ids = next_turn()
        cached = ask(clients, "/v1/completions", {"prompt": ids})["cached"]
        targets = ask(admin, "/status")["pools"][0]["targets"]
        expected = (
            sum(target["totals"]["predicted_cached_tokens"] for target in targets)
            - predicted
        )
        tokens, real, predicted = tokens + len(ids), real + cached, predicted + expected
        wrong += abs(expected - cached)
    figures = {"predicted": predicted, "real": real, "mispredicted": wrong}
    return {name: round(count / tokens, 3) for name, count in figures.items()}


def measure(binary, scenario, events, folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Worker)
    server.caches = Caches()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config, log = folder / "shunter.toml", folder / "log"
    url = f"http://127.0.0.1:{server.server_port}"
    pool = f"[pools.main]\nengine = 'sglang'\nworkers = [{{ url = '{url}' }}]\n"
    config.write_text(pool + "cache_events = {}" * events)
    command = [
        binary,
        "serve",
        "--config",
        config,
        "--listen",
        "127.0.0.1:0",
        "--admin",
        "127.0.0.1:0",
    ]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as gateway,
    ):
        try:
            while not (
                ports := re.search(
                    r"listening on \S+:(\d+), admin on \S+:(\d+)", log.read_text()
                )
            ):
                assert gateway.poll() is None, log.read_text()
                time.sleep(0.05)
            clients, admin = (
                HTTPConnection("127.0.0.1", int(port)) for port in ports.groups()
            )
            while (
                not (pool := ask(admin, "/status")["pools"][0])["ready"]
                or pool["cache_event_ranks"] < RANKS * events
            ):
                time.sleep(0.05)
            return drive(scenario, server.caches, clients, admin)
        finally:
            gateway.terminate()
            gateway.wait()
            server.shutdown()
            server.caches.publishers.stop()


if __name__ == "__main__":
    for scenario in SCENARIOS:
        for events in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                figures = measure(sys.argv[1], scenario, events, Path(folder))
            print(
                json.dumps({"scenario": scenario, "events": events, **figures}),
                flush=True,
            )
