"""Calibration from end to end: measure, smooth, choose formats, sweep."""

import collections
import statistics
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fxlathe.compression.calibration.budget import Budget, Layouts
from fxlathe.compression.calibration.gradients import trace_gradients
from fxlathe.compression.calibration.probes import real_positions
from fxlathe.compression.calibration.sensitivity import Matrix, Sensitivity, Stage
from fxlathe.compression.calibration.smoothing import has_gradient, smooth
from fxlathe.compression.calibration.sweep import Sweep
from fxlathe.compression.inputs import Batch, evaluating, progress
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.sources import Weight

_MEASURED_TOKENS, _FEWEST_TOKENS = 3072, 512
_GOLDEN_RATIO = 0.618034  # Its multiples spread evenly over the unit interval, however few.


def calibrate(
    model: nn.Module, batches: list[Batch], pinned: Layouts, budget: Budget | None
) -> tuple[dict[str, PackedWeight], Layouts]:
    """Packs the `pinned` weights in their integer layouts, and the budget's within its bytes.

    For the layers that no input reached, it gives only their layouts.
    """
    weights = [*pinned, *(budget.choices if budget else ())]
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        batches = [part for batch in batches for part in batch.split(model)]
        smoothed = {stage: smooth(stage) for stage in _measure(model, weights, batches).stages()}
        layouts = {**pinned, **(budget.allocate(_losses(smoothed)) if budget else {})}
        sweep = Sweep({stage: factors for stage, (factors, _) in smoothed.items()}, layouts)
        with progress(None, "rounding", "weight", sum(w.parameter.numel() for w in weights)) as bar:
            packed = sweep.run(model, batches, bar)
    if sweep.flaws:
        weight, flaw = next(iter(sweep.flaws.items()))
        warnings.warn(
            f"calibration says little about {len(sweep.flaws)} of the weights ({weight.name} got "
            f"{flaw}), so they are rounded more as they would be without it. "
            "Pass more batches, or more varied ones.",
            stacklevel=4,
        )
    unreached = {weight: layouts[weight] for weight in weights if weight.name not in packed}
    if unreached:
        warnings.warn(
            f"no calibration input reaches {len(unreached)} of the weights, such as "
            f"{next(iter(unreached)).name}, so they are rounded as without calibration. Add "
            "batches that use them, such as a processor's outputs with pictures or sound.",
            stacklevel=4,
        )
    return packed, unreached


def _measure(model: nn.Module, weights: list[Weight], batches: list[Batch]) -> Sensitivity:
    """Measures a spread of each kind of batch, and all with padding, which a gradient follows."""
    measured = Sensitivity(weights)
    seen: dict[object, collections.Counter[Matrix]] = collections.defaultdict(collections.Counter)
    order = sorted(range(len(batches)), key=lambda at: at * _GOLDEN_RATIO % 1)
    with progress(None, "measuring layers", "token", _MEASURED_TOKENS) as bar:
        for at in order:
            batch, counts = batches[at], seen[batches[at].kind]
            if not _enough(counts) or not all(mask.all() for mask in real_positions(model, batch)):
                measured.batch = at
                trace_gradients(model, weights, batch, measured, seed=at)
                counts.update(measured.tokens)
                bar.update(max(min(max([0, *counts.values()]), _MEASURED_TOKENS) - bar.n, 0))
        bar.total = bar.n  # The batches may hold fewer tokens than were wanted.
    return measured


def _enough(counts: Mapping[Matrix, int]) -> bool:
    """One picture or sound gives its encoder thousands of inputs, and the decoder a few."""
    fed = sorted(count for matrix, count in counts.items() if matrix.index is None) or [
        _FEWEST_TOKENS
    ]
    return max([0, *counts.values()]) >= _MEASURED_TOKENS and fed[len(fed) // 4] >= _FEWEST_TOKENS


def _losses(smoothed: Mapping[Stage, tuple[Tensor, list[float]]]) -> dict[Weight, float]:
    """Each weight's loss per unit of rounding noise."""
    measured = {
        matrix: loss / matrix.values.numel()
        for stage, (_, losses) in smoothed.items()
        for matrix, loss in zip(stage.matrices, losses, strict=True)
        if all(map(has_gradient, stage.matrices))
    }
    # A matrix that no gradient reached may still serve other inputs, so it counts as typical.
    typical = statistics.median(measured.values()) if measured else 1.0
    totals: dict[Weight, float] = collections.defaultdict(float)
    for matrix in (matrix for stage in smoothed for matrix in stage.matrices):
        totals[matrix.weight] += measured.get(matrix, typical) * matrix.values.numel()
    return totals
