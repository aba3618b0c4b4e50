"""Puts the gateway before real engines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from engines import ADMIN_KEY, Engine, Vllm
from harness import Gateway, serve

TRAINERS = f'trainers = ["127.0.0.1"]\nadmin_key = "{ADMIN_KEY}"'


def pool(workers: Sequence[Engine], settings: str = "") -> str:
    """State only the workers' addresses, so that the gateway must ask for the rest."""
    entries = ", ".join(f'{{ url = "{worker.url}" }}' for worker in workers)
    return f"[pools.main]\nworkers = [{entries}]\n{settings}\n"


def split_pool(prefill: Engine, decode: Engine, settings: str = "") -> str:
    if not isinstance(prefill, Vllm):
        return pool([prefill, decode], settings)
    # vLLM reports neither its role nor its bootstrap port.
    return f"""
        [pools.main]
        {settings}

        [[pools.main.workers]]
        url = "{prefill.url}"
        role = "prefill"
        bootstrap_port = {prefill.bootstrap_port}

        [[pools.main.workers]]
        url = "{decode.url}"
        role = "decode"
    """


def targets(gateway: Gateway) -> Any:
    return gateway.admin.get("/status").json()["pools"][0]["targets"]


@contextmanager
def gateway_for(config: str, log: IO[bytes] | None = None) -> Iterator[Gateway]:
    """Serve with every target up, and with answers that name their workers."""
    config = f"[access]\nshow_workers = true\n{config}"
    with TemporaryDirectory() as folder, serve(Path(folder), config, log) as gateway:
        gateway.wait_until(
            "every target is up",
            lambda: {target["state"] for target in targets(gateway)} == {"up"},
        )
        yield gateway
