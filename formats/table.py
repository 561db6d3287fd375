"""The weight formats, one record each. docs/formats.md gives their bytes.

Each has a struct of the same name in kernels/csrc/linear/formats.h, which decodes it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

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
    recode: Callable[[Tensor], Tensor] = _unchanged
    """Turns the codes' bytes into the stored ones, and back."""
    stream_group: int = 0
    """If not 0, there are no panels, but NUQ's stream. No cut may part a group of this many."""

    # An integer format.
    levels: tuple[int, ...] = ()
    """The multiple of its group's scale that each code stands for."""
    reaches: tuple[float, ...] = ()
    """The levels at which rounding tries a group's largest weight. Below 0, the grid mirrors."""
    noise: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """For each size of group, the mean squared error on unit Gaussians. 0 stands for a row."""

    # A float format.
    scaled: bool = False
    """Whether one scale brings the weight into SFP's range."""
    encode: Callable[[Tensor], Tensor] = _unchanged
    decode: Callable[[Tensor], Tensor] = _unchanged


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
        recode=lambda codes: codes ^ 0x80,  # Two's complement.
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
    "int4": Format(
        bits=4,
        fields=(BitField(0, 0, 4, 0, 0), BitField(0, 4, 4, 1, 0)),
        levels=(-32, -23, -18, -14, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 28),
        reaches=(*(-38 + 1.25 * i for i in range(10)), *(33 - 1.1 * i for i in range(10))),
        noise={128: 7.4e-3, 64: 6.5e-3, 32: 5.4e-3},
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

INTEGER_FORMATS = tuple(name for name, format in FORMATS.items() if format.levels)


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: use one of {', '.join(FORMATS)}.")
    return FORMATS[name]
