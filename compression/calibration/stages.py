"""What the first pass of calibration leaves for the second, and its form in the journal."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxlathe.compression.calibration.journal import Entry
from fxlathe.compression.sources import Weight
from fxlathe.compression.spill import Kept

Call = tuple[int, int]
"""A batch's number, and which of a matrix's uses in that batch."""


class Matrix(NamedTuple):
    """A weight, or one matrix of a stacked weight."""

    weight: Weight
    in_stack: int | None

    @property
    def values(self) -> Tensor:
        return self.weight.values(dataclasses.replace(self.weight.form, index=self.in_stack))

    @property
    def shape(self) -> tuple[int, int]:
        *_, rows, cols = self.weight.values().shape
        return rows, cols


@dataclasses.dataclass(eq=False)
class Stage:
    """Matrices that read the same input."""

    matrices: list[Matrix]
    deferred: bool
    """Whether its inputs are complete only when a pass ends: it is used repeatedly, or never."""
    reached: bool
    factors: Kept
    """They smooth the inputs."""
    losses: list[float] | None
    """Each matrix's loss per unit of rounding noise, if gradients reached all."""
    counted: dict[Call, Kept]
    """For the calls in which some tokens have no effect, such as padding: the others."""
    lookups: list[tuple[Kept, float]]
    """The gradients of looked-up rows, each with the sum of |g|^2 over its table's products."""


def to_entry(stages: list[Stage], weights: Sequence[Weight]) -> tuple[Any, list[Tensor]]:
    numbers = {weight: number for number, weight in enumerate(weights)}
    facts, tensors = [], []
    for stage in stages:
        matrices = [(numbers[weight], index) for weight, index in stage.matrices]
        effects = [effect for _, effect in stage.lookups]
        facts.append(
            [matrices, stage.deferred, stage.reached, stage.losses, [*stage.counted], effects]
        )
        tensors += [stage.factors, *stage.counted.values(), *(kept for kept, _ in stage.lookups)]
    return facts, [kept() for kept in tensors]


def from_entry(entry: Entry, weights: Sequence[Weight]) -> list[Stage]:
    tensors = iter(entry.tensors)
    return [
        Stage(
            [Matrix(weights[number], index) for number, index in matrices],
            deferred,
            reached,
            next(tensors),
            losses,
            {(batch, use): next(tensors) for batch, use in calls},
            [(next(tensors), effect) for effect in effects],
        )
        for matrices, deferred, reached, losses, calls, effects in entry.facts
    ]
