"""The kernels that write whole rows: a weight's, a norm's, a rotation's and a cache's."""

import triton
import triton.language as tl
from fxlathe.kernels.triton.codes import (
    channels_of,
    in_stored_order,
    scale_of,
    values_of,
    whole_scale,
)
from fxlathe.kernels.triton.rowwise import moments, peak, rotated, to_int8, weighted


@triton.jit(do_not_specialize=["count"])
def unpack(
    ids: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    rows: tl.tensor,
    y: tl.tensor,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each program takes `ROWS` of the `count` and `SPAN` columns. An id out of range gives NaN."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    wanted = at if ids is None else tl.load(ids + at, at < count, 0)
    exists = (wanted >= 0) & (wanted < rows)
    step = tl.program_id(1) * (SPAN // 32) + tl.arange(0, SPAN // 32)[None, :]
    row, live = wanted.to(tl.int32), exists & (step < W.steps)
    values = in_stored_order(values_of(data, row, step, live, W).to(tl.float32), W, True)
    if W.grid_steps > 1:  # Its table has rounded levels, which are still distinct.
        codes = values
        for i in tl.static_range(16):
            values = tl.where(codes == W.rounded_grid[i], W.grid[i], values)
    if W.rounds_inputs:
        groups = tl.reshape(values, (ROWS, SPAN // 32, 32))
        if W.zeros:
            groups -= scale_of(data, rows, row, step, live, W, True)[:, :, None]
        groups *= scale_of(data, rows, row, step, live, W)[:, :, None]
        values = tl.reshape(groups, (ROWS, SPAN))
    else:
        values *= whole_scale(data, rows, W)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    if W.kind == "int":
        values = rotated(values, W.block) * channels_of(data, rows, column, W)
    place = channels_of(data, rows, column, W) if W.ordered else column
    values = tl.where(exists, values, float("nan"))
    tl.store(y + at * W.cols + place, values, (at < count) & (place < W.cols))


@triton.jit
def norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    y: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    mean, scale = moments(x + row, epsilon, KIND, WIDTH, SPAN)
    for start in range(0, WIDTH, SPAN):
        column = start + tl.arange(0, SPAN)
        live = column < WIDTH
        unit = (tl.load(x + row + column, live, 0.0).to(tl.float32) - mean) * scale
        tl.store(y + row + column, weighted(unit, weight, bias, column, live, KIND), live)


@triton.jit
def hadamard(
    x: tl.tensor, y: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SPAN: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    tl.store(y + at, rotated(tl.load(x + at, at < count, 0.0).to(tl.float32), BLOCK), at < count)


@triton.jit
def row_of(strided: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The rows of a tensor that is laid out by batch, head and token."""
    return strided[0] + batch * strided[1] + head * strided[2] + token * strided[3]


@triton.jit
def head_of(cache: tl.tuple, batch: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Where a head's slots start, and their stride, in a tensor or in `Scattered` rows."""
    if len(cache) == 4:
        start, stride = cache[0] + batch * cache[1] + head * cache[2], cache[3]
    else:
        sample, addresses, capacities = cache
        start = tl.multiple_of(
            tl.load(addresses + batch).to(sample.dtype), _alignment(sample.dtype.element_ty, WIDTH)
        )
        start, stride = start + head * tl.load(capacities + batch) * WIDTH, WIDTH
    return start, stride


@triton.constexpr_function
def _alignment(dtype: tl.dtype, width: int) -> int:
    size = dtype.primitive_bitwidth // 8 * width
    return min(size & -size, 16)


@triton.jit(do_not_specialize=["tokens", "length"])
def store(
    new: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    cache: tl.tuple,
    scales: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    lengths: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Writes a token's head among the last of `length` slots, or of its row's in `lengths`.

    With `cos` it takes the rotary embedding first. With `scales` it is rotated and rounded.
    """
    at = tl.program_id(0).to(tl.int64)
    head, token, batch = at % HEADS, at // HEADS % tokens, at // HEADS // tokens
    column = tl.arange(0, SPAN)
    live, source = column < WIDTH, row_of(new, batch, head, token)
    x = tl.load(source + column, live, 0.0).to(tl.float32)
    if cos is not None:
        is_low = column < WIDTH // 2
        turned = tl.load(source + column + tl.where(is_low, WIDTH // 2, -(WIDTH // 2)), live, 0.0)
        sines = tl.load(row_of(sin, batch, head, token) + column, live, 0.0).to(tl.float32)
        x *= tl.load(row_of(cos, batch, head, token) + column, live, 0.0).to(tl.float32)
        x += turned.to(tl.float32) * tl.where(is_low, -sines, sines)
    slot = (length if lengths is None else tl.load(lengths + batch)) - tokens + token
    if slot >= 0:  # A row of no length only fills up a batch.
        start, stride = head_of(cache, batch, head, WIDTH)
        if scales is None:
            tl.store(start + slot * stride + column, x, live)
        else:
            x = rotated(x, BLOCK)
            step = peak(x).to(tl.float32, bitcast=True) / 127
            codes = to_int8(x / tl.maximum(step, 1.1754943508222875e-38))
            tl.store(start + slot * stride + column, codes, live)
            first, apart = head_of(scales, batch, head, 1)
            tl.store(first + slot * apart + tl.arange(0, 1), step)
