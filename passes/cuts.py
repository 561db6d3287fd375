"""Where a split linear layer is cut, for the pass and for the module alike."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

NameFilter = str | Iterable[str] | Callable[[str], bool] | None
"""Which layers to take: a glob, several, or a function of the name. None takes all."""


def _spans(features: int, pieces: int, unit: int) -> list[range]:
    units = -(-features // unit)
    pieces = max(min(pieces, units), 1)
    size, larger = divmod(units, pieces)
    # The larger pieces come last, where the one partial unit is.
    sizes = [size] * (pieces - larger) + [size + 1] * larger
    ends = [min(end * unit, features) for end in itertools.accumulate(sizes, initial=0)]
    return [range(start, end) for start, end in itertools.pairwise(ends)]


@dataclasses.dataclass(frozen=True)
class Cuts:
    """ExecuTorch's four numbers, and the pieces that they ask for."""

    out_target_split_size: int = 1
    out_max_splits: int = 1
    in_target_split_size: int = 1
    in_max_splits: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")

    def rows(self, out_features: int, unit: int = 1) -> list[range]:
        """The output features of each piece, cut on multiples of `unit`."""
        pieces = min(out_features // self.out_target_split_size, self.out_max_splits)
        return _spans(out_features, pieces, unit)

    def columns(self, in_features: int, unit: int = 1) -> list[range]:
        """The input features of each piece, cut on multiples of `unit`."""
        pieces = min(in_features // self.in_target_split_size, self.in_max_splits)
        return _spans(in_features, pieces, unit)


def chosen_by(name_filter: NameFilter, layers: Sequence[tuple[str, ...]]) -> list[bool]:
    """Which layers pass a filter. A function sees a layer's first name; a glob, all of them."""
    if name_filter is None or callable(name_filter):
        return [name_filter is None or bool(name_filter(names[0])) for names in layers]
    globs = [name_filter] if isinstance(name_filter, str) else list(name_filter)
    for glob in globs:
        if not any(fnmatchcase(name, glob) for names in layers for name in names):
            example = f", such as {layers[-1][0]!r}" if layers else ""
            raise ValueError(
                f"the filter {glob!r} matches no linear layer. Globs match whole names from the "
                f"root module{example}."
            )
    return [any(fnmatchcase(name, glob) for name in names for glob in globs) for names in layers]
