"""Starts the real binary and talks to it. The conformance tests use this too."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

# Only ends a hang: no test depends on how fast anything is.
PATIENCE_S = 120
RANK_HEADER = "X-Data-Parallel-Rank"


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def free_addresses(count: int) -> list[str]:
    # Bound together, so that no two are the same.
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return addresses


@dataclass
class Server:
    """A child process that serves HTTP."""

    address: str
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def get(self, path: str) -> Reply:
        return self._send("GET", path, None, {})

    def post(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Send bytes as they are, and anything else as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self._send("POST", path, data, headers)

    def wait_until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            if (code := self.process.poll()) is not None:
                raise RuntimeError(f"{self.process.args!r} exited with {code}")
            try:
                if condition():
                    return
            except ConnectionRefusedError:
                pass
            time.sleep(0.02)
        raise TimeoutError(f"gave up waiting until {what}")

    def _send(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Reply:
        with closing(HTTPConnection(self.address, timeout=PATIENCE_S)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())


@dataclass
class Gateway(Server):
    admin: Server

    def wait_for_ranks(self, count: int) -> None:
        """Wait for every rank, since `/ready` is content with one."""
        probe = {"prompt": "Hi", "max_tokens": 1}

        def statuses() -> Iterator[int]:
            for rank in range(count):
                pin = {RANK_HEADER: str(rank)}
                yield self.post("/v1/completions", probe, pin).status

        self.wait_until("every rank is up", lambda: 503 not in statuses())

    def reloads(self) -> float:
        """Count the reloads so far, whatever their result."""
        lines = self.admin.get("/metrics").body.decode().splitlines()
        samples = (line for line in lines if line.startswith("shunter_reloads_total"))
        return sum(float(sample.split()[-1]) for sample in samples)


@contextmanager
def running(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Run a child whose output goes to pytest, which shows it on failure."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serve(directory: Path, config: str) -> Iterator[Gateway]:
    listen, admin = free_addresses(2)
    path = directory / "shunter.toml"
    path.write_text(config)
    command = [os.environ["SHUNTER"], "serve", "--config", str(path)]
    with running([*command, "--listen", listen, "--admin", admin]) as process:
        gateway = Gateway(listen, process, Server(admin, process))
        gateway.wait_until("it is alive", lambda: gateway.get("/health").status == 200)
        yield gateway
