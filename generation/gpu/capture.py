"""Captures a function as a CUDA graph, once a trial has shown that the host has no part in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxlathe.generation.sources import no_collections
from fxlathe.kernels import gpu
from fxlathe.kernels.library import DEFINITIONS, ON_GPU
from fxlathe.kernels.torch_private import TorchDispatchMode, tree_leaves
from fxlathe.passes.fusion.nodes import require

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class _WithoutTheHost(TorchDispatchMode):
    """It comes first, since a failed capture can leave torch's streams and generators unusable."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # To see the ops inside these.
            if op in DEFINITIONS and op not in ON_GPU:
                return DEFINITIONS[op](*args, **kwargs)
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if name in _INDEXING:
            waits = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            waits = bool(
                {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}
            )
        # A number on the host is passed by value, except to a copy or as an index.
        by_value = torch.Tag.pointwise in op.tags or name in (
            "fill_",
            "masked_fill",
            "masked_fill_",
        )
        on_host = [x for x in tensors if x.is_cpu]
        crosses = name == "lift_fresh" or any(x.dim() or not by_value for x in on_host)
        require(
            len(on_host) == len(tensors) or not (waits or crosses), f"its {name} needs the host"
        )
        return result


class Captured:
    def __init__(self, run: Callable[[], Tensor], device: torch.device, pool: Any) -> None:
        """Runs `run` a few times, so that has to be harmless. May raise `Declined`."""
        cuda = self._cuda = gpu.runtime(device)
        self._device, self._graph, stream = device, cuda.CUDAGraph(), _stream_of(device)
        caller = cuda.current_stream(device)
        try:
            # A collection might free another graph, which no capture allows.
            with gpu.CAPTURING, no_collections(), cuda.device(device), cuda.stream(stream):
                stream.wait_stream(caller)
                before = gpu.fallbacks()
                run()  # Compiles the kernels, and lets libraries set this stream up.
                require(gpu.fallbacks() == before, "a kernel has failed its trial")
                with _WithoutTheHost():  # type: ignore[no-untyped-call]
                    run()
                self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    self._result = run()
                finally:
                    self._graph.capture_end()
        finally:
            caller.wait_stream(stream)

    def __call__(self) -> Tensor:
        """A copy, since the graphs of a pool share their memory."""
        with self._cuda.device(self._device):
            self._graph.replay()
        return self._result.clone()


@functools.cache
def _stream_of(device: torch.device) -> Any:
    """A pool's memory goes back only to the stream that it came from."""
    return gpu.runtime(device).Stream(device)
