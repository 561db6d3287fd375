"""Calibration from end to end: sample, measure, smooth, choose formats, sweep."""

import collections
import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fxlathe.compression.calibration.arithmetic import WideAttention
from fxlathe.compression.calibration.budget import Budget, Layouts
from fxlathe.compression.calibration.gradients import trace_gradients
from fxlathe.compression.calibration.probes import real_positions
from fxlathe.compression.calibration.progress import Progress, tokens_in
from fxlathe.compression.calibration.sensitivity import Sensitivity
from fxlathe.compression.calibration.stages import Matrix, Stage, from_entry, to_entry
from fxlathe.compression.calibration.sweep import Sweep
from fxlathe.compression.inputs import Batch, evaluating
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.sources import Weight
from fxlathe.compression.spill import release_free_memory
from fxlathe.compression.workspace import Workspace

SampleText = Callable[[nn.Module, list[Weight], int, Path | None, Callable[[float], None]], Tensor]
"""Has a model write that many tokens, as `generation/own_text.py` does."""

SAMPLED_TOKENS, MEASURED_TOKENS, _FEWEST_TOKENS = 8192, 2048, 512
_GOLDEN_RATIO = 0.618034  # Its multiples spread evenly over the unit interval, however few.


def calibrate(
    model: nn.Module,
    batches: list[Batch],
    sample_text: SampleText | None,
    pinned: Layouts,
    budget: Budget | None,
    workspace: Workspace,
) -> tuple[dict[str, PackedWeight], Layouts]:
    """Packs the `pinned` weights in their integer layouts, and the budget's within its bytes.

    For the layers that no input reached, it gives only their layouts.
    """
    weights = [*pinned, *(budget.choices if budget else ())]
    if not weights:
        return {}, {}
    folder, journal, device = workspace.folder, workspace.journal, weights[0].parameter.device
    sampled = SAMPLED_TOKENS if sample_text else 0
    if not batches and any(weight.values().shape[-1] > sampled for weight in weights):
        sampled *= 2  # Fewer tokens than channels say too little of a second moment.
    tokens = sampled + sum(map(tokens_in, batches))
    with (
        evaluating(model),
        torch.inference_mode(False),
        torch.no_grad(),
        contextlib.closing(Progress(weights, sampled, MEASURED_TOKENS, tokens)) as progress,
    ):
        if sample_text is not None:
            progress.start("sampling text")
            given = model, weights, sampled, folder, progress.advance
            [text] = journal.entry(lambda: (None, [sample_text(*given)]), device).tensors
            batches = [*batches, *(Batch((ids,), {}) for ids in text().split(1))]
        batches = [part for batch in batches for part in batch.split(model)]
        progress.start("measuring")
        measured = journal.entry(
            lambda: to_entry(_measure(model, weights, batches, folder, progress), weights), device
        )
        stages = from_entry(measured, weights)
        layouts = {**pinned, **(budget.allocate(_losses(stages)) if budget else {})}
        progress.start("rounding")
        sweep = Sweep(stages, layouts, journal)
        packed = sweep.run(model, batches, progress, tokens)
        progress.skip(1)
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


def _measure(
    model: nn.Module,
    weights: list[Weight],
    batches: list[Batch],
    folder: Path | None,
    progress: Progress,
) -> list[Stage]:
    """Measures a spread of each kind of batch, and all with padding, which a gradient follows."""
    measured = Sensitivity(weights, folder)
    seen: dict[object, collections.Counter[Matrix]] = collections.defaultdict(collections.Counter)
    expected = max(min(MEASURED_TOKENS, sum(map(tokens_in, batches))), 1)
    for at in sorted(range(len(batches)), key=lambda at: at * _GOLDEN_RATIO % 1):
        batch, counts = batches[at], seen[batches[at].kind]
        if not _enough(counts) or not all(mask.all() for mask in real_positions(model, batch)):
            measured.batch = at
            with measured.activations.saving_for_backward(), WideAttention():
                trace_gradients(model, weights, batch, measured, seed=at)
            release_free_memory()
            counts.update(measured.tokens)
            progress.advance(tokens_in(batch) / expected)
    return measured.stages()


def _enough(counts: Mapping[Matrix, int]) -> bool:
    """One picture or sound gives its encoder thousands of inputs, and the decoder a few."""
    fed = sorted(count for matrix, count in counts.items() if matrix.in_stack is None)
    quartile = fed[len(fed) // 4] if fed else _FEWEST_TOKENS
    return max([0, *counts.values()]) >= MEASURED_TOKENS and quartile >= _FEWEST_TOKENS


def _losses(stages: list[Stage]) -> dict[Weight, float]:
    """Each weight's loss per unit of rounding noise."""
    measured = {
        matrix: loss / math.prod(matrix.shape)
        for stage in stages
        if stage.losses is not None
        for matrix, loss in zip(stage.matrices, stage.losses, strict=True)
    }
    # A matrix that no gradient reached may still serve other inputs, so it counts as typical.
    typical = statistics.median(measured.values()) if measured else 1.0
    totals: dict[Weight, float] = collections.defaultdict(float)
    for matrix in (matrix for stage in stages for matrix in stage.matrices):
        totals[matrix.weight] += measured.get(matrix, typical) * math.prod(matrix.shape)
    return totals
