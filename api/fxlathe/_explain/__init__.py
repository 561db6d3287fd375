"""`fxlathe.explain`: what the backend does with each layer of a model, and why."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxlathe._explain.decoding import route_of
from fxlathe._explain.flops import FlopCounter
from fxlathe._explain.recording import RecordingBackend
from fxlathe._explain.report import Note, Report
from fxlathe.backends.dynamo.capture import checked_root, compile_in_place
from fxlathe.backends.dynamo.entry import backend_options
from fxlathe.backends.loops import pack_loops
from fxlathe.compression.grouping import drop_loops
from fxlathe.compression.modules import packed_weights
from fxlathe.generation.probe import device_of
from fxlathe.kernels import native
from fxlathe.kernels.torch_private import COMPILED_CALL, buffers_of, collected_graph_breaks


def explain(
    model: nn.Module, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Calls `model(*args, **kwargs)` once as `fxlathe.compile(model, **options)` would run it.

    The call runs without gradients, and the model is left as it was.
    """
    root = checked_root(model, "explain")
    runs_on = native.isa() if (device := device_of(root)).type in ("cpu", "meta") else str(device)
    report = Report(type(root).__name__, backend_options(options, root), runs_on)
    backend, flops = RecordingBackend(root, report), FlopCounter()  # type: ignore[no-untyped-call]
    with _borrowed(root), torch.inference_mode(False), torch.no_grad():
        if report.options.compresses or packed_weights(root):
            drop_loops(root)
        compile_in_place(root, backend, dynamic=False)
        pack_loops(root, lambda _: report.options)
        with torch.random.fork_rng(devices=[]), collected_graph_breaks() as breaks, flops:
            root(*args, **kwargs)
    report.layers = backend.layers()
    report.graph_breaks = [Note(*each) for each in dict.fromkeys(breaks)]
    report.flops, report.flop_share = flops.total, flops.ours / max(flops.total, 1)
    if report.options.mesh is None:
        report.generation = route_of(root, args, kwargs)
    return report


@contextlib.contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Takes off any compilation, and puts it back with the buffers, such as running statistics."""
    packed = {id(weight.data) for weight in packed_weights(model).values()}  # No call writes these.
    saved = [(b, b.clone()) for b in model.buffers() if id(b) not in packed and not b.is_meta]
    held = [(m, vars(m).pop(COMPILED_CALL, None), dict(buffers_of(m))) for m in model.modules()]
    configs = [(m, vars(m)["config"]) for m in model.modules() if "config" in vars(m)]
    try:
        yield
    finally:
        for module, config in configs:
            vars(module)["config"] = config
        for module, compiled, buffers in held:
            setattr(module, COMPILED_CALL, compiled)
            buffers_of(module).update(buffers)
        with torch.no_grad():
            for buffer, before in saved:
                if not torch.equal(buffer, before) and not buffer.is_inference():
                    buffer.resize_(before.shape).copy_(before)
