"""`fxlathe.explain`: what the backend does with each layer of a model, and why."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxlathe._explain.facts import GraphBreak
from fxlathe._explain.flops import FlopCounter
from fxlathe._explain.recording import Survey
from fxlathe._explain.report import Report
from fxlathe.backends.dynamo.capture import checked_root, compiled_for_now
from fxlathe.backends.dynamo.entry import backend_options
from fxlathe.backends.parameters import Roots
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels import native, torch_private


def explain(
    model: nn.Module, /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Calls `model(*args, **kwargs)` once as `fxlathe.compile(model, **options)` would run it.

    The call runs without gradients, and the model is left as it was.
    """
    root, parsed = checked_root(model, "explain"), backend_options(options)
    parsed.check_overrides(Roots([root]).all_names())
    survey, flops = Survey(root, parsed), FlopCounter()
    log = torch_private.graph_break_log()
    known = len(log)
    with compiled_for_now(root, survey.backend, dynamic=False), _without_traces(root), flops:
        root(*args, **kwargs)
    return Report(
        model=type(root).__name__,
        options=parsed,
        instruction_set=native.isa(),
        layers=survey.layers(),
        graphs=survey.graphs,
        graph_breaks=list(dict.fromkeys(map(_graph_break, log[known:]))),
        flops=flops.total,
        flops_on_kernels=flops.ours,
        block=survey.block,
        native_plans=survey.plans,
        torch_ops=dict(survey.torch_ops.most_common()),
    )


@contextlib.contextmanager
def _without_traces(model: nn.Module) -> Iterator[None]:
    """Puts back the random state, and buffers such as running statistics."""
    packed = {id(weight.data) for weight in packed_weights(model).values()}  # No call writes these.
    saved = [(b, b.clone()) for b in model.buffers() if id(b) not in packed and not b.is_meta]
    held = [(module._buffers, dict(module._buffers)) for module in model.modules()]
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


def _graph_break(entry: Any) -> GraphBreak:
    frame = entry.user_stack[-1] if entry.user_stack else None
    where = f"{frame.filename}:{frame.lineno}" if frame else "unknown"
    return GraphBreak(where, str(entry.reason).strip().partition("\n")[0])
