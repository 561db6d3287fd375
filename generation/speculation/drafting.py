"""Chooses each step's draft."""

import numpy as np

from fxlathe.generation.sequence import Array
from fxlathe.generation.speculation.costs import Costs, Timing
from fxlathe.generation.speculation.lookup import Lookup


class Drafting:
    attended = False

    def __init__(self, costs: Costs) -> None:
        self._costs, self._read = costs, 0
        self._lookups: list[Lookup] = []
        self._last: Timing | None = None

    def draft(self, ids: Array, mask: Array, most: int) -> Array | None:
        if self._lookups:
            for lookup, new in zip(self._lookups, ids[:, self._read :].tolist(), strict=True):
                for token in new:
                    lookup.read(token)
        else:
            self._lookups = [
                Lookup(row[real > 0].tolist()) for row, real in zip(ids, mask, strict=True)
            ]
        self._read = ids.shape[1]
        leads, columns = [each.lead for each in self._lookups], []
        reach, tokens, best, length = 1.0, 1.0, 0.0, 0
        for cost in self._costs.checking[1 : most + 1]:
            for lead in leads:
                reach *= lead.chance
            if reach < 0.05:
                break
            columns.append([lead.token for lead in leads])
            tokens += reach
            if tokens - cost > best:
                best, length = tokens - cost, len(columns)
            leads = [each.suppose(x, x.token) for each, x in zip(self._lookups, leads, strict=True)]
        for lookup in self._lookups:
            lookup.take_back()
        return np.array(columns[:length], np.int64).T if length else None

    def note(self, drafted: int, accepted: int, seconds: float | None) -> None:
        step = Timing(drafted, seconds) if seconds else None
        if step:
            self._costs.note(self._last, step)
        self._last = step
