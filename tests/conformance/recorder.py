"""Fake workers that accept anything and keep what they were sent, behind a gateway."""

import json
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from harness import PATIENCE_S, RANK_HEADER, serve

MODEL = "model"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/generate"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
PREFILL_RANKS, DECODE_RANKS = 3, 5

# Not ASCII, and with characters that JSON escapes, to show a splice in the wrong place.
TEXT = 'Grüße, "世界" }\n\\'
TURNS = [{"role": "user", "content": TEXT}]
BODIES = {
    CHAT: {"model": MODEL, "messages": TURNS, "max_tokens": 32},
    COMPLETIONS: {"model": MODEL, "prompt": TEXT, "max_tokens": 32},
    GENERATE: {"text": TEXT, "sampling_params": {"max_new_tokens": 32}},
    MESSAGES: {"model": MODEL, "messages": TURNS, "max_tokens": 32},
    RESPONSES: {"model": MODEL, "input": TEXT, "max_output_tokens": 32},
}


every_rank = pytest.mark.parametrize("named", range(4))
every_way = pytest.mark.parametrize(
    "way", ["header", "routed_dp_rank", "data_parallel_rank"]
)


@dataclass
class Request:
    path: str
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        page = self.server.pages.get(self.path.partition("?")[0])
        self.answer(404 if page is None else 200, json.dumps(page), "application/json")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = Request(self.path, self.headers, body)
        self.server.record(request)
        reply = json.dumps(self.server.reply)
        if request.json().get("stream"):
            self.answer(200, f"data: {reply}\n\ndata: [DONE]\n\n", "text/event-stream")
        else:
            self.answer(200, reply, "application/json")

    def answer(self, status, text, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Recorder(ThreadingHTTPServer):
    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {
            "/health": {},
            "/ready": {},
            "/server_info": {},
            "/query": {
                str(rank): {"engine_id": f"engine-{rank}"}
                for rank in range(PREFILL_RANKS)
            },
            "/v1/models": {"data": [{"id": MODEL, "owned_by": engine}]},
        }
        self.reply = {"choices": []}
        self.requests = []
        self.arrival = threading.Condition()

    def record(self, request):
        with self.arrival:
            self.requests.append(request)
            self.arrival.notify_all()

    def seen(self, sent):
        """Return what has arrived so far of a request that `send` returned."""
        tag = sent.json()["tag"].encode()
        return [request for request in self.requests if tag in request.body]

    def received(self, sent):
        """Wait for one leg: a concurrent one may arrive after the client's answer."""
        with self.arrival:
            legs = self.arrival.wait_for(lambda: self.seen(sent), PATIENCE_S)
        assert [leg.path for leg in legs] == [sent.path]
        return legs[0]


@contextmanager
def recording(engine):
    with Recorder(engine) as recorder:
        threading.Thread(target=recorder.serve_forever, args=[0.02]).start()
        try:
            yield recorder
        finally:
            recorder.shutdown()


@contextmanager
def plain_pool(directory, engine):
    """Serve ranks 0 and 1 from one worker, and 2 and 3 from another."""
    with recording(engine) as low, recording(engine) as high:
        config = f"""
            [pools.plain]
            engine = "{engine}"
            workers = [
              {{ url = "{low.url}", dp_size = 2 }},
              {{ url = "{high.url}", dp_size = 2, dp_start_rank = 2 }},
            ]
        """
        with serve(directory, config) as gateway:
            gateway.wait_for_ranks(4)
            yield SimpleNamespace(gateway=gateway, workers=[low, high])


@contextmanager
def disaggregated_pool(directory, engine, more_keys=""):
    with recording(engine) as prefill, recording(engine) as decode:
        config = f"""
            [pools.pd]
            engine = "{engine}"
            policy = "rank_pinned"
            {more_keys}

            [[pools.pd.workers]]
            url = "{prefill.url}"
            role = "prefill"
            dp_size = {PREFILL_RANKS}
            bootstrap_port = {prefill.server_port}

            [[pools.pd.workers]]
            url = "{decode.url}"
            role = "decode"
            dp_size = {DECODE_RANKS}
        """
        with serve(directory, config) as gateway:
            gateway.wait_for_ranks(DECODE_RANKS)
            yield SimpleNamespace(gateway=gateway, prefill=prefill, decode=decode)


def send(gateway, path, body, headers=None, raw_members=""):
    """Send a request that must succeed, tagged so that its legs can be found.

    `raw_members` is JSON text to append, for what a dict cannot express.
    """
    text = json.dumps({"tag": uuid.uuid4().hex, **body}, ensure_ascii=False)
    if raw_members:
        text = f"{text[:-1]}, {raw_members}}}"
    reply = gateway.post(path, text.encode(), headers)
    assert reply.status == 200, reply.body
    return Request(path, Message(), text.encode())


def send_to_rank(plain, path, named, way):
    """Name a rank in one way; return what was sent and what its worker received."""
    if way == "header":
        stale = BODIES[path] | {"routed_dp_rank": 3 - named}
        sent = send(plain.gateway, path, stale, {RANK_HEADER: str(named)})
    else:
        sent = send(plain.gateway, path, BODIES[path] | {way: named})
    return sent, plain.workers[named // 2].received(sent)
