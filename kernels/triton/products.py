"""The products of prepared inputs with packed weights, and their epilogue.

A launch serves a layer and its siblings, or the two layers of a gate, or experts. `T` is a
`Tiling`: with one input a tile the sums are `dp4a`, and with more the tensor cores take them.
"""

import triton
import triton.language as tl
from fxlathe.kernels.triton.codes import dot4, scale_of, value_in, values_of, whole_scale, words_of
from fxlathe.kernels.triton.rowwise import activated, pick


@triton.jit
def _scaled(
    sums: tl.tensor,
    totals: tl.tensor,
    weight: tl.tuple,
    row: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """From sums of levels times inputs. Only zero points need the inputs' `totals`."""
    data, rows = weight
    values = sums.to(tl.float32)
    if W.grid_steps > 1:
        values *= 1 / W.grid_steps
    if W.zeros:
        values -= scale_of(data, rows, row, step, live, W, True) * totals.to(tl.float32)
    return values * scale_of(data, rows, row, step, live, W)


@triton.jit
def _word_of(inputs: tl.tensor, AT: tl.constexpr, live: tl.tensor) -> tl.tensor:
    """Two words share a load, the widest that needs no other spread of the tile over threads."""
    pair = tl.load(inputs.to(tl.pointer_type(tl.int64)) + AT // 2, live, 0)
    return (pair >> 32 * (AT % 2)).to(tl.int32)


@triton.jit
def _vector_product(
    x: tl.tensor,
    x_steps: tl.tensor,
    weight: tl.tuple,
    row: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """[rows, 1]. A thread takes a step of four rows, which is 16 bytes of each line."""
    data, rows = weight
    total = tl.zeros((T.rows, T.steps), tl.float32)
    for start in range(0, W.steps, T.steps):
        step = start + tl.arange(0, T.steps)[None, :]
        inside = step < W.steps
        live = inside & (row < tl.cdiv(rows, 16) * 16)
        words = words_of(data, row, step, live, W)
        inputs = x + 32 * step
        if W.rounds_inputs:
            sums, totals = tl.zeros(total.shape, tl.int32), tl.zeros(total.shape, tl.int32)
            for i in tl.static_range(8):
                quad = _word_of(inputs, i, inside)
                sums = dot4(words[i], quad, sums)
                if W.zeros:
                    totals = dot4(quad, tl.full((), 0x01010101, tl.int32), totals)
            part = _scaled(sums, totals, weight, row, step, live, W)
            total += part * tl.load(x_steps + step, inside, 0.0) if W.kind == "grid" else part
        else:
            each: tl.constexpr = 32 // len(words)
            for i in tl.static_range(32):
                value = value_in(words[i // each], i % each, W)
                total += value * _word_of(inputs, i, inside).to(tl.float32, bitcast=True)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _float_dot(values: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The weights are exact in bfloat16, and a float32 is the sum of three of those."""
    narrow, high = values.to(tl.bfloat16), x.to(tl.bfloat16)
    if x.dtype == tl.bfloat16:
        sums = tl.dot(narrow, high)
    else:
        rest = x - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(narrow, high, tl.dot(narrow, middle, tl.dot(narrow, low)))
    return sums


@triton.jit
def _matrix_product(
    x: tl.tensor,
    x_steps: tl.tensor,
    weight: tl.tuple,
    row: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """[rows, inputs]. A tile's steps share a scale. With few inputs, warps take `slices`."""
    data, rows = weight
    first, within = tl.full((), 0, tl.int32), tl.arange(0, 32 * T.steps)[:, None]
    steps = tl.arange(0, T.steps)[None, :]
    if T.slices > 1:
        first = T.steps * tl.arange(0, T.slices)[:, None, None]
        x, x_steps, row, within, steps = (
            x[None],
            x_steps[None],
            row[None],
            within[None],
            steps[None],
        )
    shape: tl.constexpr = ((T.slices,) if T.slices > 1 else ()) + (T.rows, T.inputs)
    total = tl.zeros(shape, tl.float32)
    for start in range(0, W.steps, T.steps * T.slices):
        step = start + first
        inside = step < W.steps
        live = inside & (row < tl.cdiv(rows, 16) * 16)
        values = values_of(data, row, step + steps, live, W)
        inputs = tl.load(x + 32 * step + within, inside, 0)
        if W.rounds_inputs:
            totals = tl.sum(inputs.to(tl.int32), -2, keep_dims=True) if W.zeros else None
            part = _scaled(tl.dot(values, inputs), totals, weight, row, step, live, W)
            total += part * tl.load(x_steps + step, inside, 0.0) if W.kind == "grid" else part
        else:
            total += _float_dot(values, inputs)
    return tl.sum(total, 0) if T.slices > 1 else total


@triton.jit
def _layer(
    prepared: tl.tuple,
    at: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    row: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """The prepared inputs numbered `at`, through one weight."""
    x, x_steps = prepared[0] + at * (32 * W.steps), prepared[1] + at * W.input_scales
    if T.inputs == 1:
        y = _vector_product(x, x_steps, weight, row, W, T)
    else:
        y = _matrix_product(x, x_steps, weight, row, W, T)
    if W.kind == "int":
        y *= tl.load(x_steps)
    elif W.kind != "grid":
        y *= whole_scale(*weight, W)
    if bias is not None:
        y += tl.load(bias + row, row < weight[1], 0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["count"])
def linear(
    prepared: tl.tuple,
    datas: tl.tuple,
    outputs: tl.tuple,
    biases: tl.tuple,
    residual: tl.tensor,
    ys: tl.tuple,
    count: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`count` inputs. Two weights and one `y` make a gate. Neighbouring programs share weights."""
    tiles = tl.cdiv(count, T.inputs)
    tile, which = tl.program_id(0) // tiles, tl.full((), 0, tl.int32)
    for i in tl.static_range(len(ys) - 1):
        own = tl.cdiv(outputs[i], T.rows)
        past = (which == i) & (tile >= own)
        tile, which = tl.where(past, tile - own, tile), which + past
    row, rows = tile * T.rows + tl.arange(0, T.rows)[:, None], pick(outputs, which)
    index = tl.program_id(0) % tiles * T.inputs
    if T.inputs > 1:
        index += tl.arange(0, T.inputs)[None, :]
    at = tl.minimum(index, count - 1).to(tl.int64)
    bias = None if biases is None else pick(biases, which)
    y = _layer(prepared, which * count + at, (pick(datas, which), rows), bias, row, W, T)
    y = activated(y, ACTIVATION)
    if len(datas) > len(ys):
        bias = None if biases is None else biases[1]
        y *= _layer(prepared, count + at, (datas[1], rows), bias, row, W, T)
    place, live = at * rows + row, (row < rows) & (index < count)
    if residual is not None:
        y += tl.load(residual + place, live, 0.0).to(tl.float32)
    tl.store(pick(ys, which) + place, y, live)


@triton.jit(do_not_specialize=["count", "stack"])
def experts(
    prepared: tl.tuple,
    data: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    picks: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    biases: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    stack: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Input i takes the weight `offsets[i]` bytes on, and is left out unless that is in the stack.

    With several inputs a tile, `order` sorts them by expert, between its `bounds`.
    """
    tile, row = tl.program_id(0), tl.program_id(1) * T.rows + tl.arange(0, T.rows)[:, None]
    if T.inputs == 1:
        leader = tile.to(tl.int64)
        expert = tl.load(picks + leader)
        at, live, wanted = leader, row < rows, (expert >= 0) & (expert < stack)
    else:
        each = tl.arange(0, SPAN)
        starts, ends = (
            tl.load(bounds + each, each < stack, 0),
            tl.load(bounds + each + 1, each < stack, 0),
        )
        tiles = tl.cdiv(ends - starts, T.inputs)
        after = tl.cumsum(tiles, 0)
        is_own = (after - tiles <= tile) & (tile < after)
        expert, end = tl.sum(tl.where(is_own, each, 0)), tl.sum(tl.where(is_own, ends, 0))
        first = tl.sum(tl.where(is_own, starts + (tile - after + tiles) * T.inputs, 0))
        index, wanted = first + tl.arange(0, T.inputs)[None, :], first < end
        leader = tl.load(order + first, wanted, 0)
        at, live = tl.load(order + index, index < end, 0), (row < rows) & (index < end)
    if wanted:
        weight = (data + tl.multiple_of(tl.load(offsets + leader), 16), rows)
        bias = None if biases is None else biases + expert * rows
        tl.store(y + at * rows + row, _layer(prepared, at, weight, bias, row, W, T), live)
