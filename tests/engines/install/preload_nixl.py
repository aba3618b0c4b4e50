"""Binds NIXL's libraries first: its protobuf crashes on the one that torch exports."""

import ctypes
import os
from pathlib import Path

if os.environ.get("PRELOAD_NIXL"):
    (bindings,) = Path(__file__).parent.glob("nixl_cu12/_bindings*.so")
    ctypes.CDLL(str(bindings), os.RTLD_NOW | os.RTLD_LOCAL)
