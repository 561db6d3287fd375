"""NUQ, gemma.cpp's 4.5-bit format: each 256 values share 16 SFP centres, chosen optimally.

A stream is either interleaved (gemma.cpp since 2025: each group's table, then its indices) or
not (2024: all tables, then all indices). Nothing in it tells which.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fxlathe.formats import sfp
from fxlathe.kernels import native

GROUP = 256
TABLE_BYTES = 16
GROUP_BYTES = TABLE_BYTES + GROUP // 2


def stream_size(count: int, *, interleaved: bool = True) -> int:
    """The bytes that `count` values take."""
    tables = -(-count // GROUP) * TABLE_BYTES
    if interleaved:
        return tables + (count + 1) // 2
    if count % GROUP:
        raise ValueError(
            f"a NUQ stream that is not interleaved holds a multiple of {GROUP} values, not {count}."
        )
    return tables + -tables % 64 + count // 2


def count_in(size: int, *, interleaved: bool = True) -> int:
    """The most values that a stream of `size` bytes holds. Raises if no stream has that size."""
    groups, rest = divmod(size, GROUP_BYTES)
    count = groups * GROUP + (2 * max(rest - TABLE_BYTES, 0) if interleaved else 0)
    if stream_size(count, interleaved=interleaved) != size:
        raise ValueError(f"no NUQ stream with interleaved={interleaved} has {size} bytes.")
    return count


def encode(x: Tensor, *, interleaved: bool = True) -> Tensor:
    """The flattened values as a uint8 stream, the same as gemma.cpp's. No scale is applied.

    Raises ValueError if a magnitude is 1.9375 or more, or is not a number.
    """
    values = sfp.plain_values(x).flatten().float()
    count = values.numel()
    size = stream_size(count, interleaved=interleaved)
    if count and not all(abs(bound) < sfp.LIMIT for bound in values.aminmax()):
        raise sfp.out_of_range_error(values)
    if short := count % GROUP:
        values = torch.cat((values, values[-short:].max().expand(GROUP - short)))
    groups = values.numel() // GROUP
    centres = values.new_empty(groups, TABLE_BYTES)
    nibbles = values.new_empty(groups, GROUP // 2, dtype=torch.uint8)
    outputs = {"centres": centres, "nibbles": nibbles}
    native.run("nuq_cluster", x=values, groups=groups, interleaved=bool(interleaved), **outputs)
    tables = sfp.encode(centres)
    if interleaved:
        return torch.cat((tables, nibbles), 1).flatten()[:size].to(x.device)
    padded = pad(tables.flatten(), (0, size - groups * GROUP_BYTES))
    return torch.cat((padded, nibbles.flatten())).to(x.device)


def decode(
    stream: Tensor, shape: int | Sequence[int] | None = None, *, interleaved: bool = True
) -> Tensor:
    """The f32 values of a stream. Without `shape` they are flat, and an odd count rounds up."""
    sfp.check_bytes(stream, "NUQ")
    if shape is None:
        shape = count_in(stream.numel(), interleaved=interleaved)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    count = math.prod(shape)
    size = stream_size(count, interleaved=interleaved)
    if size != stream.numel():
        raise ValueError(f"{count} values take {size} bytes as NUQ, not {stream.numel()}.")
    groups = groups_of(stream.flatten(), count, interleaved=interleaved)
    return sfp.decode(sfp_codes(groups)[:count]).view(shape)


def groups_of(stream: Tensor, count: int, *, interleaved: bool = True) -> Tensor:
    """A stream as [groups, 144]: each row a table and its indices, a short last one padded."""
    groups = -(-count // GROUP)
    if interleaved:
        return pad(stream, (0, groups * GROUP_BYTES - stream.numel())).view(groups, GROUP_BYTES)
    tables = stream[: groups * TABLE_BYTES].view(groups, TABLE_BYTES)
    return torch.cat((tables, stream[stream.numel() - count // 2 :].view(groups, GROUP // 2)), 1)


def sfp_codes(groups: Tensor) -> Tensor:
    """The SFP code of every value, flat, for whole groups of an interleaved stream."""
    pieces = []
    for piece in groups.view(-1, GROUP_BYTES).split(1 << 16):  # Bounds gather's int64 indices.
        nibbles = piece[:, TABLE_BYTES:]
        indices = torch.stack((nibbles & 15, nibbles >> 4), -1).flatten(1)
        pieces.append(piece.gather(1, indices.long()).flatten())
    return torch.cat(pieces)
