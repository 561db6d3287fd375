"""What the benchmarks share: interleaved timing, and the machine's read bandwidth."""

import statistics
import time
from collections.abc import Callable, Mapping

from fxlathe.kernels.machine import Bandwidth, machine

__all__ = ["Bandwidth", "interleaved", "machine", "medians"]


def interleaved(
    cases: Mapping[str, Callable[[], object]], rounds: int = 9, repeats: int = 1
) -> dict[str, list[float]]:
    """Seconds per call in each round. Cases take turns, so that noise falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for case in cases.values():
        case()
    for _ in range(rounds):
        for name, case in cases.items():
            start = time.perf_counter()
            for _ in range(repeats):
                case()
            seconds[name].append((time.perf_counter() - start) / repeats)
    return seconds


def medians(
    cases: Mapping[str, Callable[[], object]], rounds: int = 9, repeats: int = 1
) -> dict[str, float]:
    return {name: statistics.median(s) for name, s in interleaved(cases, rounds, repeats).items()}
