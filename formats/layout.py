"""How one weight matrix is packed into one byte buffer. docs/formats.md gives the bytes."""

import dataclasses
import functools
import re

PANEL_ROWS = 16
STEP_COLS = 32
ALIGNMENT = 64

BITS = {"bf16": 16, "sfp": 8, "int8": 8, "int6": 6, "int5": 5, "int4": 4, "nuq": 4}
"""Bits per code, in the order of `Format` in formats.h. NUQ has kernels of its own."""

FORMATS = tuple(BITS)

LEVELS = {
    "int8": tuple(range(-128, 128)),
    "int6": tuple(range(-32, 32)),
    "int5": tuple(range(-16, 16)),
    "int4": (-32, -23, -18, -14, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 28),
}
"""The multiple of its group's scale that each code of an integer format stands for."""

GROUPS = (32, 64, 128)
_LARGEST_BLOCK = 1024
_WIDE_GROUPS_FROM = 2048
_SPELLING = re.compile(r"([a-z0-9]+):(\d{1,12})x(\d{1,12})(?::g(\d{1,12}))?(?::h(\d{1,12}))?")


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclasses.dataclass(frozen=True)
class Layout:
    """A [rows, cols] weight in one format. Ops take it as a string, such as `int4:96x576:g64:h64`.

    An integer format stands for `((levels * scales) @ H) * channels`: H is a normalised Hadamard
    matrix on each `block` columns, and `channels` holds a sign and a smoothing factor per column.
    """

    format: str
    rows: int
    cols: int
    group: int = 0
    """Columns that share a scale; 0 in int8, which has one per row, and in the float formats."""
    block: int = 1

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"unknown format {self.format!r}: use one of {', '.join(FORMATS)}.")
        if self.rows < 1 or self.cols < 1:
            raise ValueError(f"cannot pack an empty weight, of shape {self.rows} x {self.cols}.")
        groups = GROUPS if self.is_integer and self.format != "int8" else (0,)
        if self.group not in groups:
            raise ValueError(f"{self.format} takes a group in {groups}, not {self.group}.")
        if self.block < 1 or self.block & (self.block - 1):
            raise ValueError(f"a Hadamard block must be a power of two, not {self.block}.")
        if self.block > 1 and not self.is_integer:
            raise ValueError(f"{self.format} holds no rotation: give it a block of 1.")

    @classmethod
    def choose(cls, format: str, rows: int, cols: int, rotate: bool = True) -> "Layout":
        """The default group and block for a weight of this shape."""
        if format not in LEVELS or cols < 1:
            return cls(format, rows, cols)
        # Zero columns cost little, and give every width a block that really mixes.
        padded = STEP_COLS if cols <= STEP_COLS else _round_up(cols, 64)
        dividing = padded & -padded
        group = 0 if format == "int8" else min(dividing, 128 if cols >= _WIDE_GROUPS_FROM else 64)
        return cls(format, rows, cols, group, min(dividing, _LARGEST_BLOCK) if rotate else 1)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> "Layout":
        found = _SPELLING.fullmatch(text)
        if found is None:
            raise ValueError(f"{text!r} is not a layout, which reads like 'int4:96x576:g64:h64'.")
        name, rows, cols, group, block = found.groups()
        return Layout(name, int(rows), int(cols), int(group or 0), int(block or 1))

    def __str__(self) -> str:
        group = f":g{self.group}" if self.group else ""
        block = f":h{self.block}" if self.block > 1 else ""
        return f"{self.format}:{self.rows}x{self.cols}{group}{block}"

    @property
    def is_integer(self) -> bool:
        return self.format in LEVELS

    @property
    def column_unit(self) -> int:
        """Cuts between columns must fall on multiples of this; between rows, of PANEL_ROWS."""
        return max(STEP_COLS, self.group, self.block)

    @property
    def padded_rows(self) -> int:
        return _round_up(self.rows, PANEL_ROWS)

    @property
    def padded_cols(self) -> int:
        return _round_up(self.cols, self.column_unit)

    @property
    def groups(self) -> int:
        """Scales per row of an integer format."""
        return self.padded_cols // self.group if self.group else 1

    @property
    def scales_offset(self) -> int:
        count = self.padded_rows * self.padded_cols
        tables = count // 16 if self.format == "nuq" else 0
        return count * BITS[self.format] // 8 + tables

    @property
    def channels_offset(self) -> int:
        scales = 2 * self.padded_rows * self.groups if self.is_integer else 4
        return self.scales_offset + _round_up(scales, ALIGNMENT)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.channels_offset + (2 * self.padded_cols if self.is_integer else 0)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / (self.rows * self.cols)
