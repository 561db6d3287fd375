"""What checking a draft costs on this machine, as measured on the steps that run anyway."""

import functools
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

from fxlathe.generation.speculation.drafter import MOST_CHECKED

_SAMPLES = 15
_LIFETIME = 2048
"""In steps. A length that once seemed dear is then tried again."""
_REFIT = 32
_FIRST_GUESS, _LEAST = 0.06, 0.03
"""For each drafted token. The least covers the work around a step, which is not timed."""
_ASSISTANT = 0.15


class Timing(NamedTuple):
    drafted: int
    seconds: float


class _Sample(NamedTuple):
    step: int
    shorter: int
    ratio: float


class Costs:
    """The unit is a plain step.

    A machine's speed changes with its load, so only a step and the next are compared. Medians then
    drop the pairs that a change or a pause fell into. Threads may share it: a race loses a sample.
    """

    def __init__(self) -> None:
        self.assistant = _ASSISTANT
        """One step of the smaller model."""
        self._steps = 0
        self._samples: list[tuple[_Sample, ...]] = [()] * MOST_CHECKED
        self._assistant: tuple[float, ...] = (_ASSISTANT,)
        self.checking = self._fitted()
        """A step, by the length of its draft."""

    def note(self, before: Timing | None, step: Timing) -> None:
        self._steps += 1
        is_due = self._steps % _REFIT == 0
        if before is not None and before.drafted != step.drafted:
            short, long = sorted((before, step))
            kept = self._samples[long.drafted][1 - _SAMPLES :]
            sample = _Sample(self._steps, short.drafted, long.seconds / short.seconds)
            self._samples[long.drafted] = (*kept, sample)
            is_due |= len(kept) < _SAMPLES // 2
        if is_due:
            self.checking = self._fitted()

    def note_assistant(self, cost: float) -> None:
        self._assistant = (*self._assistant[1 - _SAMPLES :], cost)
        self.assistant = median(self._assistant)

    def _fitted(self) -> list[float]:
        costs, oldest = [1.0], self._steps - _LIFETIME
        for drafted in range(1, MOST_CHECKED):
            samples = self._samples[drafted] = tuple(
                each for each in self._samples[drafted] if each.step > oldest
            )
            # The guess is low, so that a length gets tried, and outvotes a slow first run.
            guess = costs[-1] + (_FIRST_GUESS + (costs[-1] - 1) / drafted) / 2
            measured = [costs[each.shorter] * each.ratio for each in samples]
            costs.append(max(median([guess, guess, *measured]), 1 + _LEAST * drafted))
        return costs


@functools.lru_cache(maxsize=256)
def costs_of(*circumstances: Hashable) -> Costs:
    """The same for every call in the same circumstances."""
    return Costs()
