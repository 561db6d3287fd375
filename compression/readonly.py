"""Stands in for memory that a compressed weight no longer has, and refuses every write to it."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fxlathe.kernels.torch_private import (
    never_compiled,
    new_wrapper,
    shares_memory,
    tree_map_only,
    without_torch_function,
    written_by,
)
from fxlathe.passes.unpacked import unchangeable

_NEED_STORAGE = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__reduce_ex__)
SET_DATA = inspect.getattr_static(Tensor, "data").__set__


class ReadOnly(Tensor):
    """An unpacked part of a weight. Its views are read-only too, and other results are plain."""

    weight_name: str
    _unpacked: Tensor

    @staticmethod
    def __new__(cls, name: str, values: Tensor) -> "ReadOnly":
        strides = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        wrapper: ReadOnly = cls.blank(name, values.shape, values.dtype, values.device, **strides)
        wrapper._unpacked = values
        return wrapper

    @classmethod
    def blank(
        cls, name: str, shape: Any, dtype: torch.dtype, device: torch.device, **strides: Any
    ) -> Self:
        # Views of a tensor made outside inference mode may not be inference tensors.
        with torch.inference_mode(False):
            new: Self = new_wrapper(cls, shape, dtype=dtype, device=device, **strides)
        new.weight_name = name
        return new

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values())

    def __format__(self, spec: str) -> str:
        """torch formats only a plain tensor of one element as a number."""
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def values(self) -> Tensor:
        return self._unpacked

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.__setitem__, SET_DATA) and isinstance(args[0], ReadOnly):
            raise unchangeable("an assignment", args[0].weight_name)
        if func is Tensor.__deepcopy__ and type(args[0]) is ReadOnly:
            return args[0].values().clone()
        if func is Tensor.__dlpack__:
            raise BufferError(f"{args[0].weight_name} is compressed. Export a clone() of it.")
        if func in _NEED_STORAGE:
            result = func(args[0].values(), *args[1:], **(kwargs or {}))
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            return result
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for value in written_by(func, args, kwargs):
            if isinstance(value, ReadOnly):
                raise unchangeable(func, value.weight_name)
        # Inference mode delivers composite ops, such as matmul, whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        plain, kwargs = tree_map_only(ReadOnly, lambda each: each.values(), (args, kwargs))

        def guarded(result: Tensor) -> Tensor:
            is_view = shares_memory(result, plain[0])
            return ReadOnly(args[0].weight_name, result) if is_view else result

        result = func(*plain, **kwargs)
        views_first = args and isinstance(args[0], ReadOnly)
        return tree_map_only(Tensor, guarded, result) if views_first else result


# After a graph break, Dynamo would take each of these calls for a function to compile.
never_compiled(ReadOnly.__torch_function__)
never_compiled(ReadOnly.__torch_dispatch__)
