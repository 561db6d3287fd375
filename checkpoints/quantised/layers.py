"""One module's stored tensors, and what the readers of all quantisers do with them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored, decoded_once
from fxlathe.formats.grids import Grid

Settings = dict[str, Any]


@dataclasses.dataclass
class Layer:
    """The tensors of one module. A reader takes out those that it uses."""

    name: str
    tensors: dict[str, StoredTensor]
    settings: Settings
    module: nn.Module | None

    def take(self, *names: str) -> list[StoredTensor]:
        if lacking := [name for name in names if name not in self.tensors]:
            raise ValueError(f"it has no {lacking[0]}")
        return [self.tensors.pop(name) for name in names]


Reader = Callable[[Layer], dict[str, Tensor]]


def whole_weight(
    layer: Layer, kind: str, bits: float, shape: Any, decode: Callable[[], Tensor | Grid]
) -> dict[str, Tensor]:
    """`decode` gives the whole matrix, with a row for each output."""

    def read(start: int, stop: int) -> Tensor | Grid:
        try:
            whole = decoded_once(decode)
        except (RuntimeError, IndexError, KeyError, AssertionError) as error:
            raise ValueError(
                f"the tensors of {layer.name} do not fit each other ({error})"
            ) from None
        if tuple((whole.codes if isinstance(whole, Grid) else whole).shape) != tuple(shape):
            raise ValueError(f"the tensors of {layer.name} do not give the shape {tuple(shape)}")
        return whole.rows(slice(start, stop)) if isinstance(whole, Grid) else whole[start:stop]

    weight = LazyWeight.of(Stored(*shape, read, kind, bits), torch.float32)  # type: ignore[call-arg]
    is_transposed = hasattr(layer.module, "nf")  # transformers' Conv1D.
    return {"weight": weight.t() if is_transposed else weight}


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The fields of each row, which is one little-endian stream of bits."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        parts = [data >> at & (1 << bits) - 1 for at in range(0, 8, bits)]
        return torch.stack(parts, -1).flatten(-2)
    eights = torch.unflatten(data, -1, (-1, bits)).long() << torch.arange(0, 8 * bits, 8)
    fields = eights.sum(-1, keepdim=True) >> torch.arange(0, 8 * bits, bits) & (1 << bits) - 1
    return fields.byte().flatten(-2)


def group_of(stated: int | None, cols: int, groups: int) -> int:
    """Single layers may have settings of their own, so their tensors come first."""
    stated = stated or -1
    if not (fits := stated > 0 and -(-cols // stated) == groups) and cols % groups:
        raise ValueError(f"its {groups} scales a row do not fit a group_size of {stated}")
    return int(stated) if fits else cols // groups
