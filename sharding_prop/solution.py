"""A strategy for every op, and the reshardings between them."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any

from torch import fx

from fxlathe.passes.effects import is_number
from fxlathe.sharding_prop.placements import ShardingError, Spec, spell
from fxlathe.sharding_prop.problem import Op, Problem, Value
from fxlathe.sharding_prop.routes import LOCAL_KINDS, Router, Step
from fxlathe.sharding_prop.strategies import Strategy


def must_stay(op: Op, slot: int) -> bool:
    """Whether an op needs the very memory of an operand, and not a resharded copy."""
    value = op.operands[slot]
    return value is not None and value.mutable and slot in op.aliased


@dataclasses.dataclass
class Solution:
    """Filled op by op, in the order of the graph. A resharded tensor serves its later readers."""

    problem: Problem
    router: Router
    shared: Mapping[Value, Spec] = dataclasses.field(default_factory=dict)
    """Placements to which a tensor is brought once, for several readers."""
    strategies: dict[Op, Strategy] = dataclasses.field(default_factory=dict)
    steps: dict[tuple[Op, int], list[Step]] = dataclasses.field(default_factory=dict)
    """What has to happen to an operand first. Each starts from placements that exist by then."""
    versions: dict[Value, list[Spec]] = dataclasses.field(default_factory=dict)
    """The placements in which each tensor exists, its own first."""

    def cost(self, op: Op, slot: int, wanted: Spec | None) -> float:
        """The price of giving an op its operand as it wants it."""
        value = op.operands[slot]
        if value is None or wanted is None or wanted in self.versions[value]:
            return 0
        if must_stay(op, slot):
            return math.inf
        return min(self.router.of(value).cost(spec, wanted) for spec in self.versions[value])

    def take(self, op: Op, strategy: Strategy) -> None:
        self.strategies[op] = strategy
        for slot, (value, wanted) in enumerate(zip(op.operands, strategy.operands, strict=True)):
            if value is None or wanted is None or wanted in self.versions[value]:
                continue
            if self.cost(op, slot, wanted) == math.inf:
                raise ShardingError(
                    f"{op.node.name} writes to or views {value.producer.node.name}, which is "
                    f"{spell(self.versions[value][0])} and cannot be copied, because the graph "
                    "writes to it. Shard another dimension of it, or name it as Replicate()."
                )
            known = list(self.versions[value])
            steps = self._route(value, known, self.shared.get(value, wanted))
            self.steps[op, slot] = steps + self._route(value, known, wanted)
            if not value.mutable:  # A later write would leave the copies stale.
                self.versions[value] = known
        for value, spec in zip(op.results, strategy.results, strict=True):
            self.versions[value] = [spec]

    def _route(self, value: Value, known: list[Spec], wanted: Spec) -> list[Step]:
        routes = self.router.of(value)
        steps = routes.steps(min(known, key=lambda spec: routes.cost(spec, wanted)), wanted)
        known += [step.after for step in steps]
        return steps

    def spec(self, value: Value) -> Spec:
        return self.versions[value][0]

    def collectives(self) -> collections.Counter[str]:
        kinds = (step.kind for steps in self.steps.values() for step in steps)
        return collections.Counter(kind for kind in kinds if kind not in LOCAL_KINDS)

    def digest(self) -> str:
        """Equal on two ranks if they shard the same graph in the same way."""
        parts: list[object] = [self.problem.mesh]
        numbers = {node: at for at, node in enumerate(self.problem.op_of)}
        for op, strategy in self.strategies.items():
            values = [
                (v.fake.dtype, v.units, v.layout, [s or n for s, n in _sizes(v)])
                for v in op.results
            ]
            name = getattr(op.node.target, "__name__", op.node.op)
            computes = op.results or is_number(op.node) or op.node.op == "output"
            arguments = _arguments(op.node, numbers) if computes and not op.is_source else None
            parts.append((name, arguments, values, strategy.operands, strategy.results))
        parts += self.steps.values()
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _arguments(node: fx.Node, numbers: Mapping[fx.Node, int]) -> object:
    """A number that a call was given is a constant of its graph. Devices may differ by rank."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return f"%{numbers[leaf]}"
        return leaf if isinstance(leaf, (int, float, complex, str)) else None

    return fx.node.map_aggregate((node.args, node.kwargs), plain)


def _sizes(value: Value) -> list[tuple[bool, int]]:
    return list(zip(value.symbolic, value.shape, strict=True))
