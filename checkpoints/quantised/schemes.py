"""compressed-tensors, whose config gives each layer a scheme."""

from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.quantised.floats import fp4_grid
from fxlathe.checkpoints.quantised.layers import Layer, whole_weight
from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.formats.grids import Grid, evenly_spaced, regrouped


def _scheme_of(layer: Layer) -> Any:
    groups = layer.settings["config_groups"].values()
    by_target = {target: each for each in groups for target in each["targets"]}
    module = layer.module or nn.Linear(1, 1, device="meta")  # One expert of a stack has none.
    matched = library("compressed_tensors.utils").match_targets(layer.name, module, by_target)
    if not matched:
        raise ValueError("it has scales, but the quantization_config has no scheme for it")
    group, schemes = by_target[matched[0]], library("compressed_tensors.quantization")
    # The tensors tell the order, and the library no longer takes every name for it.
    weights = group["weights"] | {"actorder": None}
    format = group.get("format") or layer.settings["format"]
    return schemes.QuantizationScheme(targets=matched, weights=weights, format=format)


def read_compressed_tensors(layer: Layer) -> dict[str, Tensor]:
    if "weight_scale" not in layer.tensors:
        return {}
    compressors, scheme = library("compressed_tensors.compressors"), _scheme_of(layer)
    args, format = scheme.weights, getattr(scheme.format, "value", scheme.format)
    names = [name for name in layer.tensors if name.startswith("weight")]
    if format == "dense":  # Its weights are rounded as it runs, from the dense ones that it holds.
        raise ValueError("it was saved without compression. Save it with save_compressed=True")
    parts = dict(zip(names, layer.take(*names), strict=True))
    codes = parts.get("weight_packed") or parts["weight"]
    shape = codes.shape[0], codes.shape[1] * (8 // args.num_bits if "fp4" in format else 1)
    if "weight_shape" in parts:
        shape = tuple(parts["weight_shape"].read().tolist())

    def decode() -> Tensor | Grid:
        own = {name: part.read() for name, part in parts.items()}
        if format == "mxfp4-pack-quantized":
            return fp4_grid(own["weight_packed"], own["weight_scale"])
        if args.type == "int" and args.strategy in ("group", "channel"):
            return _integers(own, args.num_bits, shape, args.group_size or shape[1])
        compressor = compressors.BaseCompressor.get_value_from_registry(format)
        if format in ("float-quantized", "int-quantized"):
            own["weight_scale"] = own["weight_scale"].float()  # It sets the result's type.
        values: Tensor = compressor.decompress(own, scheme)["weight"]
        return values

    family = format[:2].upper() * format.startswith(("mx", "nv"))
    kind = f"W{args.num_bits}" if args.type == "int" else f"{family}FP{args.num_bits}"
    return whole_weight(layer, kind, args.num_bits, shape, decode)


def _integers(own: dict[str, Tensor], bits: int, shape: Any, group: int) -> Grid:
    unpack = library("compressed_tensors.compressors").unpack_from_int32
    scales, zeros, codes = own["weight_scale"], own.get("weight_zero_point"), own.get("weight")
    if codes is None:
        codes = unpack(own["weight_packed"], bits, shape)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(zeros, bits, scales.shape, packed_dim=0)
    middle = 1 << bits - 1
    points = None if zeros is None else zeros.int() + middle
    group = group if group > 0 else shape[1]
    grid = evenly_spaced(codes.view(torch.uint8) + middle, bits, scales, group, points)
    groups = own.get("weight_g_idx")
    return grid if groups is None or groups.min() < 0 else regrouped(grid, groups)
