"""The real engines, and the configuration that puts the gateway before them."""

import os
import signal
from contextlib import contextmanager

from harness import WORKER_HEADER, Server, running

MODEL = "smollm2"
CONTEXT_TOKENS = 4096


class Engine(Server):
    def slot(self):
        (slot,) = self.get("/slots").json()
        return slot

    @contextmanager
    def paused(self):
        """Freeze the engine, so that its stream stays open however slow the test."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def start_engine(address):
    host, port = address.split(":")
    options = {
        "--model": os.environ["GGUF_MODEL"],
        "--alias": MODEL,
        "--host": host,
        "--port": port,
        "--ctx-size": str(CONTEXT_TOKENS),
        "--threads": "1",
        # One slot and no spare cache: an engine remembers only its last prompt.
        "--parallel": "1",
        "--cache-ram": "0",
    }
    arguments = [word for option in options.items() for word in option]
    with running([os.environ["LLAMA_SERVER"], *arguments]) as process:
        engine = Engine(address, process)
        engine.wait_until("it has loaded", lambda: engine.get("/health").status == 200)
        yield engine


def one_pool(engines, policy):
    """Engine and model are left for the gateway to discover."""
    first, second = engines
    return f"""
        [access]
        show_workers = true

        [pools.chat]
        policy = "{policy}"
        workers = [
          {{ url = "{first.url}", dp_start_rank = 0, labels = {{ name = "first" }} }},
          {{ url = "{second.url}", dp_start_rank = 1, labels = {{ name = "second" }} }},
        ]
    """


def user(text):
    return {"role": "user", "content": text}


def chat(client, messages, **options):
    """Return the URL of the worker that answered, and the SDK's parsed answer."""
    options = {"model": MODEL, "temperature": 0, "max_tokens": 12, **options}
    raw = client.chat.completions.with_raw_response.create(messages=messages, **options)
    return raw.headers[WORKER_HEADER], raw.parse()


def stream_exactly(client, tokens):
    return chat(
        client,
        [user("Tell me a long story.")],
        max_tokens=tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
