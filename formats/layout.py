"""How one weight matrix is packed into one byte buffer. docs/formats.md gives the bytes."""

import dataclasses
import functools
import re

import torch

from fxlathe.formats.table import Format, format_named

PANEL_ROWS = 16
STEP_COLS = 32
ALIGNMENT = 64
GRID_GROUPS = (0, 32, 64, 128, 256, 512, 1024)

_LARGEST_BLOCK = 1024
_WIDE_GROUPS_FROM = 2048
_SPELLING = re.compile(
    r"([a-z0-9]+):(\d{1,12})x(\d{1,12})(?::g(\d{1,12}))?(?::h(\d{1,12}))?"
    r"(?::(f16|f32))?(:zeros)?(:ordered)?"
)
_SCALE_TYPES = {None: torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_SCALE_NAMES = {dtype: name for name, dtype in _SCALE_TYPES.items()}


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclasses.dataclass(frozen=True)
class Layout:
    """A [rows, cols] weight in one format. Ops take it as a string, such as `int4:96x576:g64:h64`.

    An integer format stands for `((levels * scales) @ H) * channels`: H is a normalised Hadamard
    matrix on each `block` columns, and `channels` holds a sign and a smoothing factor per column.
    A grid stands for `(grid - zeros) * scales`.
    """

    format: str
    rows: int
    cols: int
    group: int = 0
    """Columns that share a scale; 0 where a row has one, and in the float formats."""
    block: int = 1
    scale_type: torch.dtype = torch.bfloat16
    zeros: bool = False
    """Whether each group of a grid has a zero point."""
    ordered: bool = False
    """Whether a grid's columns are stored in another order, which brings each group together."""

    def __post_init__(self) -> None:
        groups = GRID_GROUPS if self.is_grid else tuple(sorted(self.spec.noise)) or (0,)
        if not self.is_grid and (self.zeros or self.ordered or self.scale_type != torch.bfloat16):
            raise ValueError(f"{self.format} has no zero points, order or choice of scale type.")
        if self.rows < 1 or self.cols < 1:
            raise ValueError(f"cannot pack an empty weight, of shape {self.rows} x {self.cols}.")
        if self.group not in groups:
            raise ValueError(f"{self.format} takes a group in {groups}, not {self.group}.")
        if self.block < 1 or self.block & (self.block - 1):
            raise ValueError(f"a Hadamard block must be a power of two, not {self.block}.")
        if self.block > 1 and not self.is_integer:
            raise ValueError(f"{self.format} holds no rotation: give it a block of 1.")

    @classmethod
    def choose(cls, format: str, rows: int, cols: int, rotate: bool = True) -> "Layout":
        """The default group and block for a weight of this shape."""
        groups = format_named(format).noise
        if not groups or cols < 1:
            return cls(format, rows, cols)
        # Zero columns cost little, and give every width a block that really mixes. Without a block,
        # a group must not pad either: layers that read one input are calibrated at one width.
        padded = round_up(cols, 64 if rotate and cols > STEP_COLS else STEP_COLS)
        dividing = padded & -padded
        group = 0 if 0 in groups else min(dividing, 128 if cols >= _WIDE_GROUPS_FROM else 64)
        return cls(format, rows, cols, group, min(dividing, _LARGEST_BLOCK) if rotate else 1)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> "Layout":
        found = _SPELLING.fullmatch(text)
        if found is None:
            raise ValueError(f"{text!r} is not a layout, which reads like 'int4:96x576:g64:h64'.")
        name, rows, cols, group, block, scale, zeros, ordered = found.groups()
        sizes = int(rows), int(cols), int(group or 0), int(block or 1)
        return Layout(name, *sizes, _SCALE_TYPES[scale], bool(zeros), bool(ordered))

    def __str__(self) -> str:
        group = f":g{self.group}" if self.group else ""
        block = f":h{self.block}" if self.block > 1 else ""
        scale = f":{name}" if (name := _SCALE_NAMES[self.scale_type]) else ""
        flags = ":zeros" * self.zeros + ":ordered" * self.ordered
        return f"{self.format}:{self.rows}x{self.cols}{group}{block}{scale}{flags}"

    @property
    def spec(self) -> Format:
        return format_named(self.format)

    @property
    def is_integer(self) -> bool:
        return bool(self.spec.levels)

    @property
    def is_grid(self) -> bool:
        return bool(self.spec.grid)

    @property
    def rounds_inputs(self) -> bool:
        """Whether its products are of int8, and its scales belong to rows."""
        return self.is_integer or self.is_grid

    @functools.cached_property
    def shape_argument(self) -> dict[str, str | int]:
        """The `shape` that the kernels take."""
        sizes = {"cols": self.cols, "group": self.group, "block": self.block}
        flags = {"zeros": int(self.zeros), "ordered": int(self.ordered)}
        scale_type = str(self.scale_type).removeprefix("torch.")
        return {"format": self.format, **sizes, "scale_type": scale_type, **flags}

    @property
    def column_unit(self) -> int:
        """Cuts between columns must fall on multiples of this; between rows, of PANEL_ROWS."""
        return max(STEP_COLS, self.group, self.block)

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, PANEL_ROWS)

    @property
    def padded_cols(self) -> int:
        return round_up(self.cols, self.column_unit)

    @property
    def groups(self) -> int:
        """Scales per row of an integer format or a grid."""
        return self.padded_cols // self.group if self.group else 1

    @property
    def scales_offset(self) -> int:
        return int(self.padded_rows * self.padded_cols * self.spec.bits) // 8

    @property
    def scales_bytes(self) -> int:
        each = self.scale_type.itemsize * (1 + self.zeros)
        return each * self.padded_rows * self.groups if self.rounds_inputs else 4

    @property
    def channels_offset(self) -> int:
        return self.scales_offset + round_up(self.scales_bytes, ALIGNMENT)

    @property
    def channel_type(self) -> torch.dtype | None:
        """Of the last section, which has a factor or a grid's order for each column."""
        return torch.bfloat16 if self.is_integer else torch.int32 if self.ordered else None

    @functools.cached_property
    def nbytes(self) -> int:
        each = self.channel_type.itemsize if self.channel_type else 0
        return self.channels_offset + each * self.padded_cols

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / (self.rows * self.cols)
