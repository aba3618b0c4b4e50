import importlib
import sys
from unittest.mock import MagicMock

# SGLang imports Triton to declare GPU kernels, which parsing a request never runs.
# torch and vLLM load first: they cope with a missing Triton, but not with a mock.
importlib.import_module("torch._dynamo")
importlib.import_module("vllm.entrypoints.anthropic.protocol")
importlib.import_module("vllm.entrypoints.openai.responses.protocol")
sys.modules["triton"] = MagicMock()
sys.modules["triton.language"] = MagicMock()
