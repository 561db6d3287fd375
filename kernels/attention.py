"""`fxlathe::attention`: every kind of softmax attention as one operator.

    attention(q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides,
              k_scales, v_scales, sinks)

`q` is [batch, heads, queries, width]; `k` and `v` are [batch, KV heads, keys, width], and each KV
head serves `heads / KV heads` neighbouring heads. In this order, the scores `scale * q k^T` are

1. capped to `softcap * tanh(scores / softcap)`, unless `softcap` is 0;
2. added to `bias`;
3. added to a float `mask`, or set to `fill` where a bool `mask` is False (True, with `true_hides`);
4. dropped for keys after `query + diagonal`, if there is a diagonal;
5. joined by `sinks`, one more score for each row, whose value is zero.

`mask` and `bias` broadcast to [batch, heads, queries, keys], and `sinks` as for one key. A row
whose scores are all -inf gives zeros, and slots that no query sees may hold anything. The result is
[batch, heads, queries, width of v], stored with queries outside heads, as the output projection
wants it.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.kernels import gpu_attention, native
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import define

_STORED = native.DTYPES | {torch.int8, torch.bool}
_MOST_KEYS = 2**31 - 1

# Added to a score, a value this low hides its key. The same numbers are in csrc/attention/mask.h.
_HIDING_ADDEND = -5e8
_HIDING_ADDEND_F16 = -65504.0

# Checking a call takes longer than a short decode step, and a model's layers all make the same one.
_known_calls: dict[tuple[Any, ...], tuple[torch.Size, tuple[int, ...], list[Any]]] = {}
_MOST_KNOWN_CALLS = 64


class _Call(NamedTuple):
    """The operator's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    mask: Tensor | None = None
    bias: Tensor | None = None
    diagonal: int | None = None
    softcap: float = 0.0
    fill: float | None = None
    true_hides: bool = False
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    sinks: Tensor | None = None


_SIGNATURE = native.signature("attention")
_NAMES = [name.removesuffix(".data") for name in _SIGNATURE.names]
_OUT, *_WORDS = map(_NAMES.index, ("out", *_Call._fields))


def rotated(x: Tensor) -> Tensor:
    """Spreads the few huge channels that keys have. Applied twice, it changes nothing."""
    return hadamard(x, x.shape[-1] & -x.shape[-1])  # type: ignore[no-any-return]


def to_int8(entries: Tensor, *, rotate: bool) -> tuple[Tensor, Tensor]:
    """Codes and one scale per position for an int8 cache. Keys take `rotate=True`, values not."""
    entries = rotated(entries.float()) if rotate else entries.float()
    scales = entries.abs().amax(-1) / 127
    codes = entries / scales.clamp_min(torch.finfo(torch.float32).tiny)[..., None]
    return codes.round().to(torch.int8), scales


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where each head of `b` serves neighbouring heads of `a`, and is never repeated."""
    batch, heads, rows, width = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // (b.shape[1] or 1) * rows, width)
    return (stacked @ b).view(batch, heads, rows, b.shape[3])


def _check(call: _Call) -> None:
    q, k, v, mask, bias, softcap = call.q, call.k, call.v, call.mask, call.bias, call.softcap
    fits = q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3]
    if not fits or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            "attention takes q [batch, heads, queries, width], k [batch, KV heads, keys, width] "
            f"and v [batch, KV heads, keys, any width], not {tuple(q.shape)}, {tuple(k.shape)} "
            f"and {tuple(v.shape)}."
        )
    heads, kv_heads, int8 = q.shape[1], k.shape[1], k.dtype == torch.int8
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} key/value heads.")
    if not q.is_floating_point() or k.dtype != v.dtype or not (int8 or k.is_floating_point()):
        raise TypeError(
            "attention takes floating-point q, and k and v of one floating-point type or int8, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    scales = [None if x is None else (x.dtype, x.shape) for x in (call.k_scales, call.v_scales)]
    if scales != [(torch.float32, k.shape[:3]) if int8 else None] * 2:
        raise ValueError(
            "an int8 cache, and no other, takes k_scales and v_scales: float32 tensors of "
            f"shape [batch, KV heads, keys] = {tuple(k.shape[:3])}."
        )
    if mask is not None and not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attention's mask must be bool or floating-point, not {mask.dtype}.")
    for name, x in (("bias", bias), ("sinks", call.sinks)):
        if x is not None and not x.is_floating_point():
            raise TypeError(f"attention's {name} must be floating-point, not {x.dtype}.")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"attention's softcap must be positive, or 0 for none, not {softcap}.")
    for name, x in (("mask", mask), ("bias", bias), ("sinks", call.sinks)):
        scores = (*q.shape[:3], 1 if name == "sinks" else k.shape[2])
        sizes = zip(() if x is None else x.shape[::-1], scores[::-1], strict=False)
        if x is not None and (x.dim() > 4 or not all(n == m or n == 1 for n, m in sizes)):
            raise ValueError(
                f"attention's {name} has shape {tuple(x.shape)}, which does not broadcast to "
                f"[batch, heads, queries, keys] = {scores}."
            )


def _empty_result(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    (batch, heads, queries, _width), width = q.shape, v.shape[3]
    strides = (queries * heads * width, width, heads * width, 1)
    return q.new_empty_strided((batch, heads, queries, width), strides)


def _aten(*args: Any, **kwargs: Any) -> Tensor:
    _check(call := _Call(*args, **kwargs))
    q = call.q.to(torch.promote_types(call.q.dtype, torch.float32))
    y = _attended(q if call.k_scales is None else rotated(q), *call[1:])
    return y.to(call.q.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attended(*args: Any) -> Tensor:
    """For a `q` in the type to compute in, which has the rotation of an int8 cache."""
    q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides, k_scales, v_scales, sinks = (
        args
    )
    dtype = q.dtype
    k, v = k.to(dtype), v.to(dtype)
    if k_scales is not None and v_scales is not None:
        k, v = k * k_scales[..., None], v * v_scales[..., None]
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape

    shown = reached = q.new_ones((1, 1, 1 if diagonal is None else queries, keys), dtype=torch.bool)
    if diagonal is not None:
        shown = reached = reached.tril(diagonal)
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask if true_hides else mask
        shown = shown & mask
    elif mask is not None:
        hiding = _HIDING_ADDEND_F16 if mask.dtype == torch.float16 else _HIDING_ADDEND
        shown = shown & ~(mask <= hiding)
    if mask is not None or diagonal is not None:
        # An unused slot may hold NaN, which a weight of zero would not stop.
        groups = kv_heads, heads // (kv_heads or 1)
        used = shown.any(2).expand(batch, heads, keys).unflatten(1, groups).any(2)
        k, v = (torch.where(used[..., None] | x.isfinite(), x, 0) for x in (k, v))

    scores = grouped_matmul(q, k.mT) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias.to(dtype)
    if mask is not None and mask.dtype == torch.bool:
        scores = torch.where(mask, scores, -math.inf if fill is None else fill)
    elif mask is not None:
        scores = scores + mask.to(dtype)
    if diagonal is not None:
        scores = torch.where(reached, scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype).expand(batch, heads, queries, 1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., :keys]
    return grouped_matmul(weights, v)


def _strided(x: Tensor | None, *more_strides: int) -> native.Arguments | None:
    """As four dimensions, with a stride of zero wherever the tensor is repeated."""
    if x is None:
        return None
    strides = [0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True)]
    return {"data": x, "type": x.dtype, "strides": [0, 0, 0, *strides, *more_strides][-4:]}


def kernel_arguments(out: Any, *args: Any, **kwargs: Any) -> native.Arguments:
    """Those of the kernel, for the operator's, which may be a plan's views. Nothing is checked.

    The last dimension of all but the scales must be dense and whole. `out` has `q`'s dtype.
    """
    call = _Call(*args, **kwargs)
    given: dict[str, Any] = call._asdict() | {"out": out, "coarse": False, "alike": False}
    given |= {name: _strided(given[name]) for name in ("out", *"qkv", "mask", "bias", "sinks")}
    given |= {name: _strided(given[name], 0) for name in ("k_scales", "v_scales")}
    given |= zip(("batch", "heads", "queries", "key_dim"), call.q.shape, strict=True)
    given |= zip(("kv_heads", "keys", "value_dim"), call.v.shape[1:], strict=True)
    given["diagonal"] = given["keys"] if call.diagonal is None else call.diagonal
    given["fill"] = -math.inf if call.fill is None else call.fill
    return given


def _dense_copies(call: _Call, keys: int) -> dict[str, Any]:
    """Of the operands whose last axis is not whole and dense. No other axis is expanded."""
    copies = {}
    for name in ("q", "k", "v", "mask", "bias"):
        if isinstance(x := getattr(call, name), Tensor):
            width = keys if name in ("mask", "bias") else x.shape[3]
            if x.shape[-1:] != (width,) or (x.stride(-1) != 1 and width != 1):
                copies[name] = x.new_empty((*x.shape[:-1], width)).copy_(x)
    return copies


def _cpu(*args: Any) -> Tensor:
    key = tuple([(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args])
    if (known := _known_calls.get(key)) is None:
        _check(call := _Call(*args))
        (_, heads, queries, width), keys = call.q.shape, call.k.shape[2]
        call = call._replace(diagonal=call.diagonal and max(-queries, min(call.diagonal, keys)))
        stored = (x.dtype in _STORED for x in call if isinstance(x, Tensor))
        if not (0 < keys <= _MOST_KEYS and width and heads and all(stored)):
            return _aten(*call)
        if copies := _dense_copies(call, keys):
            return _cpu(*call._replace(**copies))
        if len(_known_calls) >= _MOST_KNOWN_CALLS:
            _known_calls.clear()
        out = _empty_result(*call)
        words = _SIGNATURE.flatten(kernel_arguments(out, *call))
        numbers = [None if isinstance(word, Tensor) else word for word in words]
        known = _known_calls[key] = out.shape, out.stride(), numbers
    shape, strides, numbers = known
    words = numbers.copy()
    result: Tensor = args[0].new_empty_strided(shape, strides)
    words[_OUT] = result
    for word, x in zip(_WORDS, args, strict=False):
        if isinstance(x, Tensor):
            words[word] = x
    native.launch("attention", words)
    return result


def on_gpu(*args: Any, keys: int, lengths: Any = None, may_hold_nan: bool) -> Any:
    """The kernel's result, if it takes this call. The caches may be `Scattered`, with `lengths`."""
    call = _Call(*args)
    widths = call.q.shape[3], gpu_attention.tensor_like(call.v).shape[3]
    stored = all(x.dtype in _STORED for x in call if isinstance(x, Tensor))
    fits = min(widths) > 0 and max(widths) <= gpu_attention.WIDEST_HEAD and call.q.numel()
    if not (0 < keys <= _MOST_KEYS and stored and fits):
        return None
    dtype, call = call.q.dtype, call._replace(**_dense_copies(call, keys))
    if call.k_scales is not None:
        call = call._replace(q=rotated(call.q.float()))
    given = gpu_attention.Attention(*call, keys, lengths)
    return gpu_attention.attend(given, dtype, _attended, may_hold_nan=may_hold_nan)


def _gpu(*args: Any, **kwargs: Any) -> Tensor:
    _check(call := _Call(*args, **kwargs))
    result = on_gpu(*call, keys=call.k.shape[2], may_hold_nan=True)
    return _aten(*call) if result is None else result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the weights again through the aten definition, so the forward pass keeps none."""
    saved = zip(_Call._fields, ctx.saved_tensors, ctx.options, strict=True)
    inputs = {name: option if tensor is None else tensor for name, tensor, option in saved}
    wanted = dict(itertools.compress(inputs.items(), ctx.needs_input_grad))
    (grads,) = torch.func.vjp(lambda tensors: _aten(**inputs | tensors), wanted)[1](grad)
    return tuple(map(grads.get, inputs))[: len(ctx.needs_input_grad)]


attention = define(
    "attention(Tensor q, Tensor k, Tensor v, float scale, Tensor? mask=None, Tensor? bias=None, "
    "SymInt? diagonal=None, float softcap=0.0, float? fill=None, bool true_hides=False, "
    "Tensor? k_scales=None, Tensor? v_scales=None, Tensor? sinks=None) -> Tensor",
    aten=_aten,
    cpu=_cpu,
    gpu=_gpu,
    fake=_empty_result,
    backward=(_remember, _backward),
)
