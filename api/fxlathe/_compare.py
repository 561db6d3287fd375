"""`fxlathe.compare`."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxlathe.compression.calibration.gradients import OnGradient, trace_gradients
from fxlathe.compression.calibration.probes import mask_for, real_positions
from fxlathe.compression.inputs import Batch, evaluating, float_outputs, items_of
from fxlathe.compression.modules import bits_per_weight, packed_weights
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.sources import View, Weight
from fxlathe.kernels.torch_private import original_module

_LAYERS_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class LayerError:
    name: str
    layout: str
    error: float
    """The relative error of its own output, on the dense model's inputs."""
    share: float
    """Its part of the error in the model's outputs, to first order. The shares add up to 1."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    error: float
    """|compressed - dense| / |dense| over all outputs."""
    max_error: float
    """The largest difference in one value."""
    cosine: float
    """The mean over the outputs' rows: vectors along the last axis."""
    min_cosine: float
    bits_per_weight: float
    layers: tuple[LayerError, ...]
    """The packed weights that ran, the costliest first."""

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "layers": list(map(dataclasses.asdict, self.layers))}

    def __str__(self) -> str:
        lines = [
            f"relative error {self.error:.4g} (largest difference {self.max_error:.4g}), "
            f"cosine {self.cosine:.5f} (lowest {self.min_cosine:.5f}), "
            f"{self.bits_per_weight:.2f} bits per weight"
        ]
        if shown := self.layers[:_LAYERS_SHOWN]:
            width = max(len(layer.name) for layer in shown)
            lines.append(f"share   error  {'weight':{width}}  layout")
            for x in shown:
                lines.append(f"{x.share:5.1%}  {x.error:6.4f}  {x.name:{width}}  {x.layout}")
        if rest := self.layers[_LAYERS_SHOWN:]:
            lines.append(f"{sum(layer.share for layer in rest):5.1%}          {len(rest)} more")
        return "\n".join(lines)


def compare(dense: nn.Module, compressed: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Measures how far a compressed model's outputs are from the dense one's, and why.

    Args:
        dense: The original. `compress` works in place, so compress a `copy.deepcopy` of it.
        compressed: The model that `compress`, `load` or `compile` gave. `compile` keeps the dense
            weights, so only its outputs are measured, and not its layers or its packed size.
        batches: An iterable of the models' inputs, as for calibration. Padding is left out.
    """
    if dense is compressed or packed_weights(dense):
        raise ValueError(
            "compare takes the dense model first and then a compressed copy. compress works in "
            "place: use fxlathe.compress(copy.deepcopy(model))."
        )
    inputs = [Batch.of(item, "each item of batches") for item in items_of(batches, "batches")]
    with evaluating(dense), evaluating(compressed):
        rows = torch.cat([_row_errors(dense, compressed, batch) for batch in inputs], 1).double()
        layers = _LayerErrors(dense, original_module(compressed))
        for seed, batch in enumerate(inputs if layers.packed else ()):
            trace_gradients(dense, list(layers.packed), batch, layers, seed)
    if not rows.numel():
        raise ValueError("the model returned no floating-point values to compare.")
    wrong, right, largest, cosines = rows
    return Comparison(
        error=_ratio(float(wrong.norm()), float(right.norm())),
        max_error=float(largest.max()),
        cosine=float(cosines.mean()),
        min_cosine=float(cosines.min()),
        bits_per_weight=bits_per_weight(compressed),
        layers=layers.ranked(),
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


@torch.no_grad()
def _row_errors(dense: nn.Module, compressed: nn.Module, batch: Batch) -> Tensor:
    """For each row of each output: its error's norm, its own, the largest error, the cosine."""
    expected, actual = (float_outputs(batch.copy().run(model)) for model in (dense, compressed))
    shapes = [[tuple(tensor.shape) for tensor in side] for side in (expected, actual)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the models' outputs differ in shape: {shapes[0]} and {shapes[1]}.")
    masks, found = real_positions(dense, batch), [torch.empty(4, 0)]
    for pair in (pair for pair in zip(expected, actual, strict=True) if pair[0].numel()):
        mask = mask_for(pair[0], masks)
        kept = (torch.atleast_2d(side if mask is None else side[mask]) for side in pair)
        right, near = (side.flatten(0, -2).float().cpu() for side in kept)
        masked = right.isinf() & (right == near)  # As in logits that a model rules out.
        right, near = right.masked_fill(masked, 0), near.masked_fill(masked, 0)
        wrong = near - right
        cosines = torch.where(wrong.any(1), F.cosine_similarity(near, right, eps=1e-30), 1)
        found.append(
            torch.stack([wrong.norm(2, 1), right.norm(2, 1), wrong.abs().amax(1), cosines])
        )
    return torch.cat(found, 1)


class _LayerErrors:
    """A `Listener` that runs each packed weight on the dense model's inputs."""

    def __init__(self, dense: nn.Module, compressed: nn.Module) -> None:
        parameters = dict(dense.named_parameters())
        self.packed: dict[Weight, PackedWeight] = {
            Weight([name], parameters[name], packed.form): packed
            for name, packed in packed_weights(compressed).items()
            if name in parameters and packed.fits(parameters[name].shape)
        }
        # Sums of squares: of the error, of the dense output, and of the error's effect.
        self._wrong, self._right, self._effect = (dict.fromkeys(self.packed, 0.0) for _ in range(3))
        self._masks: list[Tensor] = []

    def start(self, masks: list[Tensor]) -> None:
        self._masks = masks

    def product(self, weight: Weight, view: View, x: Tensor) -> OnGradient:
        right = F.linear(x.float(), weight.values(view).float())
        return self._note(weight, right, self.packed[weight].linear(x.float(), view, None))

    def lookup(self, weight: Weight, view: View, ids: Tensor) -> OnGradient:
        right = F.embedding(ids, weight.values(view)).float()
        return self._note(weight, right, self.packed[weight].lookup(ids, view, torch.float32))

    def _note(self, weight: Weight, right: Tensor, near: Tensor) -> OnGradient:
        wrong, mask = near.sub_(right), mask_for(right, self._masks)
        for sums, values in ((self._wrong, wrong), (self._right, right)):
            sums[weight] += float((values if mask is None else values[mask]).square().sum())

        def on_gradient(grad: Tensor) -> None:
            self._effect[weight] += float((grad * wrong).sum(-1).square().sum())

        return on_gradient

    def ranked(self) -> tuple[LayerError, ...]:
        errors = {w: self._wrong[w] / right for w, right in self._right.items() if right}
        # Without a gradient, `trace_gradients` has warned.
        costs = self._effect if any(self._effect[w] for w in errors) else errors
        total, packed = sum(costs[w] for w in errors), self.packed
        return tuple(
            LayerError(w.name, str(packed[w].layout), errors[w] ** 0.5, _ratio(costs[w], total))
            for w in sorted(errors, key=lambda w: -costs[w])
        )
