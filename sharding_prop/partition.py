"""Turns a solution into the graph of one rank: local compute, and collectives between."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fxlathe.formats.cut import cut_packed
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import empty_like, inherited_meta
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.strides import in_axis_order
from fxlathe.passes.values import UnknownValueError, Values, expression
from fxlathe.sharding_prop import collectives
from fxlathe.sharding_prop.local import Local
from fxlathe.sharding_prop.placements import Spec, axes_of, replicated, span
from fxlathe.sharding_prop.problem import Op, Value
from fxlathe.sharding_prop.routes import Step
from fxlathe.sharding_prop.rules.terms import operands_of, tensor_arguments
from fxlathe.sharding_prop.solution import Solution
from fxlathe.sharding_prop.strategies import Strategy
from fxlathe.sharding_prop.units import dimensions_of

aten = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default)
_VIEW_OR_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten"})


@dataclasses.dataclass(frozen=True)
class Rank:
    """A place in the mesh."""

    coordinates: tuple[int, ...]
    groups: tuple[str, ...]
    """For each mesh axis, the name of the process group that runs along it through here."""

    def part(self, value: Value, spec: Spec, dim: int, mesh: Sequence[int]) -> range:
        axes = axes_of(spec, dim)
        parts, at = [mesh[axis] for axis in axes], [self.coordinates[axis] for axis in axes]
        return span(value.shape[dim], value.units[dim], parts, at)


def partition(solution: Solution, rank: Rank) -> fx.GraphModule:
    """One rank's graph, not yet recompiled. It takes whole inputs, except if they `holds_share`."""
    gm = empty_like(solution.problem.gm)
    partitioner = Partitioner(solution, rank, gm.graph)
    values = partitioner.values
    for op in solution.problem.sources:
        if op.holds_share:
            (value,), node = op.results, partitioner.new[op.node]
            shape = partitioner.sizes_of(value, solution.spec(value))
            with values.running():
                node.meta["val"] = value.fake.new_empty(shape)
    for node in reversed(gm.graph.nodes):
        if node.op != "placeholder" and not node.users and node in partitioner.optional:
            gm.graph.erase_node(node)
    for node in gm.graph.nodes:
        if node.op == "call_function" and _has_tensors(node.meta.get("val", torch.empty(0))):
            try:
                node.meta["val"] = values.infer(node)
            except UnknownValueError:
                continue  # Only ops without a rule depend on data, and those keep their value.
    return gm


def _has_tensors(value: Any) -> bool:
    items = value if isinstance(value, (tuple, list)) else [value]
    return any(isinstance(item, torch.Tensor) for item in items)


class Partitioner:
    """Writes one rank's nodes into `graph`."""

    def __init__(self, solution: Solution, rank: Rank, graph: fx.Graph) -> None:
        self.solution, self.rank, self.graph = solution, rank, graph
        self.mesh, self.whole = solution.problem.mesh, replicated(solution.problem.mesh)
        self.values = Values(solution.problem.gm.graph)
        self.new: dict[fx.Node, Any] = {}
        self.optional: set[fx.Node] = set()
        """Nodes that were made for a reader which may not have needed them after all."""
        self._versions: dict[Value, dict[Spec, fx.Node]] = {}
        self._whole: set[Value] = set()
        self._zeros: set[fx.Node] = set()
        self._sizes = Sizes(graph)
        self._sized: list[fx.Node] = []
        """Whole tensors, of which some may be the first to have a size that depends on data."""
        for node, op in solution.problem.op_of.items():
            last = graph._root.prev
            self.new[node] = self._op(op) if node is op.node else self._item(node)
            while (last := last.next) is not graph._root:
                last.meta = inherited_meta(node) | last.meta

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        if op not in collectives.OPS:
            self.optional.add(node)
        return node

    def _part(self, value: Value, spec: Spec, dim: int) -> range:
        return self.rank.part(value, spec, dim, self.mesh)

    def sizes_of(self, value: Value, spec: Spec) -> list[Any]:
        """This rank's shape, with SymInts."""
        return [
            len(self._part(value, spec, dim)) if dim in spec or not value.symbolic[dim] else size
            for dim, size in enumerate(value.fake.shape)
        ]

    def _shape(self, value: Value, spec: Spec) -> list[Any]:
        return [self._number(size) for size in self.sizes_of(value, spec)]

    def _number(self, size: Any) -> Any:
        exact = expression(size)
        return exact if isinstance(exact, int) else self._sizes.node_for(size, self._sized)

    def _item(self, node: fx.Node) -> Any:
        """A second name for a tensor: a tied weight, or one of an op's results."""
        value = self.solution.problem.value_of[node]
        return self._versions[value][self.whole if value in self._whole else self._own(value)]

    def _own(self, value: Value) -> Spec:
        return self.solution.spec(value)

    def _op(self, op: Op) -> Any:
        strategy, node = self.solution.strategies[op], op.node
        # Whatever follows from whole weights alone is computed whole, and then cut like a weight.
        known = all(value is None or value in self._whole for value in op.operands)
        whole = not op.holds_share and (op.is_source or (op.is_weight and known))
        result: Any
        if whole and op.results and op.results[0].mutable and strategy.results[0] != self.whole:
            # Each rank writes to its own part, and the rest of its tensor goes stale.
            result = self._from_whole(op.results[0], self._copy(node, {}), strategy.results[0])
            whole = False
        elif whole or op.is_source:
            result = self._copy(node, {})
        elif op.reads_shape_only:
            result = self._shape_reader(op)
        else:
            operands = [
                self._operand(op, slot, spec) for slot, spec in enumerate(strategy.operands)
            ]
            result = self._local(op, strategy, operands)
        for index, (value, spec) in enumerate(zip(op.results, strategy.results, strict=True)):
            item = result
            if node not in self.solution.problem.value_of:
                is_list = isinstance(result, list)
                item = result[index] if is_list else self._call(operator.getitem, result, index)
                item.meta.setdefault("val", value.fake)
            if value.mutable and not op.is_source and any(op.operands):
                item = self._stored_as_whole(op, value, item)
                item.meta.setdefault("val", value.fake)
                result = item if node in self.solution.problem.value_of else result
            self._versions[value] = {self.whole if whole else spec: item}
            if whole:
                self._whole.add(value)
            if not op.factors and any(value.symbolic):
                self._sized.append(item)
        return result

    def _stored_as_whole(self, op: Op, value: Value, x: fx.Node) -> fx.Node:
        """Strides decide whether `reshape` copies, and so what a later write reaches.

        Collectives and cuts change strides. So memory that is written to or read by stride gets
        the whole graph's order of dimensions, and is copied wherever that graph copies it.
        """
        if op.aliased:
            if not self._may_lose_a_copy(op):
                return x
            x = self._call(aten.clone.default, x)
        keys = [-optimization_hint(stride) for stride in value.fake.stride()]
        return in_axis_order(self._call, x, sorted(range(len(keys)), key=keys.__getitem__))

    def _may_lose_a_copy(self, op: Op) -> bool:
        """Whether the whole op copies, and a cut to one element may let this rank's be a view."""
        node, value = op.node, op.operands[0]
        if value is None or name_of(node) not in _VIEW_OR_COPY:
            return False
        spec = self._own(value)
        if all(len(self._part(value, spec, dim)) > 1 for dim in spec if isinstance(dim, int)):
            return False
        with self.values.running():
            given = (node.args, node.kwargs)
            args, kwargs = fx.map_arg(given, lambda each: self.values.stand_in(each.meta["val"]))
            result = self.values.call(cast(Any, node.target), args, kwargs)
        return result.untyped_storage() is not cast(Any, args[0]).untyped_storage()

    def _copy(self, node: fx.Node, given: dict[fx.Node, fx.Node]) -> fx.Node:
        new = self.graph.node_copy(node, lambda old: given.get(old) or self.new[old])
        new.meta.pop("sharding", None)
        self._sizes.note(new)
        return new

    def _shape_reader(self, op: Op) -> Any:
        """Sizes are those of whole tensors. A check of them cannot run on shards."""
        values = [value for value in op.operands if value is not None]
        if all(value in self._whole or self._own(value) == self.whole for value in values):
            return self._copy(op.node, {})
        size = op.node.meta.get("val")
        return self._number(size) if isinstance(size, (int, torch.SymInt)) else None

    def _local(self, op: Op, strategy: Strategy, operands: list[Any]) -> Any:
        node, factors = op.node, strategy.factors
        if factors is None:
            given = dict(zip(op.operands, operands, strict=True))
            value_of = self.solution.problem.value_of
            return self._copy(
                node, {n: given[value_of[n]] for n in node.all_input_nodes if n in value_of}
            )
        spans, dimensions, idle = {}, dimensions_of(op, factors), False
        for letter in filter(None, strategy.letters):
            value, dim = dimensions[letter][0]
            spec = tuple(dim if each == letter else "R" for each in strategy.letters)
            spans[letter] = self._part(value, spec, dim)
            first = not any(self.rank.coordinates[axis] for axis in axes_of(spec, dim))
            idle |= not spans[letter] and not first
        if idle:
            terms = [operands[slot] for slot in factors.rule.added]
            terms = [term for term in terms if term is not None and term not in self._zeros]
            if not terms or not all(
                spans[each] for each in spans if each not in factors.rule.summed
            ):
                return self._idle(op, strategy)
            if any(value and value.layout for value in op.operands):
                return self._call(aten.add.Tensor, self._idle(op, strategy), *terms)
        local = self._view_of(op, operands, spans)
        unread = any(x and not spec for x, spec in zip(operands, strategy.operands, strict=True))
        if factors.rule.local and (spans or local.zeros or unread):
            return factors.rule.local(local)
        if node.target in _VIEWS and not op.results[0].mutable:
            # What a collective returns may have other strides than the graph had.
            return local.call(aten.reshape.default, *local.arguments.values())
        return local.same()

    def _view_of(self, op: Op, operands: list[Any], spans: dict[str, range]) -> Local:
        node, target = op.node, cast(Any, op.node.target)
        names = [formal.name for formal in target._schema.arguments]
        given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        arguments = dict(cast(Any, fx.map_arg(given, self.new.__getitem__)))
        slots: Iterator[tuple[Any, Any]] = zip(operands_of(node), operands, strict=True)
        for name in tensor_arguments(target):
            many = isinstance(given.get(name), (list, tuple))
            items = [next(slots) for _ in range(len(given[name]) if many else 1)]
            found = [self.new.get(old, old) if new is None else new for old, new in items]
            if name in given:
                arguments[name] = found if many else found[0]
        zeros = (n for n, x in arguments.items() if isinstance(x, fx.Node) and x in self._zeros)
        result, spec = op.results[0], self.solution.strategies[op].results[0]
        shape = lambda: self._shape(result, spec)  # noqa: E731
        return Local(node, self.graph, arguments, spans, frozenset(zeros), shape)

    def _idle(self, op: Op, strategy: Strategy) -> Any:
        """The results of a rank that has no part in an op. Few kernels take empty tensors."""
        pairs = zip(op.results, strategy.results, strict=True)
        results = [self._nothing(value, spec) for value, spec in pairs]
        return results[0] if op.node in self.solution.problem.value_of else results

    def _nothing(self, value: Value, spec: Spec) -> fx.Node:
        """What changes no result when it is combined with the other ranks' partial values."""
        dtype, fill = value.fake.dtype, 0.0
        if "max" in spec or "min" in spec:
            limits = None if dtype.is_floating_point else torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
            fill = low if "max" in spec else high
        shape = self._shape(value, spec)
        return self._call(aten.full.default, shape, fill, dtype=dtype, device=value.fake.device)

    def _operand(self, op: Op, slot: int, wanted: Spec | None) -> Any:
        value = op.operands[slot]
        if value is None:
            return None
        versions = self._versions[value]
        if wanted is None:
            return next(iter(versions.values()))
        versions = dict(versions) if value.mutable else versions
        if value in self._whole and wanted not in versions:
            versions[wanted] = self._from_whole(value, versions[self.whole], wanted)
        elif value not in self._whole:
            for step in self.solution.steps.get((op, slot), ()):
                versions[step.after] = self._step(value, versions[step.before], step)
        return versions[wanted]

    def _from_whole(self, value: Value, node: fx.Node, spec: Spec) -> Any:
        parts = [self._part(value, spec, dim) for dim in range(len(value.shape))]
        if value.layout is not None:
            bounds = [end for part in parts for end in (part.start, part.stop)]
            if tuple(map(len, parts)) == value.shape:
                return node
            return self._cut_packed(node, str(value.layout), *bounds) if all(parts) else None
        for dim in sorted({place for place in spec if isinstance(place, int)}):
            node = self._call(aten.slice.Tensor, node, dim, parts[dim].start, parts[dim].stop)
        counted = not any(self.rank.coordinates[axis] for axis in axes_of(spec, "sum"))
        return node if counted else self._zeros_like(node)

    def _cut_packed(self, data: Any, layout: str, *corners: int) -> fx.Node:
        """A cut of a cut is made at once, so that the rest of the first is never read."""
        if data.target is cut_packed:
            data, layout, top, _, left, _ = data.args
            corners = tuple(map(operator.add, corners, (top, top, left, left)))
        return self._call(cut_packed, data, layout, *corners)

    def _zeros_like(self, node: fx.Node) -> fx.Node:
        zeros = self._call(aten.zeros_like.default, node)
        self._zeros.add(zeros)
        return zeros

    def _step(self, value: Value, x: fx.Node, step: Step) -> fx.Node:
        axis, kind = step.axis, step.kind
        old, new, index = step.before[axis], step.after[axis], self.rank.coordinates[axis]
        if self.mesh[axis] == 1 or (kind == "count_once" and (new != "sum" or index == 0)):
            return x
        if kind == "count_once":
            return self._zeros_like(x)

        def sizes(spec: Spec) -> list[int]:
            """What each rank along the axis holds of the dimension that it shards."""
            at = self.rank.coordinates
            peers = (Rank((*at[:axis], i, *at[axis + 1 :]), ()) for i in range(self.mesh[axis]))
            return [len(peer.part(value, spec, cast(int, spec[axis]), self.mesh)) for peer in peers]

        if kind == "slice":
            start, length = sum(sizes(step.after)[:index]), sizes(step.after)[index]
            return self._call(aten.slice.Tensor, x, new, start, start + length)
        source = (old, sizes(step.before)) if isinstance(old, int) else (old,)
        target = (new, sizes(step.after), index) if isinstance(new, int) else ()
        return self._call(getattr(collectives, kind), x, *source, *target, self.rank.groups[axis])
