"""The GPU's kernels. Only this package imports Triton, and only `kernels/gpu.py` imports it."""

import functools
from typing import Any

import torch

import triton.language as tl


def _constant(value: Any) -> tl.constexpr:
    is_type = isinstance(value, torch.dtype)
    return tl.constexpr(getattr(tl, str(value).removeprefix("torch.")) if is_type else value)


class _Constants:
    def __init__(self, record: Any) -> None:
        vars(self).update({name: _constant(value) for name, value in vars(record).items()})
        self._text = repr(record)

    def __repr__(self) -> str:
        return self._text  # Triton's cache on disk goes by this.


@functools.cache
def constants(record: Any) -> _Constants:
    """A frozen dataclass as a kernel reads it: Triton takes only wrapped fields for constants."""
    return _Constants(record)
