"""Starts the programs under measurement, and reads what they use."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# A gateway's admin listener is on the port after its own.
LISTEN = 28000


@contextmanager
def running(core: int, folder: Path, *command: str) -> Iterator[int]:
    pinned = ["taskset", "-c", str(core), *command]
    with subprocess.Popen(pinned, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process.pid
        finally:
            process.kill()


@contextmanager
def gateway(
    binary: Path, folder: Path, config: str, port: int = LISTEN
) -> Iterator[int]:
    """Alone on the first core, with every worker up."""
    server = f'[server]\nlisten = "127.0.0.1:{port}"\nadmin = "127.0.0.1:{port + 1}"\n'
    (folder / "shunter.toml").write_text(server + config)
    with running(0, folder, str(binary), "serve", "--config", "shunter.toml") as pid:
        wait_for(
            lambda: all(target["state"] == "up" for target in pool(port)["targets"])
        )
        yield pid


def admin(path: str, port: int = LISTEN) -> bytes:
    with urllib.request.urlopen(f"http://127.0.0.1:{port + 1}{path}") as answer:
        return bytes(answer.read())


def pool(port: int) -> Any:
    return json.loads(admin("/status", port))["pools"][0]


def wait_for(condition: Callable[[], bool], patience_s: float = 30) -> None:
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.01)
    raise SystemExit("gave up waiting for the gateway")


def cpu_us(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) * 1e6 / os.sysconf("SC_CLK_TCK")


def memory_kib(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def cpu_us_per_request(pid: int, folder: Path, load: list[str]) -> float:
    """Runs an h2load command, every request of which must succeed."""
    before = cpu_us(pid)
    report = subprocess.check_output(load, cwd=folder, text=True)
    spent = cpu_us(pid) - before
    codes = report.split("status codes: ")[1].splitlines()[0]
    if not codes.endswith("0 3xx, 0 4xx, 0 5xx"):
        raise SystemExit(f"some requests failed: {codes}")
    return spent / int(codes.split()[0])
