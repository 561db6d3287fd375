"""A GGUF file's tensors. The gguf library decodes those that have no grid here."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.quantised.gguf_header import header_of, parts_of
from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.formats.grids import Grid, with_minimums

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


# Each of these takes blocks as uint8 [rows, blocks, bytes].
def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16)


def _nibbles(data: Tensor, run: int = 16) -> Tensor:
    """Each `run` bytes hold so many columns in their low halves, and the next in the high ones."""
    runs = data.unflatten(-1, (-1, run))
    return torch.cat([runs & 15, runs >> 4], -1).flatten(1)


def _scaled_nibbles(format: str, blocks: Tensor) -> Grid:
    return Grid(format, _nibbles(blocks[..., 2:]), _half(blocks, 0).flatten(1), 32)


def _q8_0(blocks: Tensor) -> Grid:
    return Grid("q8", (blocks[..., 2:] ^ 0x80).flatten(1), _half(blocks, 0).flatten(1), 32)


def _mxfp4(blocks: Tensor) -> Grid:
    scales = (blocks[..., 0].double() - 128).exp2().bfloat16()
    return Grid("fp4", _nibbles(blocks[..., 1:]), scales, 32)


def _q4_1(blocks: Tensor) -> Grid:
    scales, minimums = (_half(blocks, at).float().flatten(1) for at in (0, 2))
    return with_minimums(_nibbles(blocks[..., 4:]), scales, minimums)


def _q4_k(blocks: Tensor) -> Grid:
    steps, depths, rest = blocks[..., 4:16].split(4, -1)
    steps = torch.cat([steps & 63, rest & 15 | steps >> 6 << 4], -1)
    depths = torch.cat([depths & 63, rest >> 4 | depths >> 6 << 4], -1)
    scales, minimums = _half(blocks, 0).float() * steps, -_half(blocks, 2).float() * depths
    return with_minimums(_nibbles(blocks[..., 16:], 32), scales.flatten(1), minimums.flatten(1))


def _iq4_xs(blocks: Tensor) -> Grid:
    high = torch.stack([blocks[..., 2:4] >> at & 3 for at in (0, 2, 4, 6)], -1).flatten(-2)
    low = torch.stack([blocks[..., 4:8] & 15, blocks[..., 4:8] >> 4], -1).flatten(-2)
    scales = _half(blocks, 0).float() * ((low | high << 4).float() - 32)
    return Grid("iq4", _nibbles(blocks[..., 8:]), scales.half().flatten(1), 32)


_EXACT: dict[str, Callable[[Tensor], Grid]] = {
    "Q4_0": functools.partial(_scaled_nibbles, "q4"),
    "IQ4_NL": functools.partial(_scaled_nibbles, "iq4"),
    "Q8_0": _q8_0,
    "MXFP4": _mxfp4,
}
_ROUNDED_SCALES = {"Q4_1": _q4_1, "Q4_K": _q4_k, "IQ4_XS": _iq4_xs}


def _tensor(path: Path, kind: Any, shape: list[int], offset: int) -> Tensor:
    gguf, (*outer, cols) = library("gguf"), shape
    block, size = gguf.GGML_QUANT_SIZES[kind]
    rows = math.prod(outer)
    data = StoredTensor(path, offset, (rows, cols // block, size))

    def read(start: int, stop: int) -> Tensor | Grid:
        blocks = data.rows(start, stop).read()
        if kind.name in _FLOATS:
            return blocks.flatten(1).view(_FLOATS[kind.name])
        if to_grid := (_EXACT | _ROUNDED_SCALES).get(kind.name):
            return to_grid(blocks)
        try:
            return torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind))
        except NotImplementedError:
            raise ValueError(f"the gguf library cannot decode {kind.name}") from None

    name = None if kind.name in _FLOATS else kind.name
    stored = Stored(rows, cols, read, name, 8 * size / block, kind.name not in _ROUNDED_SCALES)
    weight = LazyWeight.of(stored, torch.float32, outer or [1])
    return weight if outer else weight.read().view(shape)


class GgufFile:
    """With its other parts, if it is split. Matrices are lazy, and all tensors are float32."""

    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        for part in map(path.with_name, reversed(parts_of(path.name))):
            if not part.is_file():
                raise FileNotFoundError(f"{path} is part of a model, and {part.name} is missing.")
            metadata, tensors = header_of(part)
            self.metadata |= metadata
            self.tensors |= {name: _tensor(part, *rest) for name, *rest in tensors}
