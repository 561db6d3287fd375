"""A layout and the tiles of its product, as the constants that the Triton kernels take."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats.layout import PANEL_ROWS, STEP_COLS, Layout
from fxlathe.formats.panels import sections
from fxlathe.formats.table import Format
from fxlathe.kernels.gpu import Constants, span_for

_QUADS = STEP_COLS // 4
_STAGE_BYTES = 32 << 10  # Shared memory holds three, and the smallest GPUs have 99 kB of it.


@dataclasses.dataclass(frozen=True)
class Packing(Constants):
    """A layout without its rows, so that one compiled kernel serves any number of them."""

    kind: str
    """"int", "grid", or a float format's name."""
    rounds_inputs: bool
    cols: int
    steps: int
    """Of 32 columns, in a padded row."""
    lines: int
    """That a step takes in a panel."""
    table: tuple[int, ...]
    """The level that each nibble names, as words of four signed bytes. See `_table`."""
    table_words: int
    trellis: bool
    shifts: tuple[int, ...]
    masks: tuple[int, ...]
    """For each quad of a step and each line: how far down its bits move, and where to."""
    lowest: int
    """The level of code 0."""
    grid: tuple[float, ...]
    rounded_grid: tuple[int, ...]
    """Both only if `table` has to round it."""
    grid_steps: int
    groups: int
    block: int
    scale_type: torch.dtype
    zeros: int
    ordered: bool
    input_scales: int
    panel_bytes: int
    panel_scale_bytes: int


def _is_looked_up(spec: Format) -> bool:
    return spec.bits == 4 or bool(spec.trellis_spread)


def _table(spec: Format, levels: list[int]) -> tuple[int, ...]:
    """8 levels are there twice. More than 16 are sorted by the two low bits of their codes."""
    if len(levels) > 16:
        codes = sorted(range(len(levels)), key=lambda code: code % 4)
        levels = [levels[spec.recode(code)] for code in codes]
    entries = bytes(level & 255 for level in levels) * (2 if len(levels) == 8 else 1)
    return tuple(memoryview(entries).cast("i"))


def _moves(spec: Format) -> dict[str, Any]:
    count, fields = int(spec.bits), () if _is_looked_up(spec) else spec.fields
    shifts, masks = ([0] * (count * _QUADS if fields else 0) for _ in range(2))
    quads = 1 + max((field.quad for field in fields), default=0)
    for first, field in itertools.product(range(0, _QUADS, quads), fields):
        at = (first + field.quad) * count + first * count // _QUADS + field.line
        shifts[at] = field.line_bit - field.quad_bit
        masks[at] = ((1 << field.width) - 1 << field.quad_bit) * 0x01010101
    return {"shifts": tuple(shifts), "masks": tuple(masks)}


@functools.lru_cache(maxsize=4096)
def packing_of(layout: Layout) -> Packing:
    spec, panels = layout.spec, layout.padded_rows // PANEL_ROWS
    levels = [round(level * spec.grid_steps) for level in spec.levels or spec.grid]
    table = _table(spec, levels) if _is_looked_up(spec) else ()
    steps = layout.padded_cols // STEP_COLS
    return Packing(
        kind="int" if layout.is_integer else "grid" if layout.is_grid else layout.format,
        rounds_inputs=layout.rounds_inputs,
        cols=layout.cols,
        steps=steps,
        lines=0 if spec.stream_group else int(spec.bits),
        table=table,
        table_words=len(table),
        trellis=bool(spec.trellis_spread),
        **_moves(spec),
        lowest=next(iter(levels), 0),
        grid=spec.grid if spec.grid_steps > 1 else (),
        rounded_grid=tuple(levels) if spec.grid_steps > 1 else (),
        grid_steps=spec.grid_steps,
        groups=layout.groups,
        block=layout.block,
        scale_type=layout.scale_type,
        zeros=int(layout.zeros),
        ordered=layout.ordered,
        input_scales=steps if layout.is_grid else 1,
        panel_bytes=layout.scales_offset // panels,
        panel_scale_bytes=layout.scales_bytes // panels,
    )


@dataclasses.dataclass(frozen=True)
class Tiling(Constants):
    """What a program takes at a time."""

    rows: int
    inputs: int
    steps: int
    slices: int
    warps: int


@functools.lru_cache(maxsize=4096)
def tiling_for(packing: Packing, inputs: int, gate: bool = False) -> Tiling:
    """For a power of two of inputs. Few leave the rows as the only way to fill the GPU."""
    if inputs == 1:
        steps = span_for(packing.steps, 64)
        return Tiling(PANEL_ROWS, 1, steps, 1, max(steps // 8, 1))
    # The sums of a tile's steps take one scale of the weight's, and one of the input's.
    steps = math.gcd(packing.steps // packing.groups, 4) if packing.kind == "int" else 1
    if inputs > 32:
        # A gate's first result stays in registers, as do a grid's scales and a float's parts.
        inputs = min(inputs, 128 if packing.kind == "int" and not gate else 64)
        return Tiling(128, inputs, steps, 1, 8)
    inputs, input_bytes = max(inputs, 16), STEP_COLS * (1 if packing.rounds_inputs else 4)
    each = steps * (2 * packing.panel_bytes // packing.steps + inputs * input_bytes)
    most = 8 if inputs <= 16 * steps else 4  # Or the sums would not fit the registers.
    slices = span_for(packing.steps // steps, min(span_for(_STAGE_BYTES // each + 1) // 2, most))
    # A thread that has under four rows of levels passes them on a byte at a time.
    warps = max(slices * steps // 4, min(slices, 2)) if packing.rounds_inputs else slices
    return Tiling(2 * PANEL_ROWS, inputs, steps, slices, warps)


def made_up_weight(layout: Layout, random: torch.Generator, tile: int) -> tuple[Tensor, Layout]:
    """Random bytes for a whole `tile` of rows, and for one as ragged as this layout's last."""
    layout = dataclasses.replace(layout, rows=min(layout.rows, tile + (layout.rows - 1) % tile + 1))

    def uniform(like: Tensor) -> Tensor:
        signed = torch.rand(like.shape, generator=random, dtype=torch.float32, device="cpu") - 0.5
        return signed + signed.sign() / 2

    data = torch.randint(256, (layout.nbytes,), generator=random, dtype=torch.uint8, device="cpu")
    codes, scales, *channels = sections(layout, data)
    if layout.spec.code_type.is_floating_point:
        codes.view(layout.spec.code_type).copy_(uniform(codes.view(layout.spec.code_type)))
    scales = scales.view(layout.scale_type if layout.rounds_inputs else torch.float32)
    largest = max(map(abs, layout.spec.levels or layout.spec.grid or (1,)))
    scales.copy_(uniform(scales) / (largest * layout.cols**0.5))
    if layout.zeros:
        scales[:, 1::2] = uniform(scales[:, 1::2]) * largest / 2
    for section in (each.view(layout.channel_type or torch.uint8).flatten() for each in channels):
        if layout.ordered:
            section.copy_(torch.arange(len(section), device="cpu"))
            section[: layout.cols] = torch.randperm(layout.cols, generator=random, device="cpu")
        else:
            section.copy_(uniform(section))
    return data, layout
