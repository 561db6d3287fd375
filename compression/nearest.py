"""Packs a model's weight without calibration."""

import torch

from fxlathe.compression.discover import Weight
from fxlathe.compression.options import Options
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.profiles import Profile
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack

_SIDE_TABLES_SHARE = 0.03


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


def chosen_layouts(weights: list[Weight], options: Options) -> dict[Weight, Layout]:
    """The layouts that `weights=` and `overrides=` ask for."""
    formats = {w: options.format_for(w.names, vocabulary=w.vocabulary) for w in weights}
    for table in _side_tables(weights):
        if formats[table] and options.override_for(table.names) is None:
            formats[table] = "bf16"
    return {w: default_layout(w, format, options.rotate) for w, format in formats.items() if format}


def _side_tables(weights: list[Weight]) -> list[Weight]:
    """The tables beside the largest, such as of positions, if together they are small.

    Their error can drown the features that they are added to, and narrowing them saves no time.
    """
    tables = sorted((w for w in weights if w.looked_up), key=lambda w: w.parameter.numel())
    side = [table for table in tables[:-1] if not table.multiplied]
    size, total = (sum(w.parameter.numel() for w in some) for some in (side, weights))
    return side if size <= _SIDE_TABLES_SHARE * total else []


def joined(weight: Weight, layout: Layout, parts: list[torch.Tensor]) -> PackedWeight:
    """The packed weight that holds one buffer for each of `weight.matrices()`."""
    # An inference tensor could not take a later `load_state_dict`.
    with torch.inference_mode(False):
        data = torch.stack(parts) if weight.parameter.dim() == 3 else parts[0]
        return PackedWeight(
            layout, data.clone() if data.is_inference() else data, weight.transposed
        )


def pack_nearest(weight: Weight, layout: Layout, profile: Profile | None = None) -> PackedWeight:
    values = weight.parameter.detach()
    fitting = profile.values if profile and profile.transposed == weight.transposed else None
    # An inference tensor could not take a later `load_state_dict`.
    with torch.inference_mode(False), torch.autocast(values.device.type, enabled=False):
        data = pack(values.mT if weight.transposed else values, str(layout), fitting)
    return PackedWeight(layout, data, weight.transposed)
