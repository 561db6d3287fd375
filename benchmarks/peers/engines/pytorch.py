"""Prepares a Hugging Face model for each engine that runs inside PyTorch."""

from pathlib import Path
from typing import Any

import torch


def prepare(name: str, source: str, threads: int, model_class: Any) -> Any:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if name.startswith("fxlathe"):
        return _ours(name, source, model_class)
    dtype = torch.bfloat16 if name.endswith("-bf16") else torch.float32
    model = model_class.from_pretrained(source, dtype=dtype).eval()
    if name == "torchao":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    if name == "dynamo":
        model.compile(backend="eager")
    elif not name.startswith("eager"):
        from torch._inductor import config

        config.freezing = True
        model.compile()
    return model


def _ours(name: str, source: str, model_class: Any) -> Any:
    import fxlathe
    from fxlathe.checkpoints.manifest import is_checkpoint

    if is_checkpoint(Path(source)):
        model = fxlathe.load(source)
    else:
        model = fxlathe.compress(model_class.from_pretrained(source).eval(), weights="int8")
    return fxlathe.compile(model) if name == "fxlathe-compiled" else model
