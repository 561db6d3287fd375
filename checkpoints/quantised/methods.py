"""Picks the reader for a quantised Hugging Face folder, and gives it each module's tensors."""

import functools
import re
from typing import Any

from torch import Tensor

from fxlathe.checkpoints.quantised.bnb import read_bitsandbytes
from fxlathe.checkpoints.quantised.floats import FP8_TYPES, read_fp8, read_mxfp4
from fxlathe.checkpoints.quantised.gptq import (
    fold_activation_scales,
    gptq_format,
    read_awq,
    read_gptq,
)
from fxlathe.checkpoints.quantised.layers import Layer, Reader, Settings
from fxlathe.checkpoints.quantised.schemes import read_compressed_tensors
from fxlathe.checkpoints.safetensors_file import StoredTensor

# Scales of activations and of the cache, which fxlathe rounds in its own way or not at all.
_UNUSED = re.compile(
    r"(\w+_)?(input|output|activation|q|k|v|kv)_(scale|global_scale|scale_ub|zero_point)"
)


_READERS: dict[str, Reader] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fp8,
    "mxfp4": read_mxfp4,
    "bitsandbytes": read_bitsandbytes,
}


def _unsupported(method: str, settings: Settings) -> str | None:
    """A variant whose tensors have the usual names and another meaning."""
    if method == "gptq" and gptq_format(settings) not in ("gptq", "gptq_v2"):
        return f"the format {gptq_format(settings)}"
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if method == "awq" and (version, settings.get("bits", settings.get("w_bit", 4))) != ("gemm", 4):
        return f"the version {version}, or other than 4 bits"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse storage"
    extras = ("transform_config", "rotation", "adapter", "is_marlin_format")
    return next((f"a {name}" for name in extras if settings.get(name)), None)


def reader_for(settings: Settings) -> Reader:
    method = str(settings.get("quant_method", "gptq" if "desc_act" in settings else None)).lower()
    if method == "auto-round":  # It writes the tensors of another method.
        packing = str(settings.get("packing_format") or settings.get("backend"))
        method = {"auto_gptq": "gptq", "auto_awq": "awq"}.get(packing.rpartition(":")[2], method)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _READERS:
        raise ValueError(
            f"its quant_method is {method!r}, and fxlathe reads {', '.join(_READERS)} and GGUF. "
            "Start from one of those, or from the model's f32, bf16 or f16 weights"
        )
    if variant := _unsupported(method, settings):
        raise ValueError(f"it is {method} with {variant}. Start from a plain {method} model")
    return _READERS[method]


def decoded(
    reader: Reader, stored: dict[str, StoredTensor], settings: Settings, model: Any
) -> dict[str, Tensor]:
    """The quantised weights, under their dense names. Their parts leave `stored`."""
    by_module: dict[str, dict[str, StoredTensor]] = {}
    own = model.state_dict().keys()
    for name in list(stored):
        owner, dot, rest = name.partition(".weight.")  # bitsandbytes' state lies under the weight.
        owner, _, local = (owner, "", f"weight.{rest}") if dot else name.rpartition(".")
        tensor = stored.pop(name)
        if name in own or not _UNUSED.fullmatch(local):
            by_module.setdefault(owner, {})[local] = tensor
    modules, weights = dict(model.named_modules()), dict[str, Tensor]()
    for owner, tensors in by_module.items():
        module = modules.get(owner) or modules.get(f"{model.base_model_prefix}.{owner}")
        named = functools.partial("{}{}{}".format, owner, "." if owner else "")
        try:
            read = reader(Layer(owner, tensors, settings, module))
        except (ValueError, LookupError, RuntimeError, TypeError, AssertionError) as error:
            cause = " ".join(str(error).split())[:200]
            lead = "" if type(error) is ValueError else "its tensors or settings are wrong: "
            raise ValueError(f"{owner}: {lead}{cause}") from None
        weights |= {named(local): weight for local, weight in read.items()}
        stored |= {named(local): tensor for local, tensor in tensors.items()}
    if unscaled := [name for name, each in stored.items() if each.dtype in FP8_TYPES]:
        raise ValueError(f"{unscaled[0]} is FP8, and has no scale that fxlathe knows")
    if reader is read_awq:
        fold_activation_scales(stored, weights)
    return weights
