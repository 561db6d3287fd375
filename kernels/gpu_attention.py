"""Runs attention on a GPU, over tensors or over the caches of several sequences at once."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.kernels import gpu
from fxlathe.kernels.torch_private import address_of

WIDEST_HEAD = 512
_BUSY_PROGRAMS, _MOST_SHARES = 512, 32  # A few for each of an H100's 132 multiprocessors.


class Scattered(NamedTuple):
    """A cache of [batch, heads, slots, ...] whose rows lie apart, each with its own capacity.

    The device holds the addresses, so a CUDA graph that reads it serves any sequences.
    """

    like: Tensor
    """Has its type, heads and width, and no row's memory."""
    addresses: Tensor
    capacities: Tensor

    @classmethod
    def of(cls, cache: Tensor) -> "Scattered":
        """The rows of a contiguous tensor, which has to outlive the result."""
        table = [[address_of(row) for row in cache], [cache.shape[2]] * len(cache)]
        return cls(cache, *(torch.tensor(each, device="cpu").to(cache.device) for each in table))


def cache_argument(cache: Tensor | Scattered | None) -> Any:
    """Scales get an axis of one in place of the width."""
    if isinstance(cache, Tensor):
        return gpu.strided(cache if cache.dim() == 4 else cache[..., None])
    return cache and tuple(cache)


def tensor_like(cache: Any) -> Any:
    return cache.like if isinstance(cache, Scattered) else cache


def made_up_cache(cache: Any, random: torch.Generator, shape: list[int]) -> tuple[Any, Any]:
    """Random contents in the same form, and the tensor that holds them."""
    if cache is None:
        return None, None
    shape = shape[: tensor_like(cache).dim()]
    if isinstance(cache, Tensor):
        return (held := gpu.made_up(cache, random, shape)), held
    return Scattered.of(held := gpu.made_up_dense(cache.like, random, *shape)), held


@dataclasses.dataclass(frozen=True)
class Attending(gpu.Constants):
    """The constants of the kernel."""

    kv_heads: int
    group: int
    key_width: int
    value_width: int
    key_span: int
    value_span: int
    rows: int
    keys: int
    true_hides: bool
    has_unused_slots: bool
    """Whether keys and values that no query sees may be NaN."""


class Attention(NamedTuple):
    """The operator's arguments, with dense last axes, and `q` rotated for an int8 cache."""

    q: Tensor
    k: Any
    v: Any
    scale: float
    mask: Tensor | None
    bias: Tensor | None
    diagonal: int | None
    softcap: float
    fill: float | None
    true_hides: bool
    k_scales: Any
    v_scales: Any
    sinks: Tensor | None
    keys: int
    lengths: Tensor | None = None
    """With `Scattered` caches: how many of the last `keys` each row holds."""


def _constants(call: Attention, has_unused_slots: bool) -> Attending:
    (_, heads, queries, width), like = call.q.shape, tensor_like(call.v)
    spans = [max(gpu.span_for(each), 16) for each in (width, like.shape[3])]
    is_narrow = call.q.dtype == like.dtype != torch.float32
    # Shared memory holds a few tiles of keys and values, and registers the sums of all rows.
    tile = (8192 if is_narrow else 2048) // max(spans)
    group = heads // like.shape[1]
    rows = max(gpu.span_for(queries * group, min(tile, 64)), 16)
    keys = max(min(tile, 64, 2048 // rows), 16)
    sizes: Any = like.shape[1], group, width, like.shape[3], *spans, rows, keys, call.true_hides
    return Attending(*sizes, has_unused_slots=has_unused_slots)  # type: ignore[misc]


def _launch(call: Attention, constants: Attending, shared: bool, dtype: torch.dtype) -> Tensor:
    q, (batch, heads, queries, _) = call.q, call.q.shape
    y = q.new_empty((batch, queries, heads, constants.value_width), dtype=dtype)
    tiles = batch * constants.kv_heads * -(-queries * constants.group // constants.rows)
    count, shares, sinks = 1, None, gpu.strided(call.sinks)
    if shared:
        count = min(-(-_BUSY_PROGRAMS // tiles), -(-call.keys // constants.keys), _MOST_SHARES)
        size = batch * queries * heads * count * (constants.value_span + 4)
        shares = q.new_empty(size, dtype=torch.float32)
    diagonal = call.keys if call.diagonal is None else max(-queries, min(call.diagonal, call.keys))
    gpu.launch(
        *("attention.attend", q.device, (tiles, count), gpu.strided(q)),
        *map(cache_argument, (call.k, call.v, call.k_scales, call.v_scales)),
        *(gpu.strided(call.mask), gpu.strided(call.bias), sinks, y, shares, call.lengths),
        *(queries, call.keys, diagonal, float(call.scale), float(call.softcap) or None),
        *(-math.inf if call.fill is None else float(call.fill), constants),
        num_warps=8 if constants.value_span > 128 else 4,
        num_stages=2,
    )
    if shared:
        arguments = shares, sinks, y, queries, count, constants, _MOST_SHARES
        gpu.launch("attention.merge", q.device, (batch * queries * heads,), *arguments)
    return y.transpose(1, 2)


def attend(
    call: Attention, dtype: torch.dtype, definition: Callable[..., Tensor], *, may_hold_nan: bool
) -> Tensor | None:
    """None if the kernel has failed its trial. `definition` takes a `q` that is rotated."""
    masks = call.mask is not None or call.diagonal is not None
    constants = _constants(call, may_hold_nan and masks)
    batch, heads, queries, width = call.q.shape
    shared = (
        queries * constants.group <= constants.rows and batch * constants.kv_heads < _BUSY_PROGRAMS
    )

    def trial(random: torch.Generator) -> Any:
        keys = min(call.keys, 2 * constants.keys + 3)
        scores = [min(batch, 2), heads, min(queries, constants.rows // constants.group + 2), keys]
        made = {n: gpu.made_up(getattr(call, n), random, scores) for n in ("mask", "bias", "sinks")}
        made["q"] = gpu.made_up(call.q, random, [*scores[:3], width])
        held = dict(made)
        for name in ("k", "v", "k_scales", "v_scales"):
            last = constants.value_width if name == "v" else width
            shape = [scores[0], constants.kv_heads, keys, last]
            made[name], held[name] = made_up_cache(getattr(call, name), random, shape)
        numbers: Any = {
            "keys": keys,
            "diagonal": None if call.diagonal is None else keys - scores[2],
        }
        numbers["scale"] = width**-0.5 / (1 if call.k_scales is None else 40)
        lengths = None if call.lengths is None else call.lengths.new_full(scores[:1], keys)
        result = _launch(
            call._replace(**made, **numbers, lengths=lengths), constants, shared, dtype
        )
        return [result], [definition(*gpu.on_host(call._replace(**held, **numbers))[:-2])], 1e-4

    operands = [*map(gpu.strided, (call.q, call.mask, call.bias, call.sinks)), call.lengths]
    operands += map(cache_argument, (call.k, call.v, call.k_scales, call.v_scales))
    variant = constants, shared, dtype, bool(call.softcap), gpu.form_of(operands)
    if gpu.passes("attention", call.q.device, variant, trial):
        return _launch(call, constants, shared, dtype)
    return None
