"""Spends a budget of bytes where each one lowers the outputs' error most."""

import dataclasses
import heapq
import math
from collections.abc import Mapping

from torch import nn

from fxlathe.compression.modules import stored_size
from fxlathe.compression.sources import Weight
from fxlathe.formats.layout import Layout
from fxlathe.formats.table import FORMATS, INTEGER_FORMATS

Layouts = Mapping[Weight, Layout]


def _formats(rotate: bool) -> list[str]:
    """Narrowest first. A trellis would clip the outliers that no rotation has spread."""
    names = (name for name in INTEGER_FORMATS if rotate or not FORMATS[name].trellis_spread)
    return sorted(names, key=lambda name: FORMATS[name].bits)


def _choices(weight: Weight, rotate: bool) -> list[Layout]:
    """The layouts open to a weight, smallest first. All have the same padding and block."""
    names = _formats(rotate)
    base = weight.layout(names[0], rotate)
    # Groups of 32 are no better for their bytes than a mix of the others, and slower.
    groups = [0, *([g for g in (128, 64) if base.padded_cols % g == 0] or [32])]
    kinds = [(name, g) for name in names for g in FORMATS[name].noise if g in groups]
    layouts = [dataclasses.replace(base, format=name, group=group) for name, group in kinds]
    return sorted(layouts, key=lambda layout: layout.nbytes)


class Budget:
    """What `bits` per weight of the whole model leave for the weights whose formats are `free`."""

    def __init__(
        self, model: nn.Module, bits: float, free: list[Weight], pinned: Layouts, rotate: bool
    ) -> None:
        self.choices = {weight: _choices(weight, rotate) for weight in free}
        self._smallest = {weight: layouts[0] for weight, layouts in self.choices.items()}
        least, count = stored_size(model)
        for weight, layout in {**pinned, **self._smallest}.items():
            least += layout.nbytes * len(weight.indices) - weight.parameter.nbytes
        self._spare = bits * count / 8 - least
        if self._spare < 0:
            raise ValueError(
                f"bits={bits} is too few: with {_formats(rotate)[0]} wherever it may be used, "
                f"this model takes {math.ceil(800 * least / count) / 100} bits per weight. "
                "Ask for at least that."
            )

    def allocate(self, losses: Mapping[Weight, float]) -> Layouts:
        """Takes each weight's loss per unit of noise, and buys the steepest step that fits."""
        chosen, left = dict(self._smallest), self._spare
        weights = list(chosen)
        # The slope of each weight's best step, the weight, and the step. The first changes nothing.
        heap = [(-math.inf, at, 0) for at in range(len(weights))]
        while heap:
            _, at, rung = heapq.heappop(heap)
            weight = weights[at]
            layouts, matrices = self.choices[weight], len(weight.indices)
            if (extra := (layouts[rung].nbytes - chosen[weight].nbytes) * matrices) <= left:
                chosen[weight], left = layouts[rung], left - extra
            now, steps = chosen[weight], []
            for rung, other in enumerate(layouts):
                change = other.spec.noise[other.group] - now.spec.noise[now.group]
                if change < 0 and (extra := (other.nbytes - now.nbytes) * matrices) <= left:
                    steps.append((change / max(extra, 1) * losses[weight], at, rung))
            if steps:
                heapq.heappush(heap, min(steps))
        return chosen
