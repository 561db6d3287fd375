"""The weight formats, one record each. docs/formats.md gives their bytes.

Each has a struct of the same name in kernels/csrc/linear/formats.h, which decodes it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.formats import nuq, sfp


class BitField(NamedTuple):
    """Where some bits of a quad's codes lie in the bytes of a line.

    A line holds 4 bytes of each of a panel's rows, and a quad is 4 neighbouring columns.
    """

    line: int
    line_bit: int
    width: int
    quad: int
    quad_bit: int


def _unchanged(values: Tensor) -> Tensor:
    return values


@dataclasses.dataclass(frozen=True)
class Format:
    bits: float
    """For each weight, without the scales."""
    kernel: str = "int_linear"
    fit_for_vocabulary: bool = False
    """Every token passes through the embedding and the head, and nothing averages their error."""

    # How codes are stored.
    code_type: torch.dtype = torch.uint8
    fields: tuple[BitField, ...] = ()
    """For codes of less than a byte."""
    recode: Callable[[Any], Any] = _unchanged
    """Turns the codes' bytes into the stored ones, and back. A trellis's takes an int too."""
    stream_group: int = 0
    """If not 0, there are no panels, but NUQ's stream. No cut may part a group of this many."""

    # An integer format.
    levels: tuple[int, ...] = ()
    """The multiple of its group's scale that each code stands for."""
    reaches: tuple[float, ...] = ()
    """The levels at which rounding tries a group's largest weight. Below 0, the grid mirrors."""
    noise: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """For each size of group, the mean squared error on unit Gaussians. 0 stands for a row."""
    trellis_spread: float = 0
    """If not 0, the codes are trellis.py's, and suit Gaussians of this deviation in levels."""

    # The grid of another quantiser, which fxlathe stores and runs but does not round to.
    grid: tuple[float, ...] = ()
    """What each code stands for, less its group's zero point, in units of its scale."""
    grid_steps: int = 1
    """A product rounds the grid to multiples of one over this."""

    # A float format.
    scaled: bool = False
    """Whether one scale brings the weight into SFP's range."""
    encode: Callable[[Tensor], Tensor] = _unchanged
    decode: Callable[[Tensor], Tensor] = _unchanged


_NIBBLES = (BitField(0, 0, 4, 0, 0), BitField(0, 4, 4, 1, 0))
_TAIL = (25, 27, 29, 32, 35, 40, 46, 56)


def _twos_complement(codes: Tensor) -> Tensor:
    return codes ^ 0x80


def _planes(bits: int) -> tuple[BitField, ...]:
    """Line 0 has bit 0 of each code, and the other lines what lies above its parity."""
    places = [(quad, quad // 2 + quad % 2 * 4) for quad in range(8)]
    return (
        *(BitField(0, at, 1, quad, 0) for quad, at in places),
        *(BitField(1 + at % (bits - 1), at - at % (bits - 1), bits - 1, q, 2) for q, at in places),
    )


FORMATS = {
    "bf16": Format(
        bits=16,
        kernel="float_linear",
        fit_for_vocabulary=True,
        code_type=torch.bfloat16,
        encode=Tensor.bfloat16,
    ),
    "sfp": Format(
        bits=8,
        kernel="float_linear",
        fit_for_vocabulary=True,
        recode=lambda codes: codes.masked_fill(codes == 0x80, 0),  # The kernels know no -0.
        scaled=True,
        encode=sfp.encode,
        decode=sfp.values_of,
    ),
    "int8": Format(
        bits=8,
        fit_for_vocabulary=True,
        recode=_twos_complement,
        levels=tuple(range(-128, 128)),
        reaches=(-128, -130, -133, -137),
        noise={0: 5.4e-5},
    ),
    "int6": Format(
        bits=6,
        fields=(
            *(BitField(i, 0, 6, i, 0) for i in range(3)),
            *(BitField(i, 6, 2, 3, 2 * i) for i in range(3)),
        ),
        levels=tuple(range(-32, 32)),
        reaches=(-33, -32.5, -32, -31.5, -31, -30.5, -30, 31.3, 30.7, 30),
        noise={128: 6.1e-4, 64: 5.0e-4, 32: 3.9e-4},
    ),
    "int5": Format(
        bits=5,
        fields=(
            *(BitField(i, 0, 5, i, 0) for i in range(5)),
            *(BitField(i, 5, 3, 5 + i, 0) for i in range(3)),
            *(BitField(3 + i, 5, 2, 5 + i, 3) for i in range(2)),
            *(BitField(3 + i, 7, 1, 7, 3 + i) for i in range(2)),
        ),
        levels=tuple(range(-16, 16)),
        reaches=(-17, -16.6, -16.3, -16, -15.7, -15.3, -15, -14.5, 15.4, 15, 14.6),
        noise={128: 2.4e-3, 64: 2.0e-3, 32: 1.6e-3},
    ),
    "int5t": Format(
        bits=5,
        fields=_planes(5),
        recode=lambda codes: (55 - codes) & 63,  # The 16 uneven levels come last.
        levels=(*(-1 - level for level in reversed(_TAIL)), *range(-24, 24), *_TAIL),
        noise={0: 1.68e-3},
        trellis_spread=15.6,
    ),
    "int4": Format(
        bits=4,
        fields=_NIBBLES,
        levels=(-32, -23, -18, -14, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 28),
        reaches=(*(-38 + 1.25 * i for i in range(10)), *(33 - 1.1 * i for i in range(10))),
        noise={128: 7.4e-3, 64: 6.5e-3, 32: 5.4e-3},
    ),
    "int4t": Format(
        bits=4,
        fields=(
            *(BitField(0, 4 * quad, 3, quad, 2) for quad in range(2)),
            *(BitField(0, 4 * quad + 3, 1, quad, 0) for quad in range(2)),
        ),
        levels=(-29, -24, -20, -17, -15, -13, -11, *range(-9, 9), 10, 12, 14, 16, 19, 23, 29),
        noise={0: 6.2e-3},
        trellis_spread=9.56,
    ),
    "int3": Format(
        bits=3,
        fields=_planes(3),
        levels=(-32, -23, -17, -13, -10, -7, -4, -2, 1, 3, 6, 9, 12, 16, 22, 31),
        noise={0: 2.3e-2},
        trellis_spread=12.56,
    ),
    "int2": Format(
        bits=2,
        fields=_planes(2),
        levels=(-30, -17, -9, -3, 3, 9, 17, 30),
        noise={0: 8.5e-2},
        trellis_spread=16.04,
    ),
    "nuq": Format(
        bits=4.5,
        kernel="nuq_linear",
        stream_group=nuq.GROUP,
        scaled=True,
        encode=nuq.encode,
        decode=sfp.values_of,
    ),
}


def _nibble_grid(*grid: float, steps: int = 1) -> Format:
    return Format(bits=4, kernel="grid_linear", fields=_NIBBLES, grid=grid, grid_steps=steps)


GRIDS = {
    "q8": Format(
        bits=8, kernel="grid_linear", recode=_twos_complement, grid=tuple(range(-128, 128))
    ),
    "q4": _nibble_grid(*range(-8, 8)),
    "fp4": _nibble_grid(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "iq4": _nibble_grid(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "nf4": _nibble_grid(
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
        steps=127,
    ),
}

INTEGER_FORMATS = tuple(name for name, format in FORMATS.items() if format.levels)


def format_named(name: str) -> Format:
    if (found := FORMATS.get(name) or GRIDS.get(name)) is None:
        raise ValueError(f"unknown format {name!r}: use one of {', '.join(FORMATS)}.")
    return found
