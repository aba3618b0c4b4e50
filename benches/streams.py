#!/usr/bin/env python3
"""Print what streams cost the gateway, and how it copes with a large body or fleet.

Needs h2load (nghttp2-client), two idle cores and 11,000 descriptors for each process.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import LISTEN, admin, cpu_us, gateway, memory_kib, running, wait_for

WORKER = 28010
URL = f"http://127.0.0.1:{LISTEN}/v1/completions"
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"


def pool_config(workers: int = 1, ranks: int = 1, policy: str = "round_robin") -> str:
    urls = (f"http://127.0.0.1:{WORKER}/{index}" for index in range(workers))
    listed = ", ".join(f'{{ url = "{url}", dp_size = {ranks} }}' for url in urls)
    return f'[pools.main]\nengine = "vllm"\npolicy = "{policy}"\nworkers = [{listed}]'


def body(events: int, gap: float, size: int) -> bytes:
    """The worker reads its orders from the start."""
    prompt = f"{events} {gap} " + "word " * (size // 5)
    return json.dumps({"prompt": prompt, "stream": True}).encode()


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Streams events that say when they were sent."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head)
    if not length:
        writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n[]")
        writer.close()
        return
    left = int(length[1])
    start = await reader.readexactly(min(left, 32))
    left -= len(start)
    while left > 0:
        left -= len(await reader.readexactly(min(left, 1 << 16)))
    writer.write(STREAM + b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n")
    events, gap = re.findall(rb"[\d.]+", start + b" 0 0")[:2]
    for _ in range(int(events)):
        event = b'data: {"sent": %f}\n\n' % time.monotonic()
        writer.write(b"%x\r\n%s\r\n" % (len(event), event))
        await asyncio.sleep(float(gap))
    writer.write(b"0\r\n\r\n")
    writer.close()


async def work() -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", WORKER, backlog=4096)
    await server.serve_forever()


async def delays(request: bytes, after: float = 0) -> list[float]:
    """Milliseconds from the worker to here, for each event."""
    await asyncio.sleep(after)
    reader, writer = await asyncio.open_connection("127.0.0.1", LISTEN)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: h\r\nconnection: close\r\n"
    writer.write(head + b"content-length: %d\r\n\r\n" % len(request) + request)
    seen = []
    while piece := await reader.read(1 << 16):
        times = re.findall(rb'"sent": ([\d.]+)}', piece)
        seen += [(time.monotonic() - float(sent)) * 1e3 for sent in times]
    writer.close()
    return seen


async def streams(count: int, events: int) -> list[float]:
    each = (delays(body(events, 0.02, 1000), index / 1000) for index in range(count))
    return [delay for seen in await asyncio.gather(*each) for delay in seen]


def h2load(folder: Path, request: bytes, *flags: str) -> subprocess.Popen[str]:
    (folder / "body").write_bytes(request)
    command = ["nice", "h2load", *flags, "-d", "body", URL]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def succeeded(load: subprocess.Popen[str]) -> int:
    return int(re.findall(r"(\d+) succeeded", load.communicate()[0])[0])


def summary(seen: list[float]) -> str:
    median, *_, p99 = statistics.quantiles(seen, n=100)[49:]
    return f"median {median:.2f} ms, p99 {p99:.2f} ms, worst {max(seen):.1f} ms"


def measure_events(binary: Path, folder: Path) -> None:
    with gateway(binary, folder, pool_config(policy="cache_aware")) as pid:
        print("a token's delay:", summary(asyncio.run(streams(20, 200))))
        large = h2load(folder, body(1, 0, 30_000_000), "--h1", "-D5", "--rps=2")
        seen = asyncio.run(streams(20, 200))
        print(f"  beside {succeeded(large)} bodies of 30 MB:", summary(seen))
        before = cpu_us(pid)
        events = len(asyncio.run(streams(400, 200)))
        print(f"an event, 400 streams: {(cpu_us(pid) - before) / events:.1f} µs")


def measure_open_streams(binary: Path, folder: Path, count: int, each: int) -> None:
    """Over HTTP/2 if `each` connection has several, which spares descriptors."""
    protocol = ["--h1", "-r10"] if each == 1 else [f"-m{each}", "-r1"]
    flags = [f"-n{count}", f"-c{count // each}", "--rate-period=10ms", *protocol]
    with gateway(binary, folder, pool_config()) as pid:
        before = memory_kib(pid, "VmRSS")
        load = h2load(folder, body(10, 1, 65_536), *flags)
        wait_for(lambda: b"\nshunter_open_requests %d\n" % count in admin("/metrics"))
        whole, kib = succeeded(load), (memory_kib(pid, "VmHWM") - before) / count
        print(
            f"{count} streams, {each} a connection: {whole} whole, {kib:.0f} KiB each"
        )


def measure_fleet(binary: Path, folder: Path, workers: int, ranks: int) -> None:
    def milliseconds(since: float) -> str:
        return f"{(time.monotonic() - since) * 1e3:.0f} ms"

    print(f"{workers} workers of {ranks} ranks:")
    start = time.monotonic()
    with gateway(binary, folder, pool_config(workers, ranks)):
        print("  from start to all up:", milliseconds(start))
        start = time.monotonic()
        print(f"  a scrape of {len(admin('/metrics'))} bytes:", milliseconds(start))
        start, config = time.monotonic(), folder / "shunter.toml"
        config.write_text(config.read_text().replace("round_robin", "cache_aware"))
        wait_for(lambda: b"cache_aware" in admin("/status"))
        print("  from a save to its use:", milliseconds(start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, nargs="?", help="if none, be the worker")
    binary = parser.parse_args().binary
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.sched_setaffinity(0, {1})
    if binary is None:
        return asyncio.run(work())
    with tempfile.TemporaryDirectory() as name:
        binary, folder = binary.resolve(), Path(name)
        with running(1, folder, "nice", sys.executable, os.path.abspath(__file__)):
            measure_events(binary, folder)
            measure_open_streams(binary, folder, 2000, 1)
            measure_open_streams(binary, folder, 10_000, 25)
            for workers, ranks in (125, 8), (1000, 1), (1250, 8):
                measure_fleet(binary, folder, workers, ranks)


if __name__ == "__main__":
    main()
