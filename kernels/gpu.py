"""Launches the Triton kernels, each only after it has matched its aten definition on this GPU."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels.memory import distinct_bytes
from fxlathe.kernels.torch_private import address_of, tree_leaves

ALIGNMENT = 16
"""Triton compiles a kernel anew for each address and number that is a multiple of this, or not."""
LONGEST_SPAN = 16384
"""The most floats of a row that one program holds."""

Trial = Callable[[torch.Generator], tuple[Sequence[Tensor], Sequence[Tensor], float]]
"""Runs a kernel on made-up operands. It gives the results, the definition's on the CPU, and the
share of the largest value by which they may differ, besides the rounding of their type."""

_verdicts: dict[Hashable, bool] = {}
_lock, _thread = threading.RLock(), threading.local()
CAPTURING = threading.RLock()


class Constants:
    """A frozen dataclass, for whose values a kernel is compiled."""


class Address:
    """A tensor's own `data_ptr` counts as a write, so its checksum would be taken again."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def data_ptr(self) -> int:
        return address_of(self.tensor)


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    if device.type in ("cpu", "meta"):
        return "it is not a GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it is not one of NVIDIA's"
    return "it is older than Ampere" if torch.cuda.get_device_capability(device) < (8, 0) else None


def has_kernels(device: torch.device) -> bool:
    return why_no_kernels(device) is None


def runtime(device: torch.device) -> Any:
    """`torch.cuda`."""
    return torch.get_device_module(device)


def checked_device(given: torch.device | str | int) -> torch.device:
    """The device that a user names, if this machine has it."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"{given!r} is not a device. Name one such as 'cpu' or 'cuda:0'."
        ) from error
    if device.type == "cpu":
        return device
    module: Any = getattr(torch, device.type, None)
    count = (
        module.device_count() if hasattr(module, "device_count") and module.is_available() else 0
    )
    if (device.index or 0) >= count:
        raise ValueError(
            f"there is no device {device}: torch {torch.__version__} finds {count} of that kind. "
            "Check that this build of torch and the driver support it, or use the CPU."
        )
    return torch.empty(0, device=device).device


@contextlib.contextmanager
def naming_lack_of_memory(device: torch.device, what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise
        free, total = (each / 1e9 for each in runtime(device).mem_get_info(device))
        raise torch.OutOfMemoryError(
            f"{device} has no room for {what}: {free:.1f} of its {total:.1f} GB are free. {advice}"
        ) from error


def move(model: torch.nn.Module, device: torch.device) -> None:
    what = f"the model's {distinct_bytes([*model.parameters(), *model.buffers()]) / 1e9:.1f} GB"
    with naming_lack_of_memory(device, what, "Use fewer bits, a mesh of GPUs, or the CPU."):
        model.to(device)


def may_wait(device: torch.device) -> bool:
    """Whether the host may read a result, which it cannot while a CUDA graph is captured."""
    return not runtime(device).is_current_stream_capturing()


@functools.cache
def _kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"fxlathe.kernels.triton.{module}"), function)


def launch(
    name: str, device: torch.device, grid: tuple[int, ...], *args: Any, **named: Any
) -> None:
    """Runs a function of `kernels/triton`, such as "rows.norm". Nothing is checked."""
    from fxlathe.kernels.triton import constants

    def given(x: Any) -> Any:
        if isinstance(x, Tensor):
            return Address(x)
        if isinstance(x, tuple):
            return tuple(map(given, x))
        return constants(x) if isinstance(x, Constants) else x

    with runtime(device).device(device):  # Triton takes the current one, whatever the tensors'.
        _kernel(name)[grid](*given(args), **{key: given(x) for key, x in named.items()})


@functools.cache  # For good: a CUDA graph may hold its address.
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made on another thread, or Inductor would find it among the temporaries of a CUDA graph."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tensor, values, dtype=dtype, device=device).result()


def span_for(width: int, most: int = LONGEST_SPAN) -> int:
    """The power of two that holds `width` elements, up to `most`."""
    return min(1 << max(width - 1, 0).bit_length(), most)


def warps_for(span: int) -> int:
    return min(max(span // 512, 1), 32)


def dense(x: Any) -> Any:
    """A tensor, or None, as a kernel that takes no strides reads it."""
    if x is None or (x.is_contiguous() and not address_of(x) % ALIGNMENT):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor and its first three strides of four, which are 0 where it is broadcast."""
    if x is None:
        return None
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x, *[0, 0, 0, 0, *strides][-4:-1]


def form_of(operands: Any) -> tuple[Any, ...]:
    """What Triton compiles a kernel for, of a nest of tensors and numbers."""

    def form(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.dtype, address_of(x) % ALIGNMENT == 0
        return (x == 1, x % ALIGNMENT == 0, x < 2**31) if type(x) is int else x

    return tuple(map(form, tree_leaves(operands)))


def made_up(like: Any, random: torch.Generator, shape: Sequence[int] | None = None) -> Any:
    """Random values in a tensor's type and strides, and in its shape or a smaller one."""
    if like is None:
        return None
    shape = (
        like.shape if shape is None else [*map(min, shape[len(shape) - like.dim() :], like.shape)]
    )
    distinct = [size if stride else 1 for size, stride in zip(shape, like.stride(), strict=True)]
    first = address_of(like) % ALIGNMENT // like.itemsize
    last = first + sum((n - 1) * step for n, step in zip(distinct, like.stride(), strict=True))
    x = like.new_empty(last + 1).as_strided(distinct, like.stride(), first)
    values = torch.randn(distinct, generator=random, dtype=torch.float32, device="cpu")
    values = values > -0.5 if x.dtype == torch.bool else values
    x.copy_(values.mul(40).clamp(-127, 127) if x.dtype == torch.int8 else values)
    return x.expand(shape)


def made_up_dense(like: Tensor | None, random: torch.Generator, *shape: int) -> Any:
    """Random values in a tensor's type, contiguous and in any shape."""
    return None if like is None else made_up(like.new_empty(shape), random)


def on_host(x: Any) -> Any:
    """For a definition, which then computes in float64."""
    if isinstance(x, list | tuple):
        return [*map(on_host, x)]
    if not isinstance(x, Tensor):
        return x
    return x.cpu().double() if x.is_floating_point() else x.cpu()


def passes(name: str, device: torch.device, variant: Hashable, trial: Trial) -> bool:
    """Whether a kernel may run. `variant` is all that Triton compiles it for."""
    key = name, device, variant
    if (verdict := _verdicts.get(key)) is None:
        if not may_wait(device):
            raise RuntimeError(
                f"fxlathe's {name} kernel checks itself on first use, which a CUDA graph cannot "
                "capture. Run the same call once before the capture."
            )
        with _lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            fault = None if key in _verdicts else _fault_in(trial)
            verdict = _verdicts.setdefault(key, fault is None)
        if fault is not None:
            warnings.warn(
                f"fxlathe's {name} kernel {fault} on {device}, so plain torch runs in its place, "
                f"slowly. Please report this, with its variant: {variant}.",
                stacklevel=2,
            )
    if not verdict:
        _thread.fallbacks = fallbacks() + 1
    return verdict


def fallbacks() -> int:
    """How often a definition has run in a kernel's place, on this thread."""
    return int(vars(_thread).get("fallbacks", 0))


def drawing(scores: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For a draw from a GPU's default generator, which belongs to a capture while one lasts."""
    return contextlib.nullcontext() if scores.is_cpu else CAPTURING


def _fault_in(trial: Trial) -> str | None:
    try:
        results, expected, slack = trial(torch.Generator().manual_seed(0))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler raises all kinds.
        return f"does not run ({type(error).__name__}: {str(error).strip()[-300:]})"
    for result, right in zip(results, expected, strict=True):
        rounding = torch.finfo(result.dtype).eps if result.is_floating_point() else 0
        bound = rounding * right.abs() + slack * right.abs().max()
        if not ((result.cpu().double() - right).abs() <= bound).all():
            return "gives other results than its definition"
    return None
