"""vLLM's own benchmark runs through the gateway, before one SGLang worker."""

import json
import os
import subprocess

import pytest

from engines import MODEL, VARIABLES, flags, sglang, started
from pools import TRAINERS, pool

PROMPTS = 3


@pytest.fixture(scope="module")
def engines():
    with started([sglang()]) as engines:
        yield engines


@pytest.fixture
def config(engines):
    return pool(engines, TRAINERS)


def run(venv, command, gateway, options):
    options |= {
        "base-url": gateway.url,
        "num-prompts": PROMPTS,
        "random-input-len": 32,
        "random-output-len": 4,
    }
    words = [f"{os.environ[venv]}/bin/python", "-m", *command, *flags(options)]
    variables = os.environ | VARIABLES | {"VLLM_TARGET_DEVICE": "cpu"}
    subprocess.run(words, env=variables, check=True)


def test_vllms_benchmark_completes(gateway, tmp_path):
    result = tmp_path / "result.json"
    options = {
        "model": MODEL,
        "tokenizer": os.environ["MODEL_DIR"],
        "dataset-name": "random",
        "save-result": True,
        "result-filename": str(result),
    }

    run("VENV_VLLM", ["vllm.entrypoints.cli.main", "bench", "serve"], gateway, options)

    assert json.loads(result.read_text())["completed"] == PROMPTS
