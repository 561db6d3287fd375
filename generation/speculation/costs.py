"""What checking a draft costs on this machine, as measured on the steps that run anyway."""

import functools
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

from fxlathe.generation.speculation.drafter import MOST_CHECKED

_SAMPLES = 15
_LIFETIME = 1024
"""In steps. A length that once seemed dear is then tried again."""
_REFIT = 64
_FIRST_GUESS, _LEAST = 0.08, 0.04
"""For each drafted token. The least covers the work around a step, which is not timed."""
_VOTES, _VOTES_FOR_NOISE = 3, 25
"""Of a guess among samples. They outweigh one slow step, which spoils two pairs."""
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
        self.since_asked = 0
        """The steps since it last drafted."""
        self._steps, self._noise = 0, 0.0
        """The noise is by how much equal steps differ."""
        self._samples: list[tuple[_Sample, ...]] = [()] * MOST_CHECKED
        self._assistant: tuple[float, ...] = (_ASSISTANT,) * _VOTES
        self.checking = self._fitted()
        """A step, by the length of its draft."""

    def note(self, before: Timing | None, step: Timing) -> None:
        self._steps += 1
        is_due = self._steps % _REFIT == 0
        if before is not None and before.drafted == step.drafted:
            change = abs(step.seconds - before.seconds) / max(step.seconds, before.seconds)
            self._noise += (change - self._noise) / min(self._steps, _REFIT)
        elif before is not None:
            short, long = sorted((before, step))
            kept = self._samples[long.drafted][1 - _SAMPLES :]
            sample = _Sample(self._steps, short.drafted, long.seconds / short.seconds)
            self._samples[long.drafted] = (*kept, sample)
            is_due |= len(kept) < 2 * _VOTES
        if is_due:
            self.checking = self._fitted()

    def knows(self, drafted: int) -> bool:
        return len(self._samples[drafted]) > _VOTES

    def note_assistant(self, cost: float) -> None:
        self._assistant = (*self._assistant[-2 * _VOTES :], cost)
        self.assistant = median(self._assistant)

    def _fitted(self) -> list[float]:
        oldest = self._steps - _LIFETIME
        self._samples = [tuple(x for x in each if x.step > oldest) for each in self._samples]
        costs, votes = [1.0], _VOTES + int(_VOTES_FOR_NOISE * self._noise)
        slope = _FIRST_GUESS
        for drafted, samples in enumerate(self._samples[1:], 1):
            # With few samples, a length goes by those near it. A leap in cost further on must not
            # keep it from being tried.
            known = costs + [1 + slope * n for n in range(drafted, MOST_CHECKED)]
            near = range(drafted - drafted // 4, min(drafted + drafted // 2 + 2, MOST_CHECKED))
            slopes = [(known[x.shorter] * x.ratio - 1) / n for n in near for x in self._samples[n]]
            slope = median([slope] * votes + slopes)
            measured = [costs[each.shorter] * each.ratio for each in samples]
            cost = median([1 + slope * drafted] * votes + measured)
            costs.append(max(cost, 1 + _LEAST * drafted))
        return costs


@functools.lru_cache(maxsize=256)
def costs_of(*circumstances: Hashable) -> Costs:
    """The same for every call in the same circumstances."""
    return Costs()
