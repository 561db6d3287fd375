"""bitsandbytes: NF4, FP4 and LLM.int8."""

from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.quantised.layers import Layer, whole_weight
from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.formats.grids import Grid, evenly_spaced
from fxlathe.formats.table import GRIDS


def read_bitsandbytes(layer: Layer) -> dict[str, Tensor]:
    if "SCB" in layer.tensors:
        codes, peaks = layer.take("weight", "SCB")
        if (order := layer.tensors.pop("weight_format", None)) and order.read().any():
            raise ValueError("it is in the order of one kind of GPU. Save it with a newer release")

        def rows() -> Grid:
            unsigned = codes.read().view(torch.uint8) ^ 0x80
            return evenly_spaced(unsigned, 8, peaks.read()[:, None] / 127, codes.shape[1])

        return whole_weight(layer, "LLM.int8", 8, codes.shape, rows)
    names = [name for name in layer.tensors if name.startswith("weight.")]
    if not names:
        return {}
    functional, [codes] = library("bitsandbytes.functional"), layer.take("weight")
    parts = dict(zip(names, layer.take(*names), strict=True))

    def state() -> Any:
        return functional.QuantState.from_dict({n: t.read() for n, t in parts.items()}, "cpu")

    def decode() -> Tensor | Grid:
        own, data = state(), codes.read().view(torch.uint8)
        is_nf4 = own.code.tolist() == torch.tensor(GRIDS["nf4"].grid).tolist()
        if not is_nf4 or own.shape[1] % own.blocksize:  # Blocks may cross rows.
            own.dtype = torch.float32
            values: Tensor = functional.dequantize_4bit(data, own)
            return values
        peaks = own.absmax
        if own.nested:
            peaks = functional.dequantize_blockwise(peaks, own.state2) + own.offset
        nibbles = torch.stack([data >> 4, data & 15], -1).view(own.shape)
        return Grid("nf4", nibbles, peaks.float().view(len(nibbles), -1), own.blocksize)

    described = state()
    return whole_weight(layer, described.quant_type.upper(), 4, described.shape, decode)
