"""Brings a packed layer's input into the form that its product reads.

That is the norm or an expert's gate, the smoothing, the Hadamard transform and the rounding. A
product's programs are too many and too small for each to repeat this, as the CPU's threads do.
"""

import triton
import triton.language as tl
from fxlathe.kernels.triton.codes import channels_of, in_stored_order
from fxlathe.kernels.triton.rowwise import (
    activated,
    int8_step,
    moments,
    peak,
    pick,
    rotated,
    to_int8,
    weighted,
)


@triton.jit
def _part(
    x: tl.tensor,
    factor: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    data: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    W: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    taken = channels_of(data, rows, column, W) if W.ordered else column
    live = taken < W.cols
    part = activated(tl.load(x + taken, live, 0.0).to(tl.float32), ACTIVATION)
    if factor is not None:
        part *= tl.load(factor + taken, live, 0.0).to(tl.float32)
    if NORM is not None:
        part = tl.where(live, weighted((part - mean) * scale, weight, bias, taken, live, NORM), 0.0)
    if W.kind == "int":
        part = rotated(part * channels_of(data, rows, column, W), W.block)
    return in_stored_order(part, W)


@triton.jit(do_not_specialize=["repeats"])
def prepare(
    W: tl.constexpr,
    SPAN: tl.constexpr,
    x: tl.tensor,
    datas: tl.tuple,
    outputs: tl.tuple,
    prepared: tl.tensor,
    steps: tl.tensor,
    NORM: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    ACTIVATION: tl.constexpr,
    factor: tl.tensor,
    offsets: tl.tensor,
    repeats: tl.tensor,
) -> None:
    """One program for each row and weight. With `offsets`, each row has a weight of its own."""
    row, which = tl.program_id(0).to(tl.int64), tl.program_id(1)
    data, rows = pick(datas, which), pick(outputs, which)
    if offsets is not None:
        data += tl.multiple_of(tl.load(offsets + row), 16)
    x += row // repeats * W.cols
    if factor is not None:
        factor += row // repeats * W.cols
    mean, scale = 0.0, 1.0
    if NORM is not None:
        mean, scale = moments(x, epsilon, NORM, W.cols, SPAN)
    at = which.to(tl.int64) * tl.num_programs(0) + row
    width: tl.constexpr = 32 * W.steps
    if W.kind == "int" and width > SPAN:  # Too wide for registers, so it is rotated twice.
        largest = tl.zeros((1,), tl.int32)
        for start in range(0, width, SPAN):
            part = _part(
                x,
                factor,
                mean,
                scale,
                weight,
                bias,
                data,
                rows,
                start + tl.arange(0, SPAN),
                W,
                NORM,
                ACTIVATION,
            )
            largest = tl.maximum(largest, peak(part))
    for start in range(0, width, SPAN):
        column = start + tl.arange(0, SPAN)
        part = _part(x, factor, mean, scale, weight, bias, data, rows, column, W, NORM, ACTIVATION)
        if W.kind == "int":
            step = int8_step(largest if width > SPAN else peak(part))
            tl.store(steps + at + tl.arange(0, 1), step)
            stored = to_int8(part / step)
        elif W.kind == "grid":
            blocks = tl.reshape(part, (SPAN // 32, 32))
            step, block = int8_step(peak(blocks)), start // 32 + tl.arange(0, SPAN // 32)[:, None]
            tl.store(steps + at * W.steps + block, step, block < W.steps)
            stored = tl.reshape(to_int8(blocks / step), (SPAN,))
        else:
            stored = part
        tl.store(prepared + at * width + column, stored, column < width)
