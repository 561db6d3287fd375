"""`fxlathe::extend_cache`: appends to a KV cache in place, and returns all that it holds.

`new`, of shape [batch, heads, tokens, width], becomes the last of the first `length` slots of
`cache`. An int8 cache has `scales`, as `attention.to_int8` makes them. The result is a copy in
`new`'s type; a native plan skips the copy, and lets attention read the cache where it lies.
"""

import torch
from torch import Tensor

from fxlathe.kernels.attention import rotated, to_int8
from fxlathe.kernels.library import define


def _check(cache: Tensor, scales: Tensor | None, new: Tensor, *, sizes: bool) -> None:
    plain = scales is None and cache.is_floating_point()
    scaled = scales is not None and (cache.dtype, scales.dtype) == (torch.int8, torch.float32)
    if not (new.is_floating_point() and (plain or scaled)):
        raise TypeError(
            "floating-point entries go into a floating-point cache, or an int8 one with float32 "
            f"scales, not {new.dtype} into {cache.dtype} with {getattr(scales, 'dtype', 'none')}."
        )
    fits = cache.dim() == new.dim() == 4 and (scales is None or scales.dim() == 3)
    if fits and sizes:
        fits = new.shape == (*cache.shape[:2], new.shape[2], cache.shape[3])
        fits &= scales is None or scales.shape == cache.shape[:3]
    if not fits:
        given = ", ".join(str(tuple(x.shape)) for x in (cache, new, scales) if x is not None)
        raise ValueError(
            "a cache of [batch, heads, slots, width] takes entries of [batch, heads, tokens, "
            f"width], and any scales are [batch, heads, slots], not {given}."
        )


def first_slot(cache: Tensor, new: Tensor, length: int) -> int:
    """Where `new` goes. Raises unless it fits."""
    start, slots = length - new.shape[2], cache.shape[2]
    if not 0 <= start <= length <= slots:
        raise IndexError(f"a cache of {slots} slots cannot hold slots {start} to {length}.")
    return start


def store_entries(
    cache: Tensor, scales: Tensor | None, new: Tensor, length: int, is_key: bool
) -> None:
    _check(cache, scales, new, sizes=True)
    start = first_slot(cache, new, length)
    if scales is None:
        cache[:, :, start:length] = new
    else:
        cache[:, :, start:length], scales[:, :, start:length] = to_int8(new, rotate=is_key)


def _extend(cache: Tensor, scales: Tensor | None, new: Tensor, length: int, is_key: bool) -> Tensor:
    store_entries(cache, scales, new, length, is_key)
    held = cache[:, :, :length]
    if scales is not None:
        held = held * scales[:, :, :length, None]
        held = rotated(held) if is_key else held
    return held.to(new.dtype, memory_format=torch.contiguous_format, copy=True)


def _fake(cache: Tensor, scales: Tensor | None, new: Tensor, length: int, is_key: bool) -> Tensor:
    _check(cache, scales, new, sizes=False)  # Comparing them would tie a trace to one capacity.
    return new.new_empty((*new.shape[:2], length, new.shape[3]))


extend_cache = define(
    "extend_cache(Tensor(a!) cache, Tensor(b!)? scales, Tensor new, SymInt length, bool is_key)"
    " -> Tensor",
    aten=_extend,
    fake=_fake,
)
