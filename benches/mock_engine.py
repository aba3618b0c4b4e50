"""A batching engine that speaks as vLLM does, and shares no code with the gateway."""

import asyncio
import json
import random
import re
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

MODEL = "mock"
BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 64
EMBEDDINGS, MESSAGES = "/v1/embeddings", "/v1/messages"
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)


@dataclass(frozen=True)
class Hardware:
    """Times are in seconds."""

    prefill_rate: float = 20_000
    step: float = 0.015
    step_tokens: int = 8192
    round_trip: float = 0
    withheld: float = 0
    max_running: int = 256
    kv_usage: float = 0.1
    weight: int = 1
    # The size of its prefix cache. The prompts that it runs at once must fit in it.
    cache_tokens: int = 0
    # A step's time is multiplied by 1 + this * batch ** 0.7.
    batch_cost: float = 0
    # Each step is longer or shorter at random, by up to this share.
    jitter: float = 0


@dataclass
class Task:
    to_prefill: int
    to_generate: int
    blocks: list[int]
    cached: int = 0
    tokens: asyncio.Queue[None] = field(default_factory=asyncio.Queue)


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self.capacity = tokens // BLOCK_TOKENS
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def blocks_of(self, text: str) -> list[int]:
        size = BLOCK_TOKENS * BYTES_PER_TOKEN
        chain = [0]
        for end in range(size, len(text) if self.capacity else 0, size):
            chain.append(hash((chain[-1], text[end - size : end])))
        return chain[1:]

    def admit(self, blocks: list[int]) -> int:
        """Caches a prompt, and gives the tokens of it that were cached already."""
        hits = sum(block in self.blocks for block in blocks)
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return hits * BLOCK_TOKENS


class Engine:
    """A request's own fields `mock_lag` and `max_tokens` say how it is to go."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.cache = PrefixCache(hardware.cache_tokens)
        self.waiting: list[Task] = []
        self.running: list[Task] = []
        self.has_work = asyncio.Event()
        self.requests = 0
        self.generated = 0
        self.jobs = [asyncio.create_task(self.run())]

    def accept(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.jobs.append(asyncio.create_task(self.serve(reader, writer)))

    def stop(self) -> None:
        for job in self.jobs:
            job.cancel()

    async def run(self) -> None:
        # Steps keep to a schedule, so that a busy machine does not slow the engine.
        due = None
        while await self.has_work.wait():
            due = (due or time.monotonic()) + self.step_time(self.fill_step())
            await asyncio.sleep(due - time.monotonic())
            for task in self.running:
                if task.to_prefill == 0:
                    task.to_generate -= 1
                    task.tokens.put_nowait(None)
                    self.generated += 1
            self.running = [task for task in self.running if task.to_generate]
            if not self.running and not self.waiting:
                self.has_work.clear()
                due = None

    def step_time(self, prefill_tokens: int) -> float:
        hardware = self.hardware
        batch = 1 + hardware.batch_cost * float(len(self.running) ** 0.7)
        luck = 1 + hardware.jitter * random.uniform(-1, 1)
        return luck * (hardware.step * batch + prefill_tokens / hardware.prefill_rate)

    def fill_step(self) -> int:
        """Spends a step's budget on prompts in order of arrival."""
        budget = self.hardware.step_tokens
        wanted = sum(task.to_prefill for task in self.running)
        while self.waiting and wanted < budget:
            if len(self.running) == self.hardware.max_running:
                break
            if self.running and not self.has_room_for(self.waiting[0]):
                break
            task = self.waiting.pop(0)
            task.cached = self.cache.admit(task.blocks)
            task.to_prefill -= task.cached
            self.running.append(task)
            wanted += task.to_prefill
        for task in self.running:
            chunk = min(task.to_prefill, budget)
            task.to_prefill -= chunk
            budget -= chunk
        return self.hardware.step_tokens - budget

    def has_room_for(self, task: Task) -> bool:
        blocks = set(task.blocks).union(*(other.blocks for other in self.running))
        return len(blocks) <= self.cache.capacity

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                path = head.split()[1].decode()
                await asyncio.sleep(self.hardware.round_trip)
                if not body:
                    writer.write(whole(self.page(path)))
                    continue
                async for chunk in self.answer(path, json.loads(body)):
                    writer.write(chunk)
                    await writer.drain()
        writer.close()

    def page(self, path: str) -> str:
        if path == "/v1/models":
            return json.dumps({"data": [{"id": MODEL, "owned_by": "vllm"}]})
        if path != "/metrics":
            return "{}"
        figures = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(self.waiting),
            "kv_cache_usage_perc": self.hardware.kv_usage,
            "generation_tokens_total": self.generated,
        }
        lines = [f'vllm:{n}{{engine="0"}} {v}\n' for n, v in figures.items()]
        if size := self.hardware.cache_tokens:
            lines.append(f'vllm:cache_config_info{{kv_cache_size_tokens="{size}"}} 1\n')
        return "".join(lines)

    async def answer(self, path: str, body: Any) -> AsyncIterator[bytes]:
        self.requests += 1
        text = body["input"] if path == EMBEDDINGS else body["messages"][0]["content"]
        prompt, output = len(text) // BYTES_PER_TOKEN, body.get("max_tokens", 1)
        is_streamed = body.get("stream", False)
        if is_streamed:
            yield STREAM_HEAD
        if is_streamed and path == MESSAGES:
            yield event({"type": "message_start", "message": {"content": []}})
        await asyncio.sleep(body.get("mock_lag", 0))
        task = Task(prompt, output, self.cache.blocks_of(text))
        self.waiting.append(task)
        self.has_work.set()
        for index in range(output):
            await task.tokens.get()
            if is_streamed:
                await asyncio.sleep(self.hardware.withheld if index == 0 else 0)
                yield event(token(path))
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": output}
        if self.hardware.cache_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": task.cached}
        if body.get("stream_options", {}).get("include_usage"):
            yield event({"choices": [], "usage": usage})
        if is_streamed:
            yield event({"type": "message_stop"} if path == MESSAGES else "[DONE]")
            yield b"0\r\n\r\n"
        else:
            yield whole(json.dumps({"choices": [{"text": "word"}], "usage": usage}))


def token(path: str) -> object:
    if path == MESSAGES:
        delta = {"type": "text_delta", "text": "word"}
        return {"type": "content_block_delta", "index": 0, "delta": delta}
    return {"choices": [{"index": 0, "delta": {"content": "word"}}]}


def event(data: Any) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    line = f"{name}data: {text}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def whole(body: str) -> bytes:
    head = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()
