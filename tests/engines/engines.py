"""Starts real engines on the CPU, and asks them what they hold."""

import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO

from harness import Server, kill, running

MODEL = "smollm2"
ADMIN_KEY = "admin-key"
CONTEXT_TOKENS = 8192
BLOCK_TOKENS = 32
# Keys and values of 30 layers, each with 3 heads of 64 floats.
KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 4
# A long prompt takes many steps, between which it can be seen and cancelled.
STEP_TOKENS = 256
# The first start also compiles the engine's Python.
START_PATIENCE_S = 600

# The network is our own, so each engine simply takes the next hundred ports.
PORTS = itertools.count(20000, 100)
EVENTS, REPLAY, BOOTSTRAP, RANKS_RPC, INTERNAL = 2, 6, 10, 15, 20

VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "MC_FORCE_TCP": "1",
    "MOONCAKE_PROTOCOL": "tcp",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self,sm",
}


@dataclass
class Engine(Server, ABC):
    bootstrap_port: int

    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def kv_usage(self) -> float:
        """Give the part of the KV cache that requests hold, summed over the ranks."""

    @abstractmethod
    def flush(self) -> None: ...

    def kill(self) -> None:
        kill(self.process)
        self.process.wait()


class Vllm(Engine):
    def is_ready(self) -> bool:
        return self.get("/health").status == 200

    def kv_usage(self) -> float:
        return self.metric("vllm:kv_cache_usage_perc")

    def flush(self) -> None:
        assert self.post("/reset_prefix_cache", {}).status == 200


def is_old_sglang() -> bool:
    """Release 0.5.15 has no `/ready`, and stores responses without being asked."""
    return os.environ["SGLANG_RELEASE"] == "0.5.15"


class Sglang(Engine):
    def is_ready(self) -> bool:
        return self.get("/health" if is_old_sglang() else "/ready").status == 200

    def kv_usage(self) -> float:
        loads = self.get("/v1/loads?include=core").json()["loads"]
        used = (
            load["num_used_tokens"] / load["max_total_num_tokens"] for load in loads
        )
        return float(sum(used))

    def flush(self) -> None:
        key = {"Authorization": f"Bearer {ADMIN_KEY}"}
        self.wait_until(
            "it flushes", lambda: self.post("/flush_cache", {}, key).status == 200
        )


@dataclass
class Launch:
    kind: type[Vllm | Sglang]
    port: int
    command: list[str]
    variables: Mapping[str, str] = field(default_factory=dict)


def flags(options: Mapping[str, object]) -> Iterator[str]:
    """Spell `True` as a bare flag, and any other value but a string as JSON."""
    for name, value in options.items():
        yield f"--{name}"
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def shared_options(port: int) -> dict[str, object]:
    return {
        "served-model-name": MODEL,
        "host": "127.0.0.1",
        "port": port,
        # With fewer bits, a greedy answer depends on what is cached.
        "dtype": "float32",
    }


def publisher(port: int) -> dict[str, object]:
    return {
        "publisher": "zmq",
        "endpoint": f"tcp://*:{port + EVENTS}",
        "replay_endpoint": f"tcp://*:{port + REPLAY}",
    }


def vllm(
    ranks: int = 1,
    connector: str | None = None,
    role: str = "",
    cache_tokens: int = 2 * CONTEXT_TOKENS,
) -> Launch:
    port = next(PORTS)
    options = shared_options(port) | {
        "enforce-eager": True,
        "compilation-config": {"custom_ops": ["none"]},
        "max-model-len": min(CONTEXT_TOKENS, cache_tokens // 2),
        "max-num-seqs": 8,
        "max-num-batched-tokens": STEP_TOKENS,
        "kv-cache-memory-bytes": cache_tokens * KV_BYTES_PER_TOKEN,
        "block-size": BLOCK_TOKENS,
        "enable-prefix-caching": True,
        "enable-prompt-tokens-details": True,
        "kv-events-config": publisher(port) | {"enable_kv_cache_events": True},
    }
    variables = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # Whatever its value, this lets two ranks share a NUMA node.
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_PORT": str(port + INTERNAL),
        "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port + BOOTSTRAP),
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + BOOTSTRAP),
    }
    if ranks > 1:
        options["data-parallel-size"] = ranks
        options["data-parallel-rpc-port"] = port + RANKS_RPC
        # Each API process has its own stored responses, and one port serves them all.
        options["api-server-count"] = 1
    if connector:
        options["kv-transfer-config"] = {
            "kv_connector": connector,
            "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        }
    if connector == "NixlConnector":
        variables["PRELOAD_NIXL"] = "1"
    python = f"{os.environ['VENV_VLLM']}/bin/python"
    serve = [python, "-m", "vllm.entrypoints.cli.main", "serve"]
    command = [*serve, os.environ["MODEL_DIR"], *flags(options)]
    return Launch(Vllm, port, command, variables)


def sglang(ranks: int = 1, role: str | None = None) -> Launch:
    port = next(PORTS)
    options = shared_options(port) | {
        "model-path": os.environ["MODEL_DIR"],
        "device": "cpu",
        "attention-backend": "torch_native",
        "disable-overlap-schedule": True,
        "sleep-on-idle": True,
        "context-length": CONTEXT_TOKENS,
        "max-running-requests": 8,
        "chunked-prefill-size": STEP_TOKENS,
        "max-total-tokens": 2 * CONTEXT_TOKENS,
        "enable-cache-report": True,
        "admin-api-key": ADMIN_KEY,
        "kv-events-config": publisher(port),
    }
    venv = os.environ["VENV_SGLANG"]
    variables = {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "PATH": f"{venv}/bin:{os.environ['PATH']}",
        "TORCH_EXTENSIONS_DIR": f"{venv}/extensions",
    }
    if ranks > 1:
        options["dp-size"] = ranks
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, range(ranks)))
    if role:
        options["disaggregation-mode"] = role
        # Its NIXL backend registers the cache as GPU memory.
        options["disaggregation-transfer-backend"] = "mooncake"
        options["disaggregation-bootstrap-port"] = port + BOOTSTRAP
    elif not is_old_sglang():
        options["enable-response-store"] = True
    if role == "decode":
        options["disaggregation-decode-retraction-backup"] = "cpu_tensor"
    command = [f"{venv}/bin/python", "-m", "sglang.launch_server", *flags(options)]
    return Launch(Sglang, port, command, variables)


@contextmanager
def started(
    launches: Sequence[Launch], log: IO[bytes] | None = None
) -> Iterator[list[Engine]]:
    """Start the engines side by side, and wait for them all."""
    with ExitStack() as stack:
        engines: list[Engine] = []
        for launch in launches:
            variables = {**VARIABLES, **launch.variables}
            process = stack.enter_context(running(launch.command, variables, log))
            address = f"127.0.0.1:{launch.port}"
            engines.append(launch.kind(address, process, launch.port + BOOTSTRAP))
        for engine in engines:
            engine.wait_until("it is ready", engine.is_ready, START_PATIENCE_S)
        yield engines
