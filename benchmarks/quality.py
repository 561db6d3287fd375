"""KL divergence of compressed language models from the dense one, on several texts.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-135M-Instruct --text eval.txt:32 \\
        --calibration calibration.txt self --run bits=4.7 weights=int8 bits=4.7,smoothing=0

A run is a list of options of `compress`, of calibration's `CONSTANTS`, and perhaps its own
`calibration=FILE+self` or `calibration=none`; `gptq=False` rounds to nearest, and `dry_run=False`
leaves out the made-up tokens. Each prints one line of JSON. The protocol is that of `fxlathe eval`;
this only keeps the dense predictions and the sampled text between runs.

`gguf=FILE` scores the values in one of llama.cpp's files. They are multiplied in float32, or in
bfloat16 where the CPU has it. Both are finer than its own rounding of activations, and faster.
`dense` is the model as it is, for `--tasks`.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import torch
import torch.nn.functional as F
from quality_tasks import accuracy, read_tasks
from torch.overrides import TorchFunctionMode

import fxlathe
from fxlathe import _compress
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.checkpoints.quantised import gguf_models
from fxlathe.compression import compress
from fxlathe.compression.calibration import calibrate, moments, smoothing
from fxlathe.compression.calibration.arithmetic import QuickAttention
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.lazy import read_all
from fxlathe.compression.modules import bits_per_weight
from fxlathe.compression.text import read_calibration, read_chunks
from fxlathe.kernels.machine import quick_dtype

FIRST_CHUNKS = 4
CONSTANTS = {
    "smoothing": (smoothing, "POWER"),
    "damping": (moments, "DAMPING"),
    "scale_tries": (moments, "SCALE_TRIES"),
    "sampled_tokens": (calibrate, "SAMPLED_TOKENS"),
    "measured_tokens": (calibrate, "MEASURED_TOKENS"),
}


class OneDnnLinear(TorchFunctionMode):
    """In the weight's type. In float32 it is twice as fast as MKL on AMD's processors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and torch.backends.mkldnn.is_available():
            x, weight, bias = args
            y = torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")
            return y.to(x.dtype)
        return func(*args, **(kwargs or {}))


def cached(folder: Path, key: object, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        torch.save(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return torch.load(path, mmap=True)


def parse_run(text: str) -> dict[str, Any]:
    settings = dict(item.split("=", 1) for item in text.split(","))
    for key, value in settings.items():
        with contextlib.suppress(ValueError, SyntaxError):
            settings[key] = ast.literal_eval(value)
    return settings


def batches_of(sources: str, tokenizer: Any) -> list[Any] | None:
    return None if sources == "none" else read_calibration(sources.split("+"), tokenizer)


def decoded_gguf(path: Path) -> tuple[Any, dict]:
    model = gguf_models.build(path).eval()
    read_all(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.to(quick_dtype())
    stored = gguf.GGUFReader(path).tensors
    bits = 8 * sum(int(t.n_bytes) for t in stored) / sum(int(t.n_elements) for t in stored)
    return model, {"bits_per_weight": round(bits, 4)}


def compressed(arguments: argparse.Namespace, run: str, tokenizer: Any) -> tuple[Any, dict]:
    options = parse_run(run)
    if "load" in options:
        return load_model(options["load"], "auto"), {}
    calibration = batches_of(options.pop("calibration", "+".join(arguments.calibration)), tokenizer)
    folder, costs = options.pop("save", None), {}
    patches = [(*CONSTANTS[key], options.pop(key)) for key in CONSTANTS.keys() & options.keys()]
    if not options.pop("dry_run", True):
        patches.append((compress, "measure_profiles", lambda model: {}))
    if not options.pop("gptq", True):
        patches.append((moments, "Factor", lambda factor, order: None))
    write = _compress.sample_text

    def sample_text(model: Any, weights: Any, tokens: int, *rest: Any) -> torch.Tensor:
        def sample() -> torch.Tensor:
            text = write(model, weights, tokens, *rest)
            costs["sampling_cpu_seconds"] = round(time.process_time() - start)
            return text

        return cached(arguments.cache, (arguments.model, "sampled", tokens), sample)

    model, start = load_model(arguments.model, "auto"), time.process_time()
    with contextlib.ExitStack() as patched:
        for patch in (*patches, (_compress, "sample_text", sample_text)):
            patched.enter_context(mock.patch.object(*patch))
        fxlathe.compress(model, calibration, **options)
    costs["cpu_seconds"] = round(time.process_time() - start)
    costs["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
    if folder:
        fxlathe.save(model, folder)
        tokenizer.save_pretrained(folder)
    return model, costs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--text", nargs="+", default=[], metavar="FILE:CHUNKS")
    parser.add_argument("--calibration", nargs="+", default=["self"], metavar="FILE")
    parser.add_argument("--run", nargs="+", required=True, help="also save=FOLDER, or load=FOLDER")
    parser.add_argument("--tasks", type=Path, metavar="CORPORA", help="see quality_tasks.py")
    parser.add_argument("--cache", type=Path, default=Path("build/quality"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    tokenizer = load_tokenizer(arguments.model)
    texts = [spec.rpartition(":")[::2] for spec in arguments.text]
    tasks = read_tasks(arguments.tasks) if arguments.tasks else {}
    dense = functools.cache(lambda: load_model(arguments.model))

    def expected(chunk: torch.Tensor) -> torch.Tensor:
        def predict() -> torch.Tensor:
            model = dense()
            with OneDnnLinear():
                return predictions(model, chunk)

        return cached(arguments.cache, (arguments.model, chunk.tolist()), predict)

    for run in arguments.run:
        products: Callable[[], contextlib.AbstractContextManager] = OneDnnLinear
        if run == "dense":
            model, figures = dense(), {}
        elif run.startswith("gguf="):
            model, figures = decoded_gguf(Path(run.removeprefix("gguf=")))
        else:
            model, costs = compressed(arguments, run, tokenizer)
            figures = {"bits_per_weight": round(bits_per_weight(model), 4), **costs}
            model, products = model.float(), contextlib.nullcontext
        for name, task in tasks.items():
            with QuickAttention(), products():
                figures[name] = round(accuracy(model, tokenizer, task), 4)
        for path, count in texts:
            chunks = read_chunks(path, tokenizer, int(count))
            references = [expected(chunk) for chunk in chunks]
            with QuickAttention(), products():
                actual = [predictions(model, chunk) for chunk in chunks]
            scored = list(zip(chunks, references, actual, strict=True))
            for first in sorted({min(FIRST_CHUNKS, len(chunks)), len(chunks)}):
                found = dataclasses.asdict(divergence(scored[:first]))
                figures[f"{Path(path).name}:{first}"] = {k: round(v, 5) for k, v in found.items()}
        dense.cache_clear()
        print(json.dumps({"run": run, **figures}), flush=True)


if __name__ == "__main__":
    main()
