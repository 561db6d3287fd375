"""Traces one block of an encoder, for all the sizes that its code treats alike."""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxlathe.backends import pipeline
from fxlathe.backends.parameters import Treatment
from fxlathe.backends.plan.planner import plan
from fxlathe.compression.options import Options
from fxlathe.generation import fingerprint, probe
from fxlathe.generation.block_plan import BlockPlan, Call, tensors_in, with_tensors
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.sources import Recorder
from fxlathe.generation.symbols import Symbols
from fxlathe.generation.tracer import trace
from fxlathe.kernels.torch_private import as_if_compiling, compile_lock
from fxlathe.passes.program import Program

_READS_VALUES = "what it computes depends on the values of a tensor"


class _NoReads(TorchFunctionMode):
    """Stops a block that reads a tensor's values, before anything is traced."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy):
            raise UntraceableError(_READS_VALUES)
        return function(*args, **(kwargs or {}))


class _Watch(probe.Writes):
    """And one that reads them through an op, as `item`, `nonzero` and an index of bools do."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sized = torch.Tag.dynamic_output_shape in op.tags
        if op is torch.ops.aten.index.Tensor:
            sized = any(x.dtype == torch.bool for x in tensors_in(args[1]))
        if sized or torch.Tag.data_dependent_output in op.tags:
            raise UntraceableError(_READS_VALUES)
        return super().__torch_dispatch__(op, types, args, kwargs)


class _BlockModule(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, functools.partial(with_tensors, call)

    def forward(self, tensors: list[Tensor]) -> Any:
        args, kwargs = self.call(tensors)
        return self.model.forward(*args, **kwargs)


def _same(ours: Any, theirs: Any) -> bool:
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=True)
    return all(torch.allclose(x, y, rtol=0, atol=0, equal_nan=True) for x, y in pairs)


def _graph(
    step: _BlockModule, inputs: list[Tensor], recorder: Recorder
) -> tuple[fx.GraphModule, bool]:
    """The graph, and whether the block gives one tensor and not a tuple."""
    before, writes = fingerprint.describe(step.model), _Watch(step.model)
    copies = [x.clone() for x in inputs]
    with as_if_compiling(), writes, _NoReads(), recorder.recording():
        expected = step(copies)
    if not _same(copies, inputs):
        raise UntraceableError("it writes to its inputs")
    if writes.to_buffers or fingerprint.describe(step.model) != before:
        raise UntraceableError("it keeps state that a trace does not capture")
    results = expected if type(expected) is tuple else [expected]
    if not all(x is None or isinstance(x, Tensor) for x in results):
        raise UntraceableError("it gives more than a tensor or a tuple of them")
    sizes = [
        {axis: f"size_{at}_{axis}" for axis, size in enumerate(x.shape) if size > 1}
        for at, x in enumerate(inputs)
    ]
    gm = trace(step, (inputs,), sizes, Symbols())
    if not _same(gm.forward(*inputs), expected):
        raise UntraceableError("its trace computes something else")
    return gm, isinstance(expected, Tensor)


def _sizes(placeholders: list[fx.Node], inputs: list[Tensor]) -> list[int | str]:
    """A size that the trace has assumed anything of is kept to what it was."""
    traced = [size for node in placeholders for size in node.meta["val"].shape]
    free: dict[int, str] = {}
    for at, size in enumerate(traced):
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            known = size.node.shape_env
            assumed = (known.simplify(guard.expr).free_symbols for guard in known.guards)
            if not any(size.node.expr in symbols for symbols in assumed):
                free[at] = str(size)
    # A size that follows from another ties that one down too.
    derived = (x.node.expr for x in traced if isinstance(x, torch.SymInt))
    tied = {str(name) for each in derived if not each.is_Symbol for name in each.free_symbols}
    given = enumerate(size for x in inputs for size in x.shape)
    return [free[at] if at in free and free[at] not in tied else size for at, size in given]


def trace_block(
    block: nn.Module, call: Call, options: Options, treatments: dict[str, Treatment]
) -> BlockPlan:
    """`block` is a twin. If it cannot be traced, the plan says why."""
    step, recorder = _BlockModule(block, call), Recorder()
    # A trace changes what Dynamo would see of torch and builtins.
    with compile_lock(), torch.inference_mode(False), torch.no_grad():
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors_in(call)]
        try:
            with probe.no_draws_if_refused():
                gm, single = _graph(step, inputs, recorder)
            lowered = pipeline.lower(gm, options, treatments, recompile=False)
            planned = plan(lowered.graph)
            results: Any = planned.graph.output_node().args[0]
            sizes = _sizes(planned.graph.find_nodes(op="placeholder")[: len(inputs)], inputs)
            facts = {"sources": recorder.sources(block), "sizes": sizes}
            return BlockPlan.of(
                planned, results[0] if single else tuple(results), lowered, step, **facts
            )
        except Exception as error:  # Model code and fake tensors raise all kinds.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            return BlockPlan(Program((), (), None), [], [], {}, recorder.sources(block), [], cause)
