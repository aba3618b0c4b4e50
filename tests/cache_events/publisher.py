"""The engines' own event publishers on loopback, driven by JSON lines."""

import importlib
import json
import logging
import os
import random
import sys
from pathlib import Path
from unittest.mock import MagicMock

import zmq

MODEL_FOLDER = Path(sys.prefix) / "model"
# The event modules import these, and need nothing of them to publish.
UNUSED_MODULES = [
    "sglang.srt.runtime_context",
    "sglang.srt.utils.network",
    "vllm.config.ec_events",
    "vllm.config.kv_events",
    "vllm.logger",
    "vllm.utils.network_utils",
    "vllm.v1.core.kv_cache_utils",
]
# SGLang's publisher warns of its own stop signal.
logging.disable(logging.WARNING)


class Publishers:
    """One for each rank of a worker."""

    def __init__(self, engine, ranks=1, replay=True, buffer_steps=10_000):
        sys.modules.update({name: MagicMock() for name in UNUSED_MODULES})
        sys.path.append(sys.prefix)
        self.classes = importlib.import_module(f"{engine}_events")
        self.engine, self.ranks, self.replay, self.buffer_steps = (
            engine,
            ranks,
            replay,
            buffer_steps,
        )
        self.running = []
        for _ in range(20):
            # Below the ports that the system hands out.
            self.port = random.randrange(10_000, 20_000)
            try:
                self.start()
                return
            except zmq.ZMQError:
                self.stop()
        raise RuntimeError("no free ports")

    def start(self):
        # vLLM binds only wildcard addresses, which reach beyond loopback.
        self.classes.ZmqEventPublisher._is_bind_endpoint = staticmethod(lambda _: True)
        options = {"bind": True} if self.engine == "sglang" else {}
        if self.replay:
            options["replay_endpoint"] = f"tcp://127.0.0.1:{self.port + self.ranks}"
        for rank in range(self.ranks):
            endpoint = f"tcp://127.0.0.1:{self.port}"
            publisher = self.classes.ZmqEventPublisher(
                rank, endpoint, buffer_steps=self.buffer_steps, topic="kv", **options
            )
            self.running.append(publisher)

    def stop(self):
        while self.running:
            self.running.pop().shutdown()
        # Sockets close in the background; this waits until their ports are free.
        zmq.Context.instance().destroy(linger=0)

    def page(self):
        """The path at which the engine names its sources, and what it says there."""
        replay_port = self.port + self.ranks
        if self.engine == "sglang":
            events = {
                "publisher": "zmq",
                "endpoint_host": "*",
                "endpoint_port_base": self.port,
                "topic": "kv",
            }
            events |= {"replay_endpoint_port_base": replay_port} if self.replay else {}
            return "/server_info", {"dp_size": self.ranks, "kv_events": events}
        return "/kv_event_sources", {
            rank: {
                "endpoint": f"tcp://*:{self.port + rank}",
                "replay_endpoint": f"tcp://*:{replay_port + rank}"
                if self.replay
                else None,
                "topic": "kv",
            }
            for rank in range(self.ranks)
        }

    def publish(self, events, rank=0, lost=False):
        """A `lost` batch can be replayed, but reaches no subscriber."""
        publisher = self.running[rank]
        socket = publisher._pub
        if lost:
            publisher._pub = MagicMock()
        publisher.publish(
            self.classes.KVEventBatch(
                random.random(), [self.event(**event) for event in events]
            )
        )
        publisher._event_queue.join()
        publisher._pub = socket

    def event(self, type, **fields):
        if not hasattr(self.classes, type):
            return {"type": type, **fields}
        defaults = {
            "BlockStored": {
                "parent_block_hash": None,
                "lora_id": None,
                "lora_name": None,
                "medium": "GPU",
            },
            "BlockRemoved": {"medium": "GPU"},
        }
        fields = defaults.get(type, {}) | fields
        if "block_hashes" in fields:
            fields["block_hashes"] = [
                self.spell(number) for number in fields["block_hashes"]
            ]
        if fields.get("parent_block_hash") is not None:
            fields["parent_block_hash"] = self.spell(fields["parent_block_hash"])
        return getattr(self.classes, type)(**fields)

    def spell(self, number):
        """Every form that a hash takes."""
        if self.engine == "sglang":
            return -number if number % 2 else number
        return number.to_bytes(32, "big") if number % 2 else 2**64 - 1 - number

    def model_folder(self):
        return str(MODEL_FOLDER)

    def ids(self, text=None, **chat):
        """What `transformers` makes of a text or a chat."""
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL_FOLDER)
        if text is not None:
            return tokenizer.encode(text)
        return tokenizer.apply_chat_template(
            **chat, add_generation_prompt=True, return_dict=False
        )


if __name__ == "__main__":
    publishers = Publishers(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(publishers, method)(**arguments)), flush=True)
