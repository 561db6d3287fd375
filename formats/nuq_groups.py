"""A NUQ weight's buffer: the interleaved stream of the padded, row-major matrix, then a scale."""

import torch
from torch import Tensor

from fxlathe.formats.layout import Layout

GROUP = 256
TABLE_BYTES = 16
GROUP_BYTES = TABLE_BYTES + GROUP // 2


def sfp_codes(groups: Tensor) -> Tensor:
    """The SFP code of every value, flat, for groups of shape [count, GROUP_BYTES]."""
    pieces = []
    for piece in groups.split(1 << 16):  # Bounds the int64 indices that gather needs.
        nibbles = piece[:, TABLE_BYTES:]
        indices = torch.stack((nibbles & 15, nibbles >> 4), -1).flatten(1)
        pieces.append(piece.gather(1, indices.long()).flatten())
    return torch.cat(pieces)


def code_matrix(layout: Layout, data: Tensor) -> Tensor:
    """The SFP codes of a packed weight, as [rows, padded_cols]."""
    codes = sfp_codes(data[: layout.scales_offset].view(-1, GROUP_BYTES))
    return codes.view(layout.padded_rows, layout.padded_cols)[: layout.rows]


def assemble_stream(layout: Layout, stream: Tensor, scale: float) -> Tensor:
    """The packed buffer for the stream of a [rows, padded_cols] matrix."""
    data = stream.new_zeros(layout.nbytes)
    data[: len(stream)] = stream
    scale_bytes = torch.tensor([scale], dtype=torch.float32).view(torch.uint8)
    data[layout.scales_offset : layout.scales_offset + 4] = scale_bytes
    return data
