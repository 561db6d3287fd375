"""`propagate`, and what it leaves in `node.meta["sharding"]`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import fx

from fxlathe.passes.effects import name_of
from fxlathe.sharding_prop.placements import check_keys, cut_dims, spell, to_torch
from fxlathe.sharding_prop.planner import ShardingPlan
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.propagation import propagated
from fxlathe.sharding_prop.solution import LOCAL_KINDS, Solution


@dataclasses.dataclass(frozen=True)
class Resharding:
    """An input that a node cannot take as it is."""

    input: fx.Node
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    collectives: tuple[tuple[str, int], ...]
    """Each collective with its mesh axis. None are left if an earlier node has run them."""


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How a node runs on the mesh."""

    placements: Any
    """One per mesh axis. A list of those if the node gives a list, and None if no tensor."""
    units: Any
    """In the same way, the multiple on which each dimension is cut. With 1 it is torch's cut."""
    reshardings: tuple[Resharding, ...]
    rule: str | None
    """The equation that was used."""
    lacks_rule: bool
    """Whether the node is replicated because nothing is known about its op."""
    text: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


def propagate(gm: fx.GraphModule, mesh_shape: Any, placements: Mapping[str, Any]) -> fx.GraphModule:
    """Sets `meta["sharding"]` on every node of `gm`, and returns it. Needs no process group.

    `placements` gives torch's placements, one per mesh axis, to the inputs and parameters whose
    names match its keys. All others are inferred.
    """
    if isinstance(placements, ShardingPlan) and placements.still_holds(gm, mesh_shape):
        solution = placements.solution
    else:
        problem = Problem(gm, mesh_shape)
        check_keys(placements, (name for op in problem.sources for name in op.names))
        problem.name(placements)
        solution = propagated(problem)
    labels = _labels(gm)
    for node in gm.graph.nodes:
        node.meta["sharding"] = _annotation(solution, node, labels)
    return gm


def _annotation(solution: Solution, node: fx.Node, labels: dict[fx.Node, str]) -> Sharding:
    op, value = solution.problem.op_of[node], solution.problem.value_of.get(node)
    results = [value] if value else op.results
    fields = [to_torch(solution.spec(each)) for each in results], [each.units for each in results]
    placements, units = (each[0] if value else each or None for each in fields)
    text = " ".join(f"[{_placed(solution, each)}]" for each in results)
    if node is not op.node:
        return Sharding(placements, units, (), None, False, text)
    reshardings, notes = _reshardings(solution, op, labels)
    notes += ["no rule"] * op.lacks_rule
    text += f"  # {'; '.join(notes)}" if notes else ""
    rule = factors.rule.equation if (factors := solution.strategies[op].factors) else None
    return Sharding(placements, units, tuple(reshardings), rule, op.lacks_rule, text)


def _placed(solution: Solution, value: Value) -> str:
    spec = solution.spec(value)
    units = (value.units[dim] for dim in cut_dims(spec))
    return spell(spec) + "".join(f" by {unit}" for unit in units if unit > 1)


def _reshardings(solution: Solution, op: Op, labels: dict[fx.Node, str]) -> tuple[Any, Any]:
    nodes = {solution.problem.value_of.get(each): each for each in op.node.all_input_nodes}
    found, notes = [], []
    for slot, wanted in enumerate(solution.strategies[op].operands):
        value = op.operands[slot]
        if value is None or wanted is None or wanted == (own := solution.spec(value)):
            continue
        steps = solution.transitions.get((op, slot), ())
        collectives = tuple(
            (step.kind, step.axis) for step in steps if step.kind not in LOCAL_KINDS
        )
        found.append(Resharding(nodes[value], to_torch(own), to_torch(wanted), collectives))
        kinds = "".join(f" {kind}" for kind, _ in collectives)
        notes.append(f"{labels[nodes[value]]}: {spell(own)} -> {spell(wanted)}{kinds}")
    return found, notes


def _labels(gm: fx.GraphModule) -> dict[fx.Node, str]:
    """Sources by name and calls by op and number, which are the same however a graph was made."""
    labels, counts = {}, dict[str, int]()
    for node in gm.graph.nodes:
        name = name_of(node)
        counts[name] = count = counts.get(name, -1) + 1
        labels[node] = node.meta.get("source") or (f"{name}_{count}" if count else name)
    return labels


def describe(gm: fx.GraphModule) -> str:
    """An annotated graph, one line per tensor: its placements, and what its inputs need first."""
    if any("sharding" not in node.meta for node in gm.graph.nodes):
        raise ValueError("this graph has no placements yet. Call propagate(gm, mesh_shape, {...}).")
    lines = (f"{label} {node.meta['sharding']}".rstrip() for node, label in _labels(gm).items())
    return "".join(f"{line}\n" for line in lines if " " in line)
