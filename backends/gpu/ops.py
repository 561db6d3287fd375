"""The fused ops as a GPU runs them. Unlike a plan's steps, each makes its own results.

Only `lowering` makes them, of nodes that it has checked, so they check nothing themselves.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats import gpu_products
from fxlathe.formats.experts import packed_experts, spread
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels import gpu, gpu_cache, gpu_rows
from fxlathe.kernels.attention import attention, on_gpu
from fxlathe.kernels.library import DEFINITIONS, Op

DIRECT: dict[Op, Op] = {}
"""Each op's function. It spares the dispatcher, and those of a cache also take `Scattered` ones."""

aten = torch.ops.aten

_MANY_QUERIES = 64
_library = torch.library.Library("fxlathe_gpu", "FRAGMENT")


def _op(schema: str, fake: Op) -> Callable[[Op], Any]:
    def define(run: Op) -> Any:
        name = _library.define(run.__name__ + schema)
        _library.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fxlathe_gpu, name).default
        torch.library.register_fake(op, fake, lib=_library)
        DIRECT[op] = run
        return op

    return define


def _layers(x: Tensor, data: Any, biases: Any, layouts: Any, *rest: Any) -> gpu_products.Layers:
    return gpu_products.Layers(x, data, biases, [*map(Layout.parse, layouts)], *rest)


@_op(
    "(Tensor x, Tensor[] data, Tensor?[] biases, str[] layouts, ScalarType dtype, str? norm, "
    "Tensor? weight, Tensor? bias, float eps, str? activation, bool gate, "
    "Tensor? residual) -> Tensor[]",
    lambda *args: _layers(*args).empty_results(),
)
def linears(*args: Any) -> list[Tensor]:
    return gpu_products.linears(_layers(*args), DEFINITIONS[packed_linear])


@_op(
    "(Tensor x, SymInt[] shape, ScalarType dtype, Tensor[] data, Tensor picks, str layout, "
    "int repeats, str? activation, Tensor? factor, Tensor? bias) -> Tensor",
    lambda x, shape, dtype, *_: x.new_empty(shape, dtype=dtype),
)
def experts(x: Tensor, shape: list[int], dtype: torch.dtype, *args: Any) -> Tensor:
    """`data` is one stack, or each expert's own weight."""
    data, picks, layout, repeats, *rest = args
    x, picks, repeats = spread(x, picks, shape[:-1], repeats)
    stack = data[0] if data[0].dim() == 2 else data
    call = gpu_products.Experts(x, stack, picks, Layout.parse(layout), dtype, repeats, *rest)
    return gpu_products.experts(call, DEFINITIONS[packed_experts]).view(shape)


@_op(
    "(Tensor x, str kind, Tensor? weight, Tensor? bias, float epsilon, ScalarType dtype) -> Tensor",
    lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]),
)
def norm(*args: Any) -> Tensor:
    return gpu_rows.norm(*args)


def _empty_rotary(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, order: Any) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)


@_op("(Tensor x, Tensor cos, Tensor sin, ScalarType dtype, int[] order) -> Tensor", _empty_rotary)
def rotary(x: Tensor, cos: Tensor, sin: Tensor, *form: Any) -> Tensor:
    """The result's axes lie in memory in this `order`."""
    gpu_cache.store(y := _empty_rotary(x, cos, sin, *form), None, x, x.shape[2], False, cos, sin)
    return y


@_op(
    "(Tensor(a!) cache, Tensor(b!)? scales, Tensor new, SymInt length, bool is_key, Tensor? cos, "
    "Tensor? sin) -> ()",
    lambda *_: None,
)
def store(
    cache: Any, scales: Any, new: Tensor, length: int, *rest: Any, lengths: Any = None
) -> None:
    gpu_cache.store(cache, scales, new, length if lengths is None else lengths, *rest)


_last_mask: list[Any] = [lambda: None, False]


def _is_causal(mask: Tensor) -> bool:
    """All layers of a step take one mask, so the host waits for the answer once."""
    seen, answer = _last_mask
    if seen() is not mask:
        queries, keys = mask.shape[-2:]
        answer = bool((mask == mask.new_ones(queries, keys).tril(keys - queries)).all())
        _last_mask[:] = weakref.ref(mask), answer
    return bool(answer)


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal from the last key. torch would pick cuDNN's, which makes a plan for each length."""
    y: Tensor = aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)[0]
    return y


def _suits_torch(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: tuple[Any, ...]) -> bool:
    """Its flash attention is the quickest for a prompt, but takes no mask except the causal one."""
    (_, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    is_plain = all(x is None or (not isinstance(x, Tensor) and not x) for x in options)
    is_narrow = q.dtype == k.dtype != torch.float32 and width == v.shape[3] in range(8, 257, 8)
    is_whole = mask is not None and mask.dtype == torch.bool and mask.shape[-2:] == (queries, keys)
    if not (is_plain and is_narrow and is_whole and queries >= _MANY_QUERIES and q.stride(3) == 1):
        return False

    def trial(random: torch.Generator) -> Any:
        shapes = (1, heads, 3, width), *[(1, kv_heads, 5, width)] * 2
        given = [gpu.made_up_dense(q, random, *shape) for shape in shapes]
        expected = DEFINITIONS[attention](*gpu.on_host(given), width**-0.5, diagonal=2)
        return [_flash(given[0], given[1], given[2], width**-0.5)], [expected], 1e-2

    variant = heads, kv_heads, width, q.dtype
    return _is_causal(mask) and gpu.passes("flash attention", q.device, variant, trial)


@_op(
    "(Tensor q, Tensor k, Tensor v, float scale, Tensor? mask, Tensor? bias, SymInt? diagonal, "
    "float softcap, float? fill, bool true_hides, Tensor? k_scales, Tensor? v_scales, "
    "Tensor? sinks, SymInt length) -> Tensor",
    lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2),
)
def attend(*args: Any, lengths: Tensor | None = None) -> Any:
    """`attention` over the first `length` slots of caches, or the `lengths` of `Scattered` ones."""
    q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides, *scales, sinks, length = args
    if lengths is None:
        k, v = k[:, :, :length], v[:, :, :length]
        scales = [x if x is None else x[:, :, :length] for x in scales]
        if diagonal is fill is None and _suits_torch(
            q, k, v, mask, (bias, softcap, true_hides, sinks)
        ):
            y = _flash(q, k, v, scale)
            return y.transpose(1, 2).contiguous().transpose(1, 2)
    given = q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides, *scales, sinks
    y = on_gpu(*given, keys=length, lengths=lengths, may_hold_nan=False)
    return DEFINITIONS[attention](*given) if y is None else y
