"""GPTQ and AWQ, which pack their codes in 32-bit words."""

import torch
from torch import Tensor

from fxlathe.checkpoints.quantised.layers import Layer, Settings, group_of, unpacked, whole_weight
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.formats.grids import Grid, evenly_spaced, regrouped

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(layer: Layer) -> dict[str, Tensor]:
    if "qweight" not in layer.tensors:
        return {}
    codes, zeros, scales = layer.take("qweight", "qzeros", "scales")
    groups, settings, rows = layer.tensors.pop("g_idx", None), layer.settings, scales.shape[1]
    bits = zeros.shape[1] * 8 * zeros.dtype.itemsize // rows
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"it has codes of {bits} bits, where 2, 3, 4 or 8 can be read")
    cols = codes.shape[0] * 8 * codes.dtype.itemsize // bits
    group = group_of(settings.get("group_size"), cols, scales.shape[0])

    def decode() -> Grid:
        words, one_less = zeros.read(), gptq_format(settings) == "gptq"
        # GPTQModel takes one from a word's zero points all at once, so a 0 borrows from the next.
        if one_less and bits != 3 and "gptqmodel" in str(settings.get("meta")):
            width, one_less = 8 * words.itemsize, False
            words += sum(1 << at for at in range(0, width, bits))
        points = (unpacked(words, bits) + one_less & (1 << bits) - 1).T
        grid = evenly_spaced(unpacked(codes.read().T, bits), bits, scales.read().T, group, points)
        return grid if groups is None else regrouped(grid, groups.read())

    # AutoGPTQ gave every layer a bias, whether or not the model has one.
    if "bias" in layer.tensors and not layer.tensors["bias"].read().any():
        del layer.tensors["bias"]
    return whole_weight(layer, f"GPTQ-{bits}", bits, (rows, cols), decode)


def gptq_format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def read_awq(layer: Layer) -> dict[str, Tensor]:
    if "qweight" not in layer.tensors:
        return {}
    codes, scales = layer.take("qweight", "scales")
    zeros, cols, rows = layer.tensors.pop("qzeros", None), codes.shape[0], scales.shape[1]
    group = group_of(layer.settings.get("group_size"), cols, scales.shape[0])

    def fields(words: StoredTensor) -> Tensor:
        eights = torch.unflatten(unpacked(words.read(), 4), 1, (-1, 8))
        return eights[..., _AWQ_ORDER].flatten(1).T

    def decode() -> Grid:
        points = None if zeros is None else fields(zeros)
        return evenly_spaced(fields(codes), 4, scales.read().T, group, points)

    return whole_weight(layer, "AWQ", 4, (rows, cols), decode)


def fold_activation_scales(stored: dict[str, StoredTensor], weights: dict[str, Tensor]) -> None:
    """Where an FFN has no gate, AWQ divides its activations. The next layer can do that instead."""
    for name in [name for name in stored if name.endswith(".scales")]:
        divisors, ffn = stored.pop(name).read().float(), name.rsplit(".", 2)[0]
        inside = (own for own in weights if own.startswith(f"{ffn}."))
        takers = [own for own in inside if weights[own].shape[1:] == divisors.shape]
        if len(takers) != 1:
            raise ValueError(f"no one layer takes the activations that {name} divides")
        if (divisors != 1).any():
            weights[takers[0]] = _divided(weights[takers[0]], divisors)


def _divided(weight: Tensor, divisors: Tensor) -> Tensor:
    rows, cols = weight.shape
    stored = Stored(rows, cols, lambda start, stop: weight[start:stop] / divisors, "scaled AWQ", 4)
    return LazyWeight.of(stored, torch.float32)
