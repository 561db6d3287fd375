"""Packs a model's weight without calibration."""

import torch
from torch import Tensor

from fxlathe.compression.discover import Weight
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.profiles import Profile
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack


def check_finite(weight: Tensor, name: str) -> None:
    """Raises unless the weight has values, and finite ones."""
    if weight.is_meta:
        raise ValueError(
            f"{name} is on the meta device, so it has no values to compress. Load the "
            "weights first, or give the skeleton to fxlathe.load."
        )
    if not all(extreme.float().isfinite() for extreme in weight.detach().aminmax()):
        raise ValueError(
            f"{name} holds NaN or infinite values, which no format can store. "
            f"Mend it, or keep it dense with overrides={{{name!r}: None}}."
        )


def default_layout(weight: Weight, format: str, rotate: bool) -> Layout:
    *_, rows, cols = weight.values().shape
    return Layout.choose(format, rows, cols, rotate=rotate)


def pack_nearest(weight: Weight, layout: Layout, profile: Profile | None = None) -> PackedWeight:
    values = weight.values()
    fitting = profile.values if profile and profile.form == weight.form else None
    # An inference tensor could not take a later `load_state_dict`.
    with torch.inference_mode(False), torch.autocast(values.device.type, enabled=False):
        return PackedWeight(layout, pack(values, str(layout), fitting), weight.form.transposed)
