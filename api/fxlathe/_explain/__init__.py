"""`fxlathe.explain`: what the backend does with each layer of a model, and why."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxlathe._explain.blocks import Block
from fxlathe._explain.flops import FlopCounter
from fxlathe._explain.recording import RecordingBackend
from fxlathe._explain.report import Note, Report
from fxlathe.backends.dynamo.capture import checked_root, compiled_for_now
from fxlathe.backends.dynamo.entry import backend_options
from fxlathe.compression.modules import packed_weights, weight_names
from fxlathe.kernels import native
from fxlathe.kernels.torch_private import buffers_of, collected_graph_breaks


def explain(
    model: nn.Module, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Calls `model(*args, **kwargs)` once as `fxlathe.compile(model, **options)` would run it.

    The call runs without gradients, and the model is left as it was.
    """
    root, parsed = checked_root(model, "explain"), backend_options(options)
    parsed.check_overrides(weight_names(root))
    backend, flops = RecordingBackend(root, parsed), FlopCounter()
    compiled = compiled_for_now(root, backend, dynamic=False)
    with compiled, collected_graph_breaks() as breaks, _without_traces(root), flops:
        root(*args, **kwargs)
    return Report(
        model=type(root).__name__,
        options=parsed,
        instruction_set=native.isa(),
        layers=backend.layers(),
        graphs=backend.graphs,
        graph_breaks=[Note(*each) for each in dict.fromkeys(breaks)],
        not_fused=list(dict.fromkeys(backend.not_fused)),
        flops=flops.total,
        flops_on_kernels=flops.ours,
        block=max(backend.blocks, key=Block.linears, default=None),
        native_plans=backend.plans,
        torch_ops=dict(backend.torch_ops.most_common()),
    )


@contextlib.contextmanager
def _without_traces(model: nn.Module) -> Iterator[None]:
    """Puts back the random state, and buffers such as running statistics."""
    packed = {id(weight.data) for weight in packed_weights(model).values()}  # No call writes these.
    saved = [(b, b.clone()) for b in model.buffers() if id(b) not in packed and not b.is_meta]
    held = [(buffers, dict(buffers)) for buffers in map(buffers_of, model.modules())]
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for buffers, earlier in held:
            buffers.update(earlier)
        with torch.no_grad():
            for buffer, before in saved:
                if not torch.equal(buffer, before) and not buffer.is_inference():
                    buffer.resize_(before.shape).copy_(before)
