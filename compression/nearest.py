"""Packs a model's weight without calibration."""

import torch

from fxlathe.compression.discover import Weight
from fxlathe.compression.pack import pack
from fxlathe.compression.packed import PackedWeight
from fxlathe.kernels.layout import Layout


def check_weight(weight: Weight) -> None:
    """Raises unless the weight has values, and finite ones."""
    if weight.parameter.is_meta:
        raise ValueError(
            f"{weight.name} is on the meta device, so it has no values to compress. Load the "
            "weights first, or give the skeleton to fxlathe.load."
        )
    if not all(extreme.float().isfinite() for extreme in weight.parameter.detach().aminmax()):
        raise ValueError(
            f"{weight.name} holds NaN or infinite values, which no format can store. "
            f"Mend it, or keep it dense with overrides={{{weight.name!r}: None}}."
        )


def default_layout(weight: Weight, format: str, rotate: bool) -> Layout:
    rows, cols = weight.matrices()[0].shape
    return Layout.choose(format, rows, cols, rotate=rotate)


def joined(weight: Weight, layout: Layout, parts: list[torch.Tensor]) -> PackedWeight:
    """The packed weight that holds one buffer for each of `weight.matrices()`."""
    # An inference tensor could not take a later `load_state_dict`.
    with torch.inference_mode(False):
        data = torch.stack(parts) if weight.parameter.dim() == 3 else parts[0]
        return PackedWeight(
            layout, data.clone() if data.is_inference() else data, weight.transposed
        )


def pack_nearest(weight: Weight, layout: Layout) -> PackedWeight:
    return joined(weight, layout, [pack(matrix, str(layout)) for matrix in weight.matrices()])
