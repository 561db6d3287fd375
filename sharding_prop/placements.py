"""Placements: how users name them, a form that is cheap to hash, and where a dimension is cut."""

import difflib
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import Any

from torch import nn

Mesh = tuple[int, ...]
Shape = tuple[int, ...]
Placement = int | str
"""On one mesh axis: the dimension that is sharded, WHOLE, or how partial values combine."""
Spec = tuple[Placement, ...]

WHOLE = "R"
LINEAR_PARTIALS = ("sum", "avg")
PARTIALS = (*LINEAR_PARTIALS, "max", "min")


class ShardingError(ValueError):
    """A mesh, placements or a memory limit that cannot be met."""


def checked_mesh(mesh_shape: Any) -> Mesh:
    """The shape of a mesh, given as a number of ranks, a sequence of them or a `DeviceMesh`."""
    shape = getattr(mesh_shape, "shape", mesh_shape)
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not sizes or any(type(size) is not int or size < 1 for size in sizes):
        raise ShardingError(
            f"a mesh's shape is one positive number per axis, such as (2, 4), not {mesh_shape!r}."
        )
    return sizes


def commutes(spec: Sequence[Placement]) -> bool:
    """Whether the axes can be reduced in any order, which a sum and a maximum cannot."""
    kinds = set(spec).intersection(PARTIALS)
    return len(kinds) < 2 or kinds <= set(LINEAR_PARTIALS)


def all_specs(ndim: int, mesh: Mesh, partials: Sequence[str] = ()) -> list[Spec]:
    """Every way to place a tensor, the replicated one first."""
    placements: list[Placement] = [WHOLE, *range(ndim), *partials]
    return list(filter(commutes, itertools.product(placements, repeat=len(mesh))))


def cut_dims(spec: Spec) -> list[int]:
    return sorted({each for each in spec if isinstance(each, int)})


def along(spec: Sequence[Any], wanted: Any, by_axis: Sequence[Any]) -> tuple[Any, ...]:
    """Of one item per mesh axis, those of the axes on which `spec` is `wanted`, outermost first."""
    return tuple([item for each, item in zip(spec, by_axis, strict=True) if each == wanted])


@functools.lru_cache(maxsize=16384)
def span(size: int, unit: int, parts: Mesh, coordinates: tuple[int, ...] = ()) -> range:
    """A rank's part of a dimension. Whole units are dealt out as `torch.chunk` deals elements.

    Without `coordinates` it is the first rank's, which no other exceeds.
    """
    start, stop = 0, -(-size // unit)
    for count, index in itertools.zip_longest(parts, coordinates, fillvalue=0):
        step = -(-(stop - start) // count)
        start, stop = min(start + index * step, stop), min(start + (index + 1) * step, stop)
    return range(min(start * unit, size), min(stop * unit, size))


@functools.lru_cache(maxsize=4096)
def cuts(size: int, unit: int, parts: Mesh) -> tuple[Fraction, ...]:
    """Where each rank's part ends, as a fraction of the dimension."""
    everyone = itertools.product(*map(range, parts))
    return tuple(Fraction(span(size, unit, parts, at).stop, size or 1) for at in everyone)


def common_grain(one: Fraction, other: Fraction) -> Fraction:
    """The least common multiple of two fractions."""
    top = math.lcm(one.numerator, other.numerator)
    return Fraction(top, math.gcd(one.denominator, other.denominator))


def spell(spec: Sequence[Placement]) -> str:
    """`S1,R,P`: the one printed form of placements."""
    words = {WHOLE: "R", "sum": "P"}
    return ",".join(f"S{p}" if isinstance(p, int) else words.get(p, f"P({p})") for p in spec)


@functools.cache
def to_torch(spec: Spec) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard  # Takes a second.

    return tuple(
        Shard(each) if isinstance(each, int) else Replicate() if each == WHOLE else Partial(each)
        for each in spec
    )


def from_torch(name: str, placements: Any, ndim: int, mesh: Mesh) -> Spec:
    """A user's placements for the tensor `name`."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    given = placements if isinstance(placements, (tuple, list)) else [placements]
    if len(given) != len(mesh):
        raise ShardingError(
            f"{name} has {len(given)} placements, and the mesh {mesh} has {len(mesh)} axes. "
            "Give one for each axis."
        )
    spec: list[Placement] = []
    for placement in given:
        if type(placement) is Shard and -ndim <= placement.dim < ndim:
            spec.append(placement.dim % ndim)
        elif type(placement) is Shard:
            raise ShardingError(f"{name} has {ndim} dimensions, so it cannot be {placement!r}.")
        elif type(placement) is Replicate:
            spec.append(WHOLE)
        elif type(placement) is Partial and placement.reduce_op in PARTIALS:
            spec.append(placement.reduce_op)
        else:
            raise ShardingError(
                f"{name} cannot be placed as {placement!r}. Use Shard(dim), Replicate() or "
                f"Partial(op) from torch.distributed.tensor, with op one of {PARTIALS}."
            )
    if not commutes(spec):
        raise ShardingError(
            f"{name} is {spell(spec)}, whose value depends on the axis that is reduced first. "
            "Use one kind of Partial."
        )
    return tuple(spec)


def tensor_names(modules: Iterable[nn.Module]) -> dict[int, list[str]]:
    """The names of each parameter and buffer by id. A packed weight has its parameter's too."""
    names: dict[int, list[str]] = {}
    for module in modules:
        for found in (module.named_parameters, module.named_buffers):
            for name, tensor in found(remove_duplicate=False):
                names.setdefault(id(tensor), []).extend({name.removesuffix("_packed"), name})
    return {key: sorted(each) for key, each in names.items()}


def check_keys(placements: object, names: Iterable[str]) -> None:
    """Raises unless `placements` is a dict, each of whose keys matches one of `names`."""
    if not isinstance(placements, Mapping) or not all(isinstance(key, str) for key in placements):
        raise TypeError(
            f"placements must be a dict like {{'*.up.weight': [Shard(0)]}}, not {placements!r}."
        )
    names = dict.fromkeys(names)
    for key in placements:
        if key not in names and not any(fnmatchcase(name, key) for name in names):
            close = difflib.get_close_matches(key.strip("*"), list(names), n=2, cutoff=0)
            raise ShardingError(
                f"the placement {key!r} matches no input and no parameter. Globs match whole "
                f"names, such as {' or '.join(map(repr, close))}."
            )
