"""Finds the layers that a graph repeats, from its structure alone."""

from collections.abc import Hashable, Sequence

import numpy as np

# Fewer ops than this are searched one by one at no cost.
_LEAST_SAVING = 32


def first_occurrences(signatures: Sequence[Hashable]) -> list[int]:
    """For each position, the matching one in the first copy of its repeated stretch, or itself."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(each, len(numbers)) for each in signatures], dtype=int)
    firsts = list(range(len(codes)))
    while True:
        saving, period, start = 0, 0, 0
        for shift in range(1, len(codes) // 2 + 1):
            if len(codes) - shift <= saving:
                break
            differing = np.flatnonzero(codes[shift:] != codes[:-shift])
            edges = np.concatenate(([-1], differing, [len(codes) - shift]))
            runs = np.diff(edges) - 1
            if (longest := int(runs.max())) > saving and longest >= shift:
                saving, period, start = longest, shift, int(edges[runs.argmax()]) + 1
        if saving < _LEAST_SAVING:
            return firsts
        stop = start + period + saving
        for position in range(start + period, stop):
            firsts[position] = firsts[position - period]
        codes[start:stop] = -1 - np.arange(start, stop)
