"""Starts the real binary and talks to it. The tests of engines use this too."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Any

# Only ends a hang: no test depends on how fast anything is.
PATIENCE_S = 120
RANK_HEADER = "X-Data-Parallel-Rank"
WORKER_HEADER = "x-shunter-worker"


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def read_reply(connection: HTTPConnection) -> Reply:
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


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
        with self._connect() as connection:
            connection.request("GET", path)
            return read_reply(connection)

    def post(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> Reply:
        with self.posting(path, body, headers) as connection:
            return read_reply(connection)

    @contextmanager
    def posting(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> Iterator[HTTPConnection]:
        """Send bytes as they are, and anything else as JSON. Hang up on leaving."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        with self._connect() as connection:
            connection.request("POST", path, data, headers)
            yield connection

    def metric(self, name: str, **labels: str) -> float:
        """Sum the Prometheus series of this name that have these labels."""
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        samples = [
            line
            for line in self.get("/metrics").body.decode().splitlines()
            if line.startswith((f"{name}{{", f"{name} "))
            and all(label in line for label in wanted)
        ]
        return sum(float(sample.split()[-1]) for sample in samples)

    def wait_until(
        self, what: str, condition: Callable[[], bool], patience_s: float = PATIENCE_S
    ) -> None:
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            if (code := self.process.poll()) is not None:
                raise RuntimeError(f"{self.process.args!r} exited with {code}")
            try:
                if condition():
                    return
            except ConnectionRefusedError:
                pass
            time.sleep(0.05)
        raise TimeoutError(f"gave up waiting until {what}")

    def _connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self.address, timeout=PATIENCE_S))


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
        return self.admin.metric("shunter_reloads_total")


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a child of `running`, and all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def running(
    command: Sequence[str],
    variables: Mapping[str, str] | None = None,
    log: IO[bytes] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a child. With no `log` its output goes to pytest, to be shown on failure."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env={**os.environ, **(variables or {})},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            kill(process)


@contextmanager
def serve(
    directory: Path, config: str, log: IO[bytes] | None = None
) -> Iterator[Gateway]:
    listen, admin = free_addresses(2)
    path = directory / "shunter.toml"
    path.write_text(config)
    command = [os.environ["SHUNTER"], "serve", "--config", str(path)]
    with running([*command, "--listen", listen, "--admin", admin], log=log) as process:
        gateway = Gateway(listen, process, Server(admin, process))
        gateway.wait_until("it is alive", lambda: gateway.get("/health").status == 200)
        yield gateway
