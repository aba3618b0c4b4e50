"""What a tenant is counted for agrees with the engine's own counters."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from engines import MODEL
from pools import gateway_for
from prompts import CHAT, COMPLETIONS, documents, fresh_text, request, values

KEY = {"Authorization": "Bearer key-of-a"}
NAME = "public"


@contextmanager
def failing_twin(engine):
    """A worker that describes itself as the engine does, and fails every request."""

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            reply = engine.get(self.path)
            self.send(reply.status, reply.body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send(500, b"{}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def metered(engine):
    with failing_twin(engine) as twin:
        config = f"""
            [pools.main]
            policy = "round_robin"
            workers = [{{ url = "{engine.url}" }}, {{ url = "{twin}" }}]
            retries = {{ budget = 10 }}
            health = {{ eject_for = "1ms" }}

            [models.{NAME}]
            routes = [{{ pool = "main", model = "{MODEL}" }}]

            [tenants.a]
            keys = "key-of-a"
        """
        with gateway_for(config) as gateway:
            yield gateway


def counted(gateway):
    gateway.wait_until(
        "it is idle", lambda: gateway.admin.metric("shunter_open_requests") == 0
    )
    names = ("shunter_prompt_tokens_total", "shunter_output_tokens_total")
    return [gateway.admin.metric(name, tenant="a", model=NAME) for name in names]


def own_count(engine):
    engine.wait_until("it is idle", lambda: engine.kv_usage() == 0)
    names = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    return [engine.metric(name) for name in names]


def cancel(gateway, route, body, events):
    with gateway.posting(route, body, KEY) as connection:
        response = connection.getresponse()
        while events and (line := response.readline()):
            events -= line.startswith(b"data: {")
        response.close()


class UsageChecks:
    def test_a_stream_is_counted_as_its_whole_answer_is(self, engines, route):
        body = request(route, fresh_text(20), 6) | {"model": NAME}
        with metered(engines[0]) as gateway:
            whole = documents(gateway.post(route, body, KEY))
            once = counted(gateway)
            stream = documents(gateway.post(route, body | {"stream": True}, KEY))
            twice = counted(gateway)
            assert (
                gateway.admin.metric("shunter_output_tokens_total", estimated="true")
                == 0
            )

        assert once[0] >= 20
        assert once[1] > 0
        assert twice == [2 * count for count in once]
        assert set(values([whole, stream], "model")) <= {NAME}
        if route in (CHAT, COMPLETIONS):
            assert not any(values(stream, "usage"))
            assert all(event["choices"] for event in stream)


class VllmUsageChecks(UsageChecks):
    def test_totals_agree_with_the_engines_counters(self, engines):
        engine, rng = engines[0], random.Random(1)

        def body(route, tokens):
            text = fresh_text(rng.randrange(10, 120), rng)
            return request(route, text, tokens) | {"model": NAME, "ignore_eos": True}

        def run(gateway, jobs):
            before = own_count(engine), counted(gateway)
            with ThreadPoolExecutor(6) as threads:
                for job in [threads.submit(*job) for job in jobs]:
                    job.result()
            after = own_count(engine), counted(gateway)
            return [
                [new - old for old, new in zip(*counts, strict=True)]
                for counts in zip(before, after, strict=True)
            ]

        def whole_jobs(gateway):
            for stream in (False, True) * 3:
                for route in (CHAT, COMPLETIONS):
                    asked = body(route, rng.randrange(30, 70)) | {"stream": stream}
                    yield gateway.post, route, asked, KEY
            batch = {"prompt": [fresh_text(9, rng) for _ in range(3)], "stream": True}
            yield gateway.post, COMPLETIONS, body(COMPLETIONS, 20) | batch, KEY

        with metered(engine) as gateway:
            theirs, ours = run(gateway, list(whole_jobs(gateway)))
            assert ours == theirs

            cancels = [
                (cancel, gateway, route, body(route, 500) | {"stream": True}, events)
                for route, events in [(CHAT, 5), (COMPLETIONS, 12), (CHAT, 30)]
            ]
            theirs, ours = run(gateway, [*cancels, *whole_jobs(gateway)])
            retries = gateway.admin.metric("shunter_retries_total")

        print(f"engine {theirs}, gateway {ours}, retries {retries}")
        assert retries > 0
        assert ours[0] == theirs[0]
        # The engine may take a step or two more before it sees a cancellation.
        assert 0.98 * theirs[1] <= ours[1] <= theirs[1]
