"""The rotary embedding on a GPU, into a new tensor or straight into a cache."""

from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels import gpu
from fxlathe.kernels.cache import first_slot, store_entries
from fxlathe.kernels.gpu_attention import Scattered, cache_argument, made_up_cache
from fxlathe.kernels.gpu_rows import widened


def _turned(x: Tensor, cos: Any, sin: Any) -> Tensor:
    if cos is None:
        return x
    low, high = widened(x).chunk(2, -1)
    turned: Tensor = widened(x) * cos + torch.cat((-high, low), -1) * sin
    return turned


def _launch(cache: Any, scales: Any, length: Any, block: int, new: Tensor, *tables: Any) -> None:
    batch, heads, tokens, width = new.shape
    lengths = (0, length) if isinstance(length, Tensor) else (length, None)
    sources, targets = map(gpu.strided, (new, *tables)), map(cache_argument, (cache, scales))
    arguments = (
        *sources,
        *targets,
        tokens,
        *lengths,
        heads,
        width,
        block,
        gpu.span_for(width, 1 << 30),
    )
    gpu.launch("rows.store", new.device, (batch * heads * tokens,), *arguments, num_warps=1)


def store(
    cache: Any, scales: Any, new: Tensor, length: Any, is_key: bool, cos: Any, sin: Any
) -> None:
    """`store_entries` after any rotary embedding. A `Scattered` cache has each row's `length`."""
    batch, heads, tokens, width = new.shape
    sources = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in (new, cos, sin)]
    block = width & -width if is_key and scales is not None else 1
    if isinstance(cache, Tensor):
        first_slot(cache, new, length)

    def trial(random: torch.Generator) -> Any:
        shape = [min(batch, 2), heads, min(tokens, 2), width]
        slots = [*shape[:2], 3 if isinstance(cache, Scattered) else min(length, 3), width]
        made = [gpu.made_up(each, random, shape) for each in sources]
        targets, held = zip(
            *(made_up_cache(each, random, slots) for each in (cache, scales)), strict=True
        )
        expected, factors = (
            held[0].to("cpu", copy=True),
            None if scales is None else held[1].to("cpu", copy=True),
        )
        store_entries(expected, factors, _turned(*gpu.on_host(made)), slots[2], is_key)
        end = length.new_full(shape[:1], slots[2]) if isinstance(length, Tensor) else slots[2]
        _launch(*targets, end, block, *made)
        if factors is None:
            return held[:1], [expected.double()], 1e-5
        return held, [expected.double(), factors.double()], 1e-2  # A tie may fall either way.

    operands = [*map(gpu.strided, sources), *map(cache_argument, (cache, scales))]
    if not new.numel():
        return
    if gpu.passes("cache", new.device, (heads, width, block, gpu.form_of(operands)), trial):
        _launch(cache, scales, length, block, *sources)
    else:
        store_entries(cache, scales, _turned(new, cos, sin), length, is_key)
