"""Finds the lengths for which an exported step holds, where torch cannot prove it for a range."""

import bisect
from collections.abc import Callable

_EACH_UP_TO, LONGEST = 4096, 2**24


def longest(check: Callable[[int], object], traced: int) -> int | None:
    """The last length from `traced` on that passes a graph's own check of its inputs, if any."""

    def fails(length: int) -> bool:
        try:
            check(length)
        except AssertionError:
            return True
        return False

    # A condition on a remainder shows among the first. Past those, only a limit is left to find.
    first = next(filter(fails, range(traced, _EACH_UP_TO)), None)
    if first is None and fails(LONGEST):
        first = bisect.bisect_left(range(LONGEST), True, _EACH_UP_TO, key=fails)
    return first and first - 1
