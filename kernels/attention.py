"""`fxlathe::attention`: every kind of softmax attention as one operator.

    attention(q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides, k_scales, v_scales)

`q` is [batch, heads, queries, width]; `k` and `v` are [batch, KV heads, keys, width], and each KV
head serves `heads / KV heads` neighbouring heads. In this order, the scores `scale * q k^T` are

1. capped to `softcap * tanh(scores / softcap)`, unless `softcap` is 0;
2. added to `bias`;
3. added to a float `mask`, or set to `fill` where a bool `mask` is False (True, with `true_hides`);
4. dropped for keys after `query + diagonal`, if there is a diagonal.

`mask` and `bias` broadcast to [batch, heads, queries, keys]. A row whose scores are all -inf gives
zeros, and slots that no query sees may hold anything. The result is [batch, heads, queries, width
of v], stored with queries outside heads, as the output projection wants it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.kernels import native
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


_SIGNATURE = native.signature("attention")
_OUT, *_WORDS = map(_SIGNATURE.names.index, ("out", *_Call._fields))


def _rotated(x: Tensor) -> Tensor:
    width = x.shape[-1]
    return hadamard(x, width & -width)  # type: ignore[no-any-return]


def to_int8(entries: Tensor, *, rotate: bool) -> tuple[Tensor, Tensor]:
    """Codes and one scale per position for an int8 cache. Keys take `rotate=True`, values not.

    Rotation spreads the few huge channels that keys have, and the kernel rotates queries to match.
    """
    entries = _rotated(entries.float()) if rotate else entries.float()
    scales = entries.abs().amax(-1) / 127
    codes = entries / scales.clamp_min(torch.finfo(torch.float32).tiny)[..., None]
    return codes.round().to(torch.int8), scales


def _check_broadcast(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and (
        tensor.dim() > len(shape)
        or not all(n == m or n == 1 for n, m in zip(tensor.shape[::-1], shape[::-1], strict=False))
    ):
        raise ValueError(
            f"attention's {name} has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {shape}."
        )


def _check(call: _Call) -> None:
    q, k, v, mask, bias, softcap = call.q, call.k, call.v, call.mask, call.bias, call.softcap
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
    ):
        raise ValueError(
            "attention takes q [batch, heads, queries, width], k [batch, KV heads, keys, width] "
            f"and v [batch, KV heads, keys, any width], not {tuple(q.shape)}, {tuple(k.shape)} "
            f"and {tuple(v.shape)}."
        )
    batch, heads, queries, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"{heads} query heads do not divide among {kv_heads} key/value heads. "
            "Use a number of key/value heads that divides the number of query heads."
        )
    int8 = k.dtype == torch.int8
    if not q.is_floating_point() or k.dtype != v.dtype or not (int8 or k.is_floating_point()):
        raise TypeError(
            "attention takes floating-point q, and k and v of one floating-point type or int8, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    for scales in (call.k_scales, call.v_scales):
        if (scales is not None) != int8 or (
            scales is not None and (scales.shape != k.shape[:3] or scales.dtype != torch.float32)
        ):
            raise ValueError(
                "an int8 cache, and no other, takes k_scales and v_scales: float32 tensors of "
                f"shape [batch, KV heads, keys] = {tuple(k.shape[:3])}."
            )
    if mask is not None and not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attention's mask must be bool or floating-point, not {mask.dtype}.")
    if bias is not None and not bias.is_floating_point():
        raise TypeError(f"attention's bias must be floating-point, not {bias.dtype}.")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"attention's softcap must be positive, or 0 for none, not {softcap}.")
    _check_broadcast("mask", mask, (batch, heads, queries, keys))
    _check_broadcast("bias", bias, (batch, heads, queries, keys))


def _empty_result(q: Tensor, v: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape
    width = v.shape[3]
    strides = (queries * heads * width, width, heads * width, 1)
    return q.new_empty_strided((batch, heads, queries, width), strides)


def _aten(*args: Any, **kwargs: Any) -> Tensor:
    _check(call := _Call(*args, **kwargs))
    q, k, v, scale, mask, bias, diagonal, softcap, fill, true_hides, k_scales, v_scales = call
    result_dtype, dtype = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if k_scales is not None and v_scales is not None:
        q, k, v = _rotated(q), k * k_scales[..., None], v * v_scales[..., None]
    batch, heads, queries, _ = q.shape
    _, kv_heads, keys, width = v.shape
    group = heads // kv_heads if kv_heads else 1  # Three axes make an empty batch no heads.
    grouped = (batch, kv_heads, group * queries)

    shown = q.new_ones((1, 1, 1, keys), dtype=torch.bool)
    if diagonal is not None:
        shown = q.new_ones((1, 1, queries, keys), dtype=torch.bool).tril(diagonal)
    reached = shown
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask if true_hides else mask
        shown = shown & mask
    elif mask is not None:
        hiding = _HIDING_ADDEND_F16 if mask.dtype == torch.float16 else _HIDING_ADDEND
        shown = shown & ~(mask <= hiding)
    if mask is not None or diagonal is not None:
        # An unused slot may hold NaN, which a weight of zero would not stop.
        used = shown.any(2).expand(batch, heads, keys).unflatten(1, (kv_heads, group)).any(2)
        k, v = (torch.where(used[..., None] | x.isfinite(), x, 0) for x in (k, v))

    scores = (q.reshape(*grouped, q.shape[3]) @ k.mT).view(batch, heads, queries, keys) * scale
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
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    result = (weights.reshape(*grouped, keys) @ v).view(batch, heads, queries, width)
    return result.to(result_dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _broadcast_strides(tensor: Tensor | None) -> list[int] | None:
    """The strides over batch, heads and queries: zero wherever the tensor is repeated."""
    if tensor is None:
        return None
    steps = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0, 0, 0, *steps[:-1]][-3:]


def kernel_arguments(out: Any, *args: Any, **kwargs: Any) -> native.Arguments:
    """Those of the kernel, for the operator's, which may be a plan's views. Nothing is checked.

    The last dimension of all but the scales must be dense and whole. `out` has `q`'s dtype.
    """
    call = _Call(*args, **kwargs)
    q, k, v, mask, bias = call.q, call.k, call.v, call.mask, call.bias
    sizes = dict(zip(("batch", "heads", "queries", "key_dim"), q.shape, strict=True))
    sizes |= zip(("kv_heads", "keys", "value_dim"), v.shape[1:], strict=True)
    return {
        "out": out,
        **call._asdict(),
        **sizes,
        "out_strides": out.stride()[:3],
        "q_strides": q.stride()[:3],
        "k_strides": k.stride()[:3],
        "v_strides": v.stride()[:3],
        "mask_strides": _broadcast_strides(mask),
        "bias_strides": _broadcast_strides(bias),
        "k_scale_strides": None if call.k_scales is None else call.k_scales.stride(),
        "v_scale_strides": None if call.v_scales is None else call.v_scales.stride(),
        "diagonal": sizes["keys"] if call.diagonal is None else call.diagonal,
        "type": q.dtype,
        "cache_type": k.dtype,
        "mask_type": None if mask is None else mask.dtype,
        "bias_type": None if bias is None else bias.dtype,
        "fill": -math.inf if call.fill is None else call.fill,
    }


def _dense_rows(x: Tensor, width: int) -> Tensor:
    """`x` with a last dimension of `width` neighbouring elements, and no more copied than that."""
    if x.dim() and x.shape[-1] == width and (x.stride(-1) == 1 or width == 1):
        return x
    return x.expand(*x.shape[:-1], width).contiguous()


def _cpu(*args: Any) -> Tensor:
    key = tuple([(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args])
    if (known := _known_calls.get(key)) is not None:
        shape, strides, words = known
        out, words = args[0].new_empty_strided(shape, strides), words.copy()
        words[_OUT] = out
        for word, x in zip(_WORDS, args, strict=False):
            if isinstance(x, Tensor):
                words[word] = x
        native.launch("attention", words)
        return out

    _check(given := _Call(*args))
    q, k, v, mask, bias = given.q, given.k, given.v, given.mask, given.bias
    keys, width = k.shape[2:]
    diagonal = given.diagonal and max(-q.shape[2], min(given.diagonal, keys))
    if not (0 < keys <= _MOST_KEYS and width and q.shape[1]) or not all(
        x is None or x.dtype in _STORED for x in (q, k, mask, bias)
    ):
        return _aten(*given._replace(diagonal=diagonal))
    call = given._replace(
        q=_dense_rows(q, width),
        k=_dense_rows(k, width),
        v=_dense_rows(v, v.shape[3]),
        mask=None if mask is None else _dense_rows(mask, keys),
        bias=None if bias is None else _dense_rows(bias, keys),
        diagonal=diagonal,
    )
    out = _empty_result(q, v)
    words = _SIGNATURE.flatten(kernel_arguments(out, *call))
    native.launch("attention", words)
    if all(x is same for x, same in zip(given, call, strict=True) if isinstance(x, Tensor)):
        if len(_known_calls) >= _MOST_KNOWN_CALLS:
            _known_calls.clear()
        numbers = [None if isinstance(word, Tensor) else word for word in words]
        _known_calls[key] = out.shape, out.stride(), numbers
    return out


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    return _empty_result(q, v)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the weights again through the aten definition, so the forward pass keeps none."""
    saved = zip(ctx.saved_tensors, ctx.options, strict=True)
    inputs = [option if tensor is None else tensor for tensor, option in saved]
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]

    def of_wanted(*tensors: Tensor) -> Tensor:
        given: dict[int, Any] = dict(zip(wanted, tensors, strict=True))
        return _aten(*(given.get(index, x) for index, x in enumerate(inputs)))

    pull_back = torch.func.vjp(of_wanted, *(inputs[index] for index in wanted))[1]
    grads = dict(zip(wanted, pull_back(grad), strict=True))
    return tuple(grads.get(index) for index in range(len(ctx.needs_input_grad)))


attention = define(
    "attention(Tensor q, Tensor k, Tensor v, float scale, Tensor? mask=None, Tensor? bias=None, "
    "SymInt? diagonal=None, float softcap=0.0, float? fill=None, bool true_hides=False, "
    "Tensor? k_scales=None, Tensor? v_scales=None) -> Tensor",
    aten=_aten,
    cpu=_cpu,
    fake=_fake,
    backward=_backward,
    setup_context=_remember,
)
