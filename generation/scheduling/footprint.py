"""The most memory that a sequence's state can take, by its length."""

import bisect
from typing import NamedTuple

from fxlathe.generation.state import Form, State

SNAPSHOTS = 3
"""How many a sequence keeps."""
_WINDOW_SLACK = 512  # Of `Sequence.slide`, with the longest step.


class Footprint(NamedTuple):
    """In bytes."""

    each_position: int = 0
    each_in_window: int = 0
    window: int = 0
    fixed: int = 0

    @classmethod
    def of(cls, form: Form) -> "Footprint":
        state, window = State.empty(form, 1, 1, 1), max(form.windows, default=0)
        whole, recent, carried = (
            sum(x.nbytes for x in tensors)
            for tensors in (state.whole.tensors, state.recent.tensors, state.carried)
        )
        return cls(whole, recent, window, carried)

    def __call__(self, capacity: int) -> int:
        seen = min(capacity, self.window)
        recent = seen + seen // 4 + _WINDOW_SLACK
        # Windows take no snapshots while the text is short. See `Sequence.snapshot`.
        snapshots = SNAPSHOTS if self.fixed or 2 * capacity > self.window else 0
        forgotten = self.each_in_window * recent + self.fixed
        return self.each_position * capacity + forgotten * (1 + snapshots)

    def longest(self, budget: int, most: int) -> int:
        """The greatest capacity up to `most` that fits a budget."""
        return bisect.bisect(range(1, most + 1), budget, key=self.__call__)
