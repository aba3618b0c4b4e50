#!/usr/bin/env python3
"""Print the CPU of the plain path, and how many times that each set of features takes.

Needs nginx as the workers, h2load (nghttp2-client), and two idle cores. `--litellm`
names the program of `pip install 'litellm[proxy]'`, to measure it on the same work.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mock_engine import STREAM_HEAD
from processes import LISTEN, admin, cpu_us_per_request, gateway, running, wait_for
from wire import NGINX, WORKERS, chat, prose

STREAMER = 28012
EVENTS = 100
KEY = "sk-bench"
IDENTITY = {"id": "chatcmpl-" + "0" * 32, "created": 1, "model": "llama-v1"}

FRONT_DOOR = f"""
[models.chat]
routes = [{{ pool = "main", model = "llama-v1" }}]
[hooks]
on_request = "hook.rhai"
[tenants.team]
keys = "{KEY}"
models = ["chat"]
requests_per_minute = 1000000000
tokens_per_minute = 1000000000000
tokens_per_day = 1000000000000
"""
FEATURES = {
    "plain": "",
    "front door": FRONT_DOOR,
    "resume": "resume = true",
    "candidate": 'candidate = { policy = "cache_aware", share = 0.5 }',
    "log and trace": '[telemetry]\naccess_log = "access"\nrecord = "trace"',
}
HOOK = "fn on_request(req) { req.max_tokens = min(req.max_tokens ?? 256, 256); }"

LITELLM_HOOK = """from litellm.integrations.custom_logger import CustomLogger
class Cap(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        return data | {"max_tokens": min(data.get("max_tokens", 256), 256)}
cap = Cap()
"""

Start = Callable[[Path, int], AbstractContextManager[int]]


@dataclass
class Case:
    name: str
    size: int
    stream: bool = False


CASES = [
    Case("chat, 1 KB", 1000),
    Case("chat, 64 KB", 60_000),
    Case("chat, 640 KB", 600_000),
    Case(f"stream of {EVENTS} events", 1000, stream=True),
]


def usage(output: int) -> dict[str, object]:
    counts = {"prompt_tokens": 250, "completion_tokens": output}
    return {"usage": counts | {"total_tokens": 250 + output}}


async def stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Streams as vLLM does, with the usage that each request asks for."""

    def send(data: object) -> None:
        text = (
            data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
        )
        event = f"data: {text}\n\n".encode()
        writer.write(b"%x\r\n%s\r\n" % (len(event), event))

    with suppress(OSError, asyncio.IncompleteReadError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"content-length: (\d+)", head.lower())
            if not length:
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]")
                continue
            body = json.loads(await reader.readexactly(int(length[1])))
            options = body.get("stream_options", {})
            chunk = IDENTITY | {"object": "chat.completion.chunk"}
            writer.write(STREAM_HEAD)
            for count in range(1, EVENTS + 1):
                reason = "length" if count == EVENTS else None
                choice = {
                    "index": 0,
                    "delta": {"content": " a"},
                    "finish_reason": reason,
                }
                counts = usage(count) if options.get("continuous_usage_stats") else {}
                send(chunk | {"choices": [choice]} | counts)
                await asyncio.sleep(0.01)
            if options.get("include_usage"):
                send(chunk | {"choices": []} | usage(EVENTS))
            send("[DONE]")
            writer.write(b"0\r\n\r\n")


async def serve_streams() -> None:
    server = await asyncio.start_server(stream, "127.0.0.1", STREAMER)
    await server.serve_forever()


def shunter(
    binary: Path, more: str, folder: Path, port: int
) -> AbstractContextManager[int]:
    worker = f'{{ url = "http://127.0.0.1:{port}", kv_tokens = 9000000 }}'
    return gateway(
        binary, folder, f'[pools.main]\nengine = "vllm"\nworkers = [{worker}]\n{more}'
    )


@contextmanager
def litellm(program: str, folder: Path, port: int) -> Iterator[int]:
    """Without its database it has one key, and limits only for the model."""
    params = {"model": "openai/llama-v1", "api_base": f"http://127.0.0.1:{port}/v1"}
    limits = {"api_key": "none", "rpm": 10**9, "tpm": 10**12}
    config = {
        "model_list": [{"model_name": "chat", "litellm_params": params | limits}],
        "litellm_settings": {"callbacks": "hook.cap", "telemetry": False},
        "router_settings": {"enable_pre_call_checks": True},
        "general_settings": {"master_key": KEY},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    (folder / "hook.py").write_text(LITELLM_HOOK)
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    serve = (
        f"exec {program} --config litellm.yaml --host 127.0.0.1 --port {LISTEN} >log"
    )
    with running(0, folder, "sh", "-c", serve) as pid:
        wait_for(lambda: bool(admin("/health/liveliness", LISTEN - 1)), patience_s=120)
        yield pid


def measure(start: Start, folder: Path, case: Case) -> float:
    """Gives microseconds for each request."""
    body = chat(prose(case.size)) | {"model": "chat", "stream": case.stream}
    (folder / "body").write_text(json.dumps(body))
    clients = "-c100" if case.stream else "-c16"
    headers = [
        "-H",
        f"authorization: Bearer {KEY}",
        "-H",
        "content-type: application/json",
    ]
    url = f"http://127.0.0.1:{LISTEN}/v1/chat/completions"
    load = [
        "taskset",
        "-c",
        "1",
        "h2load",
        "--h1",
        clients,
        *headers,
        "-d",
        "body",
        url,
    ]
    with start(folder, STREAMER if case.stream else WORKERS[0]) as pid:
        subprocess.run([*load, "-n100"], cwd=folder, check=True, capture_output=True)
        length = "-n300" if case.stream else "-D3"
        return cpu_us_per_request(pid, folder, [*load, length])


def median_costs(
    binary: Path, folder: Path, case: Case, rounds: int
) -> dict[str, float]:
    """The features take turns, so that a change in the machine's speed hits all."""
    costs: dict[str, list[float]] = {name: [] for name in FEATURES}
    for name, config in [*FEATURES.items()] * rounds:
        start = partial(shunter, binary.resolve(), config)
        costs[name].append(measure(start, folder, case))
    return {name: statistics.median(seen) for name, seen in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--litellm")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    message = {"role": "assistant", "content": prose(400)}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    reply = IDENTITY | {"object": "chat.completion", "choices": choices} | usage(100)
    random.seed(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "nginx.conf").write_text(NGINX.replace("FOLDER", name))
        (folder / "reply").write_text(json.dumps(reply))
        os.environ["SHUNTER_STATE_DIR"] = name
        (folder / "hook.rhai").write_text(HOOK)
        with (
            running(1, folder, "nginx", "-p", ".", "-c", "nginx.conf"),
            running(1, folder, sys.executable, str(Path(__file__).resolve()), "worker"),
        ):
            for case in CASES:
                costs = median_costs(options.binary, folder, case, options.rounds)
                plain = costs.pop("plain")
                line = f"{case.name:22} plain {plain:6.1f} µs"
                line += "".join(f", {it} {costs[it] / plain:.2f}" for it in costs)
                if options.litellm:
                    rival = measure(partial(litellm, options.litellm), folder, case)
                    line += f", LiteLLM {rival / plain:.0f}"
                print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        asyncio.run(serve_streams())
    else:
        main()
