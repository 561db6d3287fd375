"""The step that turns a graph into one rank's part of it."""

import hashlib
import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from fxlathe.backends.mesh.checks import agree, check_alike
from fxlathe.compression.options import Options
from fxlathe.passes.driver import decline_record
from fxlathe.passes.effects import is_number, is_random, name_of
from fxlathe.passes.graphs import history
from fxlathe.sharding_prop import groups
from fxlathe.sharding_prop.costs import Machine
from fxlathe.sharding_prop.partition import Rank, partition
from fxlathe.sharding_prop.placements import ShardingError, cut_dims, spell
from fxlathe.sharding_prop.planner import planned
from fxlathe.sharding_prop.problem import Op, Problem
from fxlathe.sharding_prop.propagation import propagated
from fxlathe.sharding_prop.solution import Solution
from fxlathe.sharding_prop.unfusing import unfuse


class Sharded:
    """What has to be equal on all ranks, if their graphs are to run together.

    An input that belongs to the model has `meta["is_held"]`.
    """

    def __init__(self, solution: Solution, rank: Rank) -> None:
        graph, self._groups, self.digest = solution.problem.gm.graph, rank.groups, digest(solution)
        self._is_random = any(map(is_random, graph.nodes))
        self._weights, self._buffers, self._inputs, self._written = (list[int]() for _ in range(4))
        self._seen = weakref.WeakValueDictionary[int, torch.Tensor]()
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            op, is_held = solution.problem.op_of[node], node.meta.get("is_held")
            if op.holds_share or not (op.results or is_number(node)):
                continue
            if node.meta.get("is_parameter"):
                self._weights.append(position)
            elif not any(value.mutable for value in op.results):
                (self._buffers if is_held else self._inputs).append(position)
            elif is_held and op.named == solution.problem.whole:
                self._written.append(position)

    def check(self, given: Sequence[Any]) -> None:
        """Raises on every rank, unless all are about to make the same call."""
        kinds = self._weights, self._buffers, self._inputs, self._written
        weights, buffers, inputs, written = ([given[at] for at in kind] for kind in kinds)
        # State such as a cache is large. If it starts alike, the same calls keep it so.
        new = {id(x): x for x in written if id(x) not in self._seen}
        check_alike(self._groups, self.digest, weights, buffers, [*inputs, *new.values()])
        self._seen.update(new)
        if self._is_random:
            state = torch.get_rng_state().numpy().tobytes()
            agree(self._groups, {"the random state, which torch.manual_seed sets": state})


def digest(solution: Solution) -> str:
    """Equal on two ranks if they shard the same graph in the same way."""
    numbers = {node: at for at, node in enumerate(solution.problem.op_of)}

    def plain(leaf: Any) -> Any:
        """A number that a call was given is a constant of its graph. Devices may differ by rank."""
        if isinstance(leaf, fx.Node):
            return f"%{numbers[leaf]}"
        return leaf if isinstance(leaf, (int, float, complex, str)) else None

    parts: list[object] = [solution.problem.mesh, *solution.transitions.values()]
    for op, strategy in solution.strategies.items():
        parts += (
            getattr(op.node.target, "__name__", op.node.op),
            strategy.operands,
            strategy.results,
        )
        if not op.is_source and (op.results or is_number(op.node) or op.node.op == "output"):
            parts.append(fx.node.map_aggregate((op.node.args, op.node.kwargs), plain))
        for x in op.results:
            sizes = [symbolic or size for symbolic, size in zip(x.symbolic, x.shape, strict=True)]
            parts.append((x.fake.dtype, x.units, x.layout, sizes))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def rank_in(mesh: Any) -> Rank:
    """This process's place in a `DeviceMesh`."""
    if (coordinates := mesh.get_coordinate()) is None:
        raise ShardingError(f"rank {mesh.get_rank()} is not in {mesh}. Run no sharded model on it.")
    axes = enumerate(members_along_axes(mesh))
    names = (groups.register(mesh.get_group(axis), members) for axis, members in axes)
    return Rank(tuple(coordinates), tuple(names))


def members_along_axes(mesh: Any) -> list[list[int]]:
    """For each axis, the global ranks that lie along it with this process."""
    at = tuple(mesh.get_coordinate() or ())
    ranks = np.array(mesh.mesh.tolist())
    return [ranks[(*at[:axis], ..., *at[axis + 1 :])].tolist() for axis in range(len(at))]


def shard(gm: fx.GraphModule, options: Options) -> tuple[fx.GraphModule, Sharded]:
    """This rank's graph, not yet recompiled."""
    solution, rank = solve(gm, options.mesh.shape, options.placements), rank_in(options.mesh)
    local, problem = partition(solution, rank), solution.problem
    for old, new in zip(*(g.graph.find_nodes(op="placeholder") for g in (gm, local)), strict=True):
        if old in problem.value_of:
            stands_for = next((user for user in old.users if "is_part" in user.meta), old)
            spec = solution.spec(problem.value_of[stands_for])
            new.meta["placed"] = None if spec == problem.whole else spell(spec)
    record = history(local)
    record.hits.update({f"shard: {kind}": n for kind, n in solution.collectives().items()})
    record.declines += [
        decline_record("shard", op.node, f"{name_of(op.node)} has no rule, so every rank runs it")
        for op in problem.ops
        if op.lacks_rule and _loses_a_cut(op, solution)
    ]
    return local, Sharded(solution, rank)


def _loses_a_cut(op: Op, solution: Solution) -> bool:
    """Whether an op gathers an operand, or keeps a matrix or a stack of experts whole."""
    return any(
        solution.transitions.get((op, slot)) or (value.producer.is_weight and len(value.shape) > 1)
        for slot, value in enumerate(op.operands)
        if value is not None
    )


def solve(gm: fx.GraphModule, mesh_shape: Any, placements: Any) -> Solution:
    """From the placements that are named, or else by the planner."""
    problem = _problem(gm, mesh_shape, placements)
    if _fix_sharded_sizes(problem):
        problem = _problem(gm, mesh_shape, placements)
    if (is_shared := math.prod(problem.mesh) > 1) and unfuse(problem):
        problem = _problem(gm, mesh_shape, placements)
    if isinstance(placements, Mapping):
        return propagated(problem)
    # Generation shards so that a large model fits, and not only where that is faster.
    generates = any(op.node.meta.get("is_state") for op in problem.sources)
    solution, _ = planned(problem, Machine(), cut_matrices=generates)
    if generates and is_shared:
        _warn_if_mostly_whole(solution)
    return solution


def _warn_if_mostly_whole(solution: Solution) -> None:
    weights = [op.results[0] for op in solution.problem.sources if op.is_weight and op.names]
    whole = [each for each in weights if solution.spec(each) == solution.problem.whole]
    if 2 * sum(each.nbytes for each in whole) > sum(each.nbytes for each in weights):
        largest = max(whole, key=lambda each: each.nbytes).producer.names[0]
        warnings.warn(
            f"fxlathe cannot cut most of this model's weights, such as {largest}, so every rank "
            "holds them whole. Experts that a router picks are not sharded.",
            stacklevel=2,
        )


def _problem(gm: fx.GraphModule, mesh_shape: Any, placements: Any) -> Problem:
    problem = Problem(gm, mesh_shape, to_run=True)
    problem.name(placements if isinstance(placements, Mapping) else {})
    for op in problem.sources:
        # The model's own code, or another graph, may read what this one writes.
        if op.results[0].mutable and op.named is None and not op.holds_share:
            op.named = problem.whole
    return problem


def _fix_sharded_sizes(problem: Problem) -> bool:
    """Each rank's graph has its cuts built in. So Dynamo has to guard a size that is to be cut."""
    sizes = [
        int(value.fake.shape[dim])
        for value in problem.value_of.values()
        for dim in cut_dims((value.producer.named or ()) + (value.leaves_as or ()))
        if value.symbolic[dim]
    ]
    return bool(sizes)
