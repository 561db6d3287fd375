"""What kernels do to a row of float32 in registers: norms, activations, rotation and rounding."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def pick(options: tl.tuple, which: tl.tensor) -> tl.tensor:
    picked = options[0]
    for i in tl.static_range(1, len(options)):
        picked = tl.where(which == i, options[i], picked)
    return picked


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would cancel, so the series takes over."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835))
    )
    quotient = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(KIND is None)
    return x


@triton.jit
def moments(
    x: tl.tensor, epsilon: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tuple:
    """The mean that a norm takes from the row at `x`, and the factor that it then applies."""
    mean, squares = tl.full((), 0, tl.float32), tl.full((), 0, tl.float32)
    if KIND == "layer":
        for start in tl.static_range(0, WIDTH, SPAN):
            column = start + tl.arange(0, SPAN)
            mean += tl.sum(tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)) / WIDTH
    for start in tl.static_range(0, WIDTH, SPAN):
        column = start + tl.arange(0, SPAN)
        part = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32) - mean
        squares += tl.sum(tl.where(column < WIDTH, part * part, 0.0))
    return mean, 1 / tl.sqrt_rn(squares / WIDTH + epsilon)


@triton.jit
def weighted(
    unit: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    if weight is not None:
        factor = tl.load(weight + column, live, 0.0).to(tl.float32)
        unit *= 1 + factor if KIND == "rms_one_plus_weight" else factor
    if bias is not None:
        unit += tl.load(bias + column, live, 0.0).to(tl.float32)
    return unit


@triton.jit
def rotated(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The normalised Hadamard transform of each `BLOCK` elements of `x`."""
    shape: tl.constexpr = x.shape
    count: tl.constexpr = x.numel
    for stage in tl.static_range(log2(BLOCK)):
        pairs = tl.reshape(x, (count >> stage + 1, 2, 1 << stage))
        # Integers add without rounding, so this is the partner, by a shuffle where it has to be.
        bits = pairs.to(tl.int32, bitcast=True)
        partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, :, None]
        x = tl.reshape(partner + sign * pairs, shape)
    return x * BLOCK**-0.5


@triton.jit
def peak(x: tl.tensor) -> tl.tensor:
    """The largest magnitude along the last axis, as bits. Among those a NaN is the largest."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1, keep_dims=True)


@triton.jit
def int8_step(peak_bits: tl.tensor) -> tl.tensor:
    """Never zero, and NaN for a row that is not finite."""
    floored = tl.maximum(peak_bits, 27 << 23)  # 2^-100
    return tl.where(floored < 0x7F800000, floored, 0x7FC00000).to(tl.float32, bitcast=True) / 127


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to even, and leaves the result in the lowest byte."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
