"""Placements in a form that is cheap to hash, and where a sharded dimension is cut."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

Mesh = tuple[int, ...]
Place = int | str
"""On one mesh axis: the dimension that is sharded, WHOLE, or how partial values combine."""
Spec = tuple[Place, ...]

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


def replicated(mesh: Mesh) -> Spec:
    return (WHOLE,) * len(mesh)


def commutes(spec: Spec) -> bool:
    """Whether the axes can be reduced in any order, which a sum and a maximum cannot."""
    kinds = {place for place in spec if place in PARTIALS}
    return len(kinds) < 2 or kinds <= set(LINEAR_PARTIALS)


def all_specs(ndim: int, mesh: Mesh, partials: Sequence[str] = ()) -> list[Spec]:
    """Every way to place a tensor, the replicated one first."""
    places: list[Place] = [WHOLE, *range(ndim), *partials]
    return list(filter(commutes, itertools.product(places, repeat=len(mesh))))


def axes_of(spec: Spec, dim: Place) -> tuple[int, ...]:
    """The mesh axes that shard a dimension, outermost first."""
    return tuple(axis for axis, place in enumerate(spec) if place == dim)


def span(size: int, unit: int, parts: Sequence[int], coordinates: Sequence[int]) -> range:
    """One rank's part of a dimension. Whole units are dealt out as `torch.chunk` deals elements."""
    start, stop = 0, -(-size // unit)
    for count, index in zip(parts, coordinates, strict=True):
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


def spell(spec: Spec) -> str:
    """`S1,R,P`: the one printed form of placements."""
    words = {WHOLE: "R", "sum": "P"}
    return ",".join(f"S{p}" if isinstance(p, int) else words.get(p, f"P({p})") for p in spec)


def to_torch(spec: Spec) -> tuple[Any, ...]:
    return tuple(map(_placement, spec))


@functools.cache
def _placement(place: Place) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard  # Takes a second.

    if isinstance(place, int):
        return Shard(place)
    return Replicate() if place == WHOLE else Partial(place)


def from_torch(name: str, placements: Any, ndim: int, mesh: Mesh) -> Spec:
    """A user's placements for the tensor `name`."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    given = placements if isinstance(placements, (tuple, list)) else [placements]
    if len(given) != len(mesh):
        raise ShardingError(
            f"{name} has {len(given)} placements, and the mesh {mesh} has {len(mesh)} axes. "
            "Give one for each axis."
        )
    spec: list[Place] = []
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
    if not commutes(tuple(spec)):
        raise ShardingError(
            f"{name} is {spell(tuple(spec))}, whose value depends on the axis that is reduced "
            "first. Use one kind of Partial."
        )
    return tuple(spec)
