"""Cuts real engines' streams as a worker's death would, and compares the answers.

The tests of engines use this too. `RESUME_CUTS=100` makes a measurement of a test.
"""

import json
import os
import random
import re
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import openai

from harness import PATIENCE_S, serve

CUTS = int(os.environ.get("RESUME_CUTS", "12"))
MODEL = "smollm2"
TOKENS = 16
CHAT, COMPLETIONS, GENERATE = "chat", "completions", "generate"
PROMPTS = [
    "List five fruits, one on each line.",
    "Write a Python function that adds two numbers.",
    "Once upon a time, in a town by the sea,",
    "Explain why the sky is blue.",
    "Count from 11 to 30, with commas.",
    "Écris une phrase sur l'été à Paris.",
    "Write a short poem about rain.",
]
# Never reached, but vLLM keeps text back for it.
STOP = "\nUser:"


@dataclass
class Cut:
    """The stream breaks this many bytes into this event."""

    event: int
    offset: int
    made_at: float = 0
    asked_again_at: list[float] = field(default_factory=list)
    ended_at: float = 0


def pipe(source, sink, edit):
    with suppress(OSError):
        while data := source.recv(65536):
            data, is_cut = edit(data)
            sink.sendall(data)
            if is_cut:
                break
    for end in (sink, source):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def relay_connection(client, address, cuts):
    cut, seen = None, b""

    def on_request(data):
        nonlocal cut, seen
        if data.startswith((b"GET ", b"POST ")):
            named = re.search(rb"x-request-id: (\S+)", data)
            cut, seen = cuts.get(named and named[1].decode()), b""
            if cut and cut.made_at:
                cut.asked_again_at.append(time.monotonic())
        return data, False

    def on_reply(data):
        nonlocal seen
        if cut and b"[DONE]" in data:
            cut.ended_at = time.monotonic()
        if not cut or cut.made_at:
            return data, False
        before, seen = len(seen), seen + data
        starts = [found.start() for found in re.finditer(b"data: ", seen)]
        if len(starts) <= cut.event:
            return data, False
        cut.made_at = time.monotonic()
        return seen[before : starts[cut.event] + cut.offset], True

    host, port = address.split(":")
    with client, suppress(OSError), socket.create_connection((host, port)) as engine:
        for end in (client, engine):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        in_background(pipe, client, engine, on_request)
        pipe(engine, client, on_reply)


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


@contextmanager
def relay(address, cuts):
    """Give the URL of a worker that is the engine, but cuts each named request once."""

    def accept():
        with suppress(OSError):
            while True:
                in_background(relay_connection, listener.accept()[0], address, cuts)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(accept)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def resuming(folder, workers):
    """Serve a pool of these entries, with all of its targets up."""
    entries = ", ".join(f"{{ {worker} }}" for worker in workers)
    config = f"""
        access.show_workers = true
        pools.main = {{ resume = true, workers = [{entries}] }}
        retries.budget = 1
    """

    def is_up():
        targets = gateway.admin.get("/status").json()["pools"][0]["targets"]
        return {target["state"] for target in targets} == {"up"}

    with serve(folder, config) as gateway:
        gateway.wait_until("every target is up", is_up)
        yield gateway


def sdk(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_S
    )


def open_stream(client, route, prompt, **options):
    options = {
        "model": MODEL,
        "temperature": 0,
        "max_tokens": TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
        **options,
    }
    if route == COMPLETIONS:
        return client.completions.create(prompt=prompt, **options)
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(messages=messages, **options)


def read(chunks):
    """Give the text and the token totals of what must be one whole answer."""
    chunks = list(chunks)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    deltas = [choice.delta for choice in choices if hasattr(choice, "delta")]
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(choice.finish_reason is not None for choice in choices) == 1
    assert sum(delta.role is not None for delta in deltas) == bool(deltas)
    (usage,) = (chunk.usage for chunk in chunks if chunk.usage)
    parts = [delta.content for delta in deltas] or [choice.text for choice in choices]
    text = "".join(part or "" for part in parts)
    return text, (usage.prompt_tokens, usage.completion_tokens)


def ask(gateway, client, case, name):
    route, prompt, stop = case
    headers = {"x-request-id": name}
    if route != GENERATE:
        return read(
            open_stream(client, route, prompt, stop=stop, extra_headers=headers)
        )
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, "stop": stop}
    body = {"text": prompt, "sampling_params": sampling, "stream": True}
    *_, last, done = gateway.post("/generate", body, headers).body.split(b"data: ")
    assert done.strip() == b"[DONE]"
    last = json.loads(last)
    counts = last["meta_info"]["prompt_tokens"], last["meta_info"]["completion_tokens"]
    assert len(last["output_ids"]) == counts[1]
    return last["text"], counts


def assert_cut_streams_resume(folder, engine, routes, others=(), equal_share=0.95):
    """Cut streams at seeded points, behind two workers that are both `engine`."""
    chance = random.Random(1)
    cases = [
        (route, prompt, STOP if number % 3 == 0 else None)
        for number, prompt in enumerate(PROMPTS)
        for route in routes
    ]
    chosen = [chance.choice(cases) for _ in range(CUTS)]
    cuts = {}

    def ask_uncut(case):
        return ask(gateway, client, case, f"uncut-{cases.index(case)}")

    def ask_cut(name, case):
        try:
            return *ask(gateway, client, case, name), time.monotonic()
        except openai.APIError as error:
            print(f"{case} broke at {cuts[name]}: {error}")
            return None

    with ExitStack() as stack:
        urls = [stack.enter_context(relay(engine.address, cuts)) for _ in range(2)]
        workers = [f'url = "{url}"' for url in urls]
        gateway = stack.enter_context(resuming(folder, [*workers, *others]))
        client = stack.enter_context(sdk(gateway))
        threads = stack.enter_context(ThreadPoolExecutor(8))
        distinct = sorted(set(chosen), key=cases.index)
        uncut = dict(zip(distinct, threads.map(ask_uncut, distinct), strict=True))
        # An answer of a few tokens has no middle.
        chosen = [case for case in chosen if uncut[case][1][1] > 4]
        chosen += chance.choices(chosen, k=CUTS - len(chosen))
        for number, case in enumerate(chosen):
            event = chance.randrange(2, uncut[case][1][1])
            cuts[f"cut-{number}"] = Cut(event, chance.randrange(100))
        answers = list(threads.map(ask_cut, cuts, chosen))
        resumes = gateway.admin.metric("shunter_resumes_total")

    rows = zip(answers, map(uncut.get, chosen), cuts.values(), strict=True)
    whole = [row for row in rows if row[0]]
    for got, wanted, cut in whole:
        if got[:2] != wanted:
            print(f"cut at event {cut.event}: {got[:2]} instead of {wanted}")
    equal = sum(got[0] == wanted[0] for got, wanted, _ in whole)
    exact = sum(got[1] == wanted[1] for got, wanted, _ in whole)
    # From the cut to the next request, and from the worker's last byte to the client's.
    delays = [
        1000 * (cut.asked_again_at[0] - cut.made_at + got[2] - cut.ended_at)
        for got, _, cut in whole
        if cut.asked_again_at
    ]
    print(
        f"{sum(cut.made_at > 0 for cut in cuts.values())} of {CUTS} cut,"
        f" {resumes:.0f} resumed, {len(whole)} whole, {exact} with exact totals,"
        f" {equal} with equal text,"
        f" {sum(len(cut.asked_again_at) > 1 for cut in cuts.values())} asked twice;"
        f" added {statistics.median(delays):.1f} ms in the median"
        f" and {max(delays):.1f} ms at most"
    )
    assert len(whole) == CUTS
    assert resumes >= CUTS // 2
    assert min(equal, exact) >= int(CUTS * equal_share)


def assert_stream_outlives_a_kill(folder, engines, kill):
    workers = [f'url = "{engine.url}"' for engine in engines]
    question = CHAT, PROMPTS[3]
    with resuming(folder, workers) as gateway, sdk(gateway) as client:
        uncut = read(open_stream(client, *question, max_tokens=64))
        stream = open_stream(client, *question, max_tokens=64)
        begun = [next(stream) for _ in range(4)]
        worker = stream.response.headers["x-shunter-worker"]
        kill(next(engine for engine in engines if engine.url == worker).process)

        assert read([*begun, *stream]) == uncut
        gateway.wait_until(
            "it counts the move",
            lambda: gateway.admin.metric("shunter_resumes_total") == 1,
            patience_s=10,
        )
