"""fxlathe compresses any PyTorch model and runs it on its own SIMD kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from fxlathe import _pretrained

if TYPE_CHECKING:
    from fxlathe._compare import compare as compare
    from fxlathe._compile import compile as compile
    from fxlathe._compile import refresh as refresh
    from fxlathe._compress import compress as compress
    from fxlathe._explain import explain as explain
    from fxlathe._load import load as load
    from fxlathe._load import load_tokenizer as load_tokenizer
    from fxlathe._pretrained.quantizer import Config as Config
    from fxlathe._trace import trace as trace
    from fxlathe.checkpoints.writing import save as save
    from fxlathe.generation.entry import generate as generate
    from fxlathe.generation.entry import stream as stream
    from fxlathe.generation.sequence import KVCache as KVCache
    from fxlathe.generation.text_stream import stream_text as stream_text
    from fxlathe.nn._hadamard import hadamard_transform as hadamard_transform

# Names load on first use, so that the command line answers `--help` without importing torch.
_HOMES: dict[str, str] = {
    "compile": "fxlathe._compile",
    "refresh": "fxlathe._compile",
    "explain": "fxlathe._explain",
    "hadamard_transform": "fxlathe.nn._hadamard",
    "generate": "fxlathe.generation.entry",
    "stream": "fxlathe.generation.entry",
    "stream_text": "fxlathe.generation.text_stream",
    "KVCache": "fxlathe.generation.sequence",
    "trace": "fxlathe._trace",
    "compress": "fxlathe._compress",
    "compare": "fxlathe._compare",
    "save": "fxlathe.checkpoints.writing",
    "load": "fxlathe._load",
    "load_tokenizer": "fxlathe._load",
}
_SUBMODULES = ("compression", "nn", "passes", "sharding_prop")
__all__ = sorted(_HOMES)  # Without Config, which needs transformers.
_HOMES["Config"] = "fxlathe._pretrained.quantizer"

_pretrained.register()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"fxlathe.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fxlathe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_HOMES, *_SUBMODULES})
