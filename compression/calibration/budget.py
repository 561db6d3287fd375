"""Spends a budget of bytes where each one lowers the outputs' error most."""

import dataclasses
import heapq
import math
from collections.abc import Mapping

from torch import nn

from fxlathe.compression.discover import Weight
from fxlathe.compression.modules import stored_size
from fxlathe.compression.nearest import default_layout
from fxlathe.formats.layout import Layout
from fxlathe.formats.table import FORMATS, INTEGER_FORMATS

_NARROWEST = min(INTEGER_FORMATS, key=lambda name: FORMATS[name].bits)


@dataclasses.dataclass(frozen=True)
class Choice:
    layout: Layout
    nbytes: int
    noise: float


def choices(weight: Weight, rotate: bool) -> list[Choice]:
    """The layouts open to a weight, smallest first. All have the same padding and block."""
    matrices = weight.matrices()
    base = default_layout(weight, _NARROWEST, rotate)
    # Groups of 32 are no better for their bytes than a mix of the others, and slower.
    groups = [0, *([g for g in (128, 64) if base.padded_cols % g == 0] or [32])]
    layouts = {
        dataclasses.replace(base, format=format, group=group): noise
        for format in INTEGER_FORMATS
        for group, noise in FORMATS[format].noise.items()
        if group in groups
    }
    found = [Choice(layout, layout.nbytes * len(matrices), n) for layout, n in layouts.items()]
    return sorted(found, key=lambda choice: choice.nbytes)


@dataclasses.dataclass(frozen=True)
class Budget:
    """Weights whose formats are open, and the bytes they may take together."""

    weights: list[Weight]
    nbytes: float
    rotate: bool

    @classmethod
    def of(
        cls,
        model: nn.Module,
        bits: float,
        weights: list[Weight],
        pinned: Mapping[Weight, Layout],
        rotate: bool,
    ) -> "Budget":
        """What `bits` per weight of the whole model leaves for `weights`."""
        stored, count = stored_size(model)
        rest = stored - sum(weight.parameter.nbytes for weight in (*weights, *pinned))
        rest += sum(layout.nbytes * len(weight.matrices()) for weight, layout in pinned.items())
        least = rest + sum(choices(weight, rotate)[0].nbytes for weight in weights)
        if 8 * least > bits * count:
            raise ValueError(
                f"bits={bits} is too few: with {_NARROWEST} wherever it may be used, this model "
                f"takes {math.ceil(800 * least / count) / 100} bits per weight. "
                "Ask for at least that."
            )
        return cls(weights, bits * count / 8 - rest, rotate)

    def allocate(self, losses: Mapping[Weight, float]) -> dict[Weight, Layout]:
        """Takes each weight's loss per unit of noise, and buys the steepest step that fits."""
        ladders = [choices(weight, self.rotate) for weight in self.weights]
        chosen = [ladder[0] for ladder in ladders]
        left = self.nbytes - sum(choice.nbytes for choice in chosen)
        heap: list[tuple[float, int, int]] = []

        def offer(at: int) -> None:
            now = chosen[at]
            steps = [
                ((better.noise - now.noise) / max(better.nbytes - now.nbytes, 1), rung)
                for rung, better in enumerate(ladders[at])
                if better.noise < now.noise and better.nbytes - now.nbytes <= left
            ]
            if steps:
                slope, rung = min(steps)
                heapq.heappush(heap, (slope * losses[self.weights[at]], at, rung))

        for at in range(len(ladders)):
            offer(at)
        while heap:
            _, at, rung = heapq.heappop(heap)
            if (extra := ladders[at][rung].nbytes - chosen[at].nbytes) <= left:
                chosen[at], left = ladders[at][rung], left - extra
            offer(at)
        return {weight: choice.layout for weight, choice in zip(self.weights, chosen, strict=True)}
