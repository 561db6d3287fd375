"""The step that turns a graph into one rank's part of it.

Whoever lowers the graph may say more about an input or a weight in its `meta`: its `"names"`, the
`"placements"` in which it arrives, or that it `"is_state"`, of which each rank allocates its share.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import fx

from fxlathe.compression.options import Options
from fxlathe.passes.driver import decline_record
from fxlathe.passes.effects import is_number, is_random, name_of
from fxlathe.passes.graphs import history
from fxlathe.sharding_prop import groups
from fxlathe.sharding_prop.choices import Choices
from fxlathe.sharding_prop.costs import Machine
from fxlathe.sharding_prop.names import apply_names
from fxlathe.sharding_prop.partition import Rank, partition
from fxlathe.sharding_prop.placements import ShardingError, from_torch, replicated, spell
from fxlathe.sharding_prop.planner import planned
from fxlathe.sharding_prop.problem import Op, Problem
from fxlathe.sharding_prop.propagation import propagated
from fxlathe.sharding_prop.solution import Solution
from fxlathe.sharding_prop.unfusing import unfuse


@dataclasses.dataclass(frozen=True)
class Sharded:
    """What the caller of a rank's graph has to know."""

    digest: str
    """Equal on all ranks, if they are to run together."""
    alike: tuple[int, ...]
    """The positions of the inputs that are equal on every rank, other than weights and state."""
    written: tuple[int, ...]
    """The positions of those that the graph writes to, and that each rank has whole."""
    is_random: bool


def rank_in(mesh: Any) -> Rank:
    """This process's place in a `DeviceMesh`."""
    if (coordinates := mesh.get_coordinate()) is None:
        raise ShardingError(f"rank {mesh.get_rank()} is not in {mesh}. Run no sharded model on it.")
    names = (
        groups.register(mesh.get_group(axis), members)
        for axis, members in enumerate(members_along_axes(mesh))
    )
    return Rank(tuple(coordinates), tuple(names))


def members_along_axes(mesh: Any) -> list[list[int]]:
    """For each axis, the global ranks that lie along it with this process."""
    at = tuple(mesh.get_coordinate() or ())
    ranks = np.array(mesh.mesh.tolist())
    return [ranks[(*at[:axis], ..., *at[axis + 1 :])].tolist() for axis in range(len(at))]


def shard(gm: fx.GraphModule, options: Options) -> tuple[fx.GraphModule, Sharded]:
    """This rank's graph, not yet recompiled."""
    solution = solve(gm, options.mesh.shape, options.placements)
    local, problem = partition(solution, rank_in(options.mesh)), solution.problem
    for old, new in zip(*(g.graph.find_nodes(op="placeholder") for g in (gm, local)), strict=True):
        if old in problem.value_of:
            stands_for = next((user for user in old.users if "is_part" in user.meta), old)
            spec = solution.spec(problem.value_of[stands_for])
            new.meta["placed"] = None if spec == replicated(problem.mesh) else spell(spec)
    record = history(local)
    record.hits.update({f"shard: {kind}": n for kind, n in solution.collectives().items()})
    record.declines += [
        decline_record("shard", op.node, f"{name_of(op.node)} has no rule, so every rank runs it")
        for op in problem.ops
        if op.lacks_rule and _loses_a_cut(op, solution)
    ]
    inputs = [problem.op_of[node] for node in gm.graph.find_nodes(op="placeholder")]
    alike = (
        position
        for position, op in enumerate(inputs)
        if is_number(op.node)
        or (op.results and not (op.is_weight or op.holds_share or op.results[0].mutable))
    )
    written = (
        position
        for position, op in enumerate(inputs)
        if op.results and op.results[0].mutable and not op.holds_share
        if op.named == replicated(problem.mesh)
    )
    draws = any(map(is_random, gm.graph.nodes))
    return local, Sharded(solution.digest(), tuple(alike), tuple(written), draws)


def _loses_a_cut(op: Op, solution: Solution) -> bool:
    """Whether an op gathers an operand, or keeps a matrix or a stack of experts whole."""
    return any(
        solution.steps.get((op, slot)) or (value.producer.is_weight and len(value.shape) > 1)
        for slot, value in enumerate(op.operands)
        if value is not None
    )


def solve(gm: fx.GraphModule, mesh_shape: Any, placements: Any) -> Solution:
    problem = _problem(gm, mesh_shape, placements)
    if _fix_sharded_sizes(problem):
        problem = _problem(gm, mesh_shape, placements)
    if math.prod(problem.mesh) > 1 and unfuse(problem):
        problem = _problem(gm, mesh_shape, placements)
    if isinstance(placements, Mapping):
        return propagated(problem, to_run=True)
    # Generation shards so that a large model fits, and not only where that is faster.
    generates = any(op.node.meta.get("is_state") for op in problem.sources)
    choices = Choices(problem, Machine(), static_only=True, cut_matrices=generates)
    solution = planned(choices, math.inf)[0]
    if generates:
        _warn_if_mostly_whole(solution)
    return solution


def _warn_if_mostly_whole(solution: Solution) -> None:
    problem = solution.problem
    weights = [op.results[0] for op in problem.sources if op.is_weight and op.names]
    whole = [each for each in weights if solution.spec(each) == replicated(problem.mesh)]
    sizes = [sum(each.nbytes for each in some) for some in (whole, weights)]
    if math.prod(problem.mesh) > 1 and 2 * sizes[0] > sizes[1]:
        largest = max(whole, key=lambda each: each.nbytes).producer.names[0]
        warnings.warn(
            f"fxlathe cannot cut most of this model's weights, such as {largest}, so every rank "
            "holds them whole. Experts that a router picks are not sharded.",
            stacklevel=2,
        )


def _problem(gm: fx.GraphModule, mesh_shape: Any, placements: Any) -> Problem:
    problem = Problem(gm, mesh_shape)
    for op in problem.sources:
        if (given := op.node.meta.get("placements")) is not None:
            op.named = from_torch(op.node.name, given, len(op.results[0].shape), problem.mesh)
        op.holds_share = given is not None or bool(op.node.meta.get("is_state"))
    apply_names(problem, placements if isinstance(placements, Mapping) else {})
    for op in problem.sources:
        # The model's own code, or another graph, may read what this one writes.
        if op.results[0].mutable and op.named is None and not op.holds_share:
            op.named = replicated(problem.mesh)
    output = gm.graph.output_node()
    for index, given in output.meta.get("placements", {}).items():
        value = problem.value_of[output.args[0][index]]  # type: ignore[index]
        value.leaves_as = from_torch("an output", given, len(value.shape), problem.mesh)
    return problem


def _fix_sharded_sizes(problem: Problem) -> bool:
    """Each rank's graph has its cuts built in. So Dynamo has to guard a size that is to be cut."""
    asked = [(op.results[0], op.named) for op in problem.sources]
    asked += [(value, value.leaves_as) for value in problem.value_of.values()]
    sizes = [
        int(value.fake.shape[place])
        for value, spec in asked
        for place in spec or ()
        if isinstance(place, int) and value.symbolic[place]
    ]
    return bool(sizes)
