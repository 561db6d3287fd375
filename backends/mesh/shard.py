"""The step that turns a graph into one rank's part of it."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import fx

from fxlathe.compression.options import Options
from fxlathe.passes.driver import decline_record
from fxlathe.passes.effects import name_of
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


def rank_in(mesh: Any) -> Rank:
    """This process's place in a `DeviceMesh`."""
    if (coordinates := mesh.get_coordinate()) is None:
        raise ShardingError(f"rank {mesh.get_rank()} is not in {mesh}. Run no sharded model on it.")
    ranks, at, names = np.array(mesh.mesh.tolist()), tuple(coordinates), []
    for axis in range(mesh.ndim):
        members = ranks[(*at[:axis], ..., *at[axis + 1 :])].tolist()
        names.append(groups.register(mesh.get_group(axis), members))
    return Rank(at, tuple(names))


def shard(gm: fx.GraphModule, options: Options) -> tuple[fx.GraphModule, Solution]:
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
    return local, solution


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
            "holds them whole. fxlathe.explain names the ops that keep them so.",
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
