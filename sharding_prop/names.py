"""Gives inputs and weights the placements that a user names."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from fxlathe.formats.cut import column_step
from fxlathe.sharding_prop.placements import PARTIALS, ShardingError, from_torch
from fxlathe.sharding_prop.problem import Problem


def _matches(key: str, names: Iterable[str]) -> bool:
    return any(name == key or fnmatchcase(name, key) for name in names)


def check_keys(placements: object, names: Iterable[str]) -> None:
    """Raises unless `placements` is a dict, each of whose keys matches one of `names`."""
    if not isinstance(placements, Mapping) or not all(isinstance(key, str) for key in placements):
        raise TypeError(
            f"placements must be a dict like {{'*.up.weight': [Shard(0)]}}, not {placements!r}."
        )
    names = dict.fromkeys(names)
    for key in placements:
        if key not in names and not _matches(key, names):
            close = difflib.get_close_matches(key.strip("*"), list(names), n=2, cutoff=0)
            raise ShardingError(
                f"the placement {key!r} matches no input and no parameter. Globs match whole "
                f"names, such as {' or '.join(map(repr, close))}."
            )


def apply_names(problem: Problem, placements: Mapping[str, Any]) -> None:
    """Sets `Op.named`. A tensor's own name decides, or else the last glob that matches."""
    globs = [key for key in reversed(list(placements)) if set(key) & set("*?[")]
    for op in problem.sources:
        keys = [name for name in op.names if name in placements]
        keys = keys or [key for key in globs if _matches(key, op.names)]
        if keys and op.named is None:
            value, name = op.results[0], op.names[0]
            op.named = from_torch(name, placements[keys[0]], len(value.shape), problem.mesh)
            if (value.layout or value.mutable) and set(op.named).intersection(PARTIALS):
                what = "a packed weight" if value.layout else "written to"
                raise ShardingError(f"{name} is {what}, so it cannot be Partial.")
            layout = value.layout
            one_piece = layout and layout.format == "nuq" and column_step(layout) >= layout.cols
            if one_piece and 1 in op.named:
                raise ShardingError(
                    f"{name} is packed as {layout}, whose groups leave no place for a cut between "
                    "columns. Cut its rows, compress it to another format, or leave it replicated."
                )
