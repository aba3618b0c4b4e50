#!/usr/bin/env python3
"""Print the gateway's CPU for a request through real sockets, for bodies of each kind.

Needs nginx as the workers, h2load (nghttp2-client), openssl, and two idle cores.
"""

import argparse
import json
import random
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from processes import LISTEN, cpu_us_per_request, gateway, running

WORKERS = (28010, 28011)
REPLY = {"choices": [{"text": "ok"}], "kv_transfer_params": {"remote_port": 1}}

# The first hop makes nginx read the whole body before it answers. With large
# buffers it then writes an answer in large pieces, as an engine does.
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests 1000000; default_type application/json;
  client_max_body_size 0; client_body_buffer_size 8m; proxy_max_temp_file_size 0;
  proxy_buffer_size 1m; proxy_buffers 4 1m; output_buffers 1 1m;
  upstream files { server unix:FOLDER/files.sock; keepalive 64; }
  server { listen 127.0.0.1:28010; listen 127.0.0.1:28011;
    location = /v1/models { return 200 []; } location / {
    proxy_pass http://files; proxy_http_version 1.1; proxy_method GET;
    proxy_pass_request_body off; proxy_set_header Content-Length "";
    proxy_set_header Connection ""; } }
  server { listen unix:FOLDER/files.sock; root FOLDER; try_files /reply =404; } }"""


def prose(size: int, words: str = 'the cache of a "model" holds each token.\n') -> str:
    return " ".join(random.choices(words.split(" "), k=size))[:size]


def chat(*contents: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text} for text in contents]}


@dataclass
class Case:
    name: str
    body: dict[str, object]
    path: str = "/v1/chat/completions"
    escaped: bool = False
    tls: bool = False
    http2: bool = False
    split: bool = False
    reply: dict[str, object] = field(default_factory=lambda: dict(REPLY))


def cases() -> list[Case]:
    small, large = chat(prose(1000)), chat(prose(60_000))
    chinese = chat(prose(21_000, "请求缓存 模型的回答"))
    url = "data:image/png;base64," + "iVBO" * 250_000
    image = chat([{"type": "image_url", "image_url": {"url": url}}])
    batch: dict[str, object] = {"prompt": [prose(250) for _ in range(256)]}
    ids: dict[str, object] = {"input_ids": random.choices(range(150_000), k=10_000)}
    return [
        Case("prose, 1 KB", small),
        Case("prose, 64 KB", large),
        Case("prose, 640 KB", chat(prose(600_000))),
        Case("prose, 6 MB", chat(prose(6_000_000))),
        Case("200 short messages", chat(*(prose(60) for _ in range(200)))),
        Case("Chinese", chinese),
        Case("Chinese as escapes", chinese, escaped=True),
        Case("escape-heavy code", chat(prose(48_000, '\n \t "k" \\d'))),
        Case("base64 image", image),
        Case("batch of 256", batch, "/v1/completions"),
        Case("10,000 token ids", ids, "/generate"),
        Case("vLLM NIXL, 1 KB", small, split=True),
        Case("TLS, 1 KB", small, tls=True),
        Case("TLS, 64 KB", large, tls=True),
        Case("HTTP/2, 1 KB", small, http2=True),
        Case("HTTP/2, 64 KB", large, http2=True),
        Case("an answer of 1 MB", small, reply={"data": [0.123456] * 100_000}),
    ]


def config(case: Case) -> str:
    roles = ("prefill", "decode") if case.split else ("regular", "regular")
    workers = ", ".join(
        f'{{ url = "http://127.0.0.1:{port}", role = "{role}", kv_tokens = 9000000 }}'
        for port, role in zip(WORKERS, roles, strict=True)
    )
    tls = 'tls = { cert = "cert.pem", key = "key.pem" }' * case.tls
    return f'{tls}\n[pools.main]\nengine = "vllm"\nworkers = [{workers}]'


def measure(binary: Path, folder: Path, case: Case) -> float:
    (folder / "reply").write_text(json.dumps(case.reply))
    (folder / "body").write_text(json.dumps(case.body, ensure_ascii=case.escaped))
    url = f"http{'s' * case.tls}://127.0.0.1:{LISTEN}{case.path}"
    load = ["taskset", "-c", "1", "h2load", "-c16", "-D2", "-d", "body", url]
    load += [] if case.http2 else ["--h1"]
    with (
        running(1, folder, "nginx", "-p", ".", "-c", "nginx.conf"),
        gateway(binary, folder, config(case)) as pid,
    ):
        cost = cpu_us_per_request(pid, folder, load)
    (folder / "files.sock").unlink()
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    random.seed(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "nginx.conf").write_text(NGINX.replace("FOLDER", name))
        certify = "openssl req -x509 -nodes -subj /CN=x -keyout key.pem -out cert.pem"
        subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
        for case in cases():
            cost = measure(binary, folder, case)
            size = (folder / "body").stat().st_size
            print(f"{case.name:22} {size:9} bytes {cost:8.0f} µs", flush=True)


if __name__ == "__main__":
    main()
