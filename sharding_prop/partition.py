"""Turns a solution into the graph of one rank: local compute, and collectives between."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.formats.cut import cut_packed
from fxlathe.kernels.torch_private import schema_of, size_hint, tree_leaves
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import empty_like, inherited_meta
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.strides import in_axis_order
from fxlathe.passes.values import UnknownValueError, Values, expression
from fxlathe.sharding_prop import collectives
from fxlathe.sharding_prop.mixtures import Mixture
from fxlathe.sharding_prop.placements import WHOLE, Spec, along, cut_dims, span
from fxlathe.sharding_prop.problem import Op, Value
from fxlathe.sharding_prop.rule import LocalCall, tensor_arguments
from fxlathe.sharding_prop.solution import LOCAL_KINDS, Solution, Transition
from fxlathe.sharding_prop.strategies import Strategy

aten = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default)
_VIEW_OR_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten"})


class Rank(NamedTuple):
    """A place in the mesh."""

    coordinates: tuple[int, ...]
    groups: tuple[str, ...]
    """For each mesh axis, the name of the process group that runs along it through here."""


def partition(solution: Solution, rank: Rank) -> fx.GraphModule:
    """One rank's graph, not yet recompiled. It takes whole inputs, except if they `holds_share`."""
    gm, values = empty_like(solution.problem.gm), Values(solution.problem.gm.graph)
    partitioner = Partitioner(solution, rank, gm.graph)
    for op in solution.problem.sources:
        if op.holds_share:
            (value,), node = op.results, partitioner.new[op.node]
            shape = partitioner.sizes_of(value, solution.spec(value))
            with values.running():
                node.meta["val"] = value.fake.new_empty(shape)
    remove_dead_code(gm.graph)
    for node in gm.graph.nodes:
        has_tensors = any(map(torch.is_tensor, tree_leaves(node.meta.get("val"))))
        if node.op == "call_function" and (has_tensors or "val" not in node.meta):
            # Only ops without a rule depend on data, and those keep their value.
            with contextlib.suppress(UnknownValueError):
                node.meta["val"] = values.infer(node)
    return gm


class Partitioner:
    """Writes one rank's nodes into `graph`."""

    def __init__(self, solution: Solution, rank: Rank, graph: fx.Graph) -> None:
        self._solution, self._problem = solution, solution.problem
        self._rank, self._graph, self._sizes = rank, graph, Sizes(graph)
        self.new: dict[fx.Node, Any] = {}
        self._versions: dict[Value, dict[Spec, fx.Node]] = {}
        """The node of each tensor in each of its placements, the first that it had first."""
        self._known: set[Value] = set()
        """The inputs and weights that this rank has whole, and cuts for itself."""
        self._zeros: set[fx.Node] = set()
        self._sized: list[fx.Node] = []
        """Whole tensors, of which some may be the first to have a size that depends on data."""
        for node, op in self._problem.op_of.items():
            count = len(graph.nodes)
            self.new[node] = self._op(op) if node is op.node else self._own(node)
            for new in itertools.islice(reversed(graph.nodes), len(graph.nodes) - count):
                new.meta = inherited_meta(node) | new.meta

    def _call(self, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(op, args, kwargs)

    def _copy(self, node: fx.Node, given: dict[Value | None, fx.Node] | None = None) -> fx.Node:
        def replaced(old: fx.Node) -> Any:
            return (given or {}).get(self._problem.value_of.get(old)) or self.new[old]

        new = self._graph.node_copy(node, replaced)
        new.meta.pop("sharding", None)
        self._sizes.note(new)
        return new

    def _own(self, node: fx.Node) -> fx.Node:
        return next(iter(self._versions[self._problem.value_of[node]].values()))

    def _part(self, value: Value, spec: Spec, dim: Any, at: Sequence[int] = ()) -> range:
        """What this rank, or the one `at` other coordinates, holds of a dimension."""
        parts, at = (
            along(spec, dim, x) for x in (self._problem.mesh, at or self._rank.coordinates)
        )
        return span(value.shape[dim], value.units[dim], parts, at)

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

    def _op(self, op: Op) -> Any:
        strategy, node, whole = self._solution.strategies[op], op.node, self._problem.whole
        # Whatever follows from whole weights alone is computed whole, and then cut like a weight.
        follows = op.is_weight and self._known.issuperset(filter(None, op.operands))
        known = not op.holds_share and (op.is_source or follows)
        result: Any
        if known or op.is_source:
            result = self._copy(node)
            if known and op.results and op.results[0].mutable and strategy.results[0] != whole:
                # Each rank writes to its own part, and the rest of its tensor goes stale.
                result, known = self._cut(op.results[0], result, whole, strategy.results[0]), False
        elif op.reads_shape_only:
            result = self._shape_reader(op)
        elif op.mixture:
            result = self._term_of(op, op.mixture, strategy)
        else:
            operands = [self._operand(op, *each) for each in enumerate(strategy.operands)]
            result = self._local(op, strategy, operands)
        is_single = node in self._problem.value_of
        for index, (value, spec) in enumerate(zip(op.results, strategy.results, strict=True)):
            item = result
            if not is_single:
                is_list = isinstance(result, list)
                item = result[index] if is_list else self._call(operator.getitem, result, index)
                item.meta.setdefault("val", value.fake)
            if value.mutable and not op.is_source and any(op.operands):
                item = self._stored_as_whole(op, value, item)
                item.meta.setdefault("val", value.fake)
            self._versions[value] = {whole if known else spec: item}
            if known:
                self._known.add(value)
            if not op.factors and any(value.symbolic):
                self._sized.append(item)
        return self._own(node) if is_single else result

    def _stored_as_whole(self, op: Op, value: Value, x: fx.Node) -> fx.Node:
        """Strides decide whether `reshape` copies, and so what a later write reaches.

        Collectives and cuts change strides. So memory that is written to or read by stride gets
        the whole graph's order of dimensions, and is copied wherever that graph copies it.
        """
        if op.aliased:
            if not self._may_lose_a_copy(op):
                return x
            x = self._call(aten.clone.default, x)
        keys = [-size_hint(stride) for stride in value.fake.stride()]
        return in_axis_order(self._call, x, sorted(range(len(keys)), key=keys.__getitem__))

    def _may_lose_a_copy(self, op: Op) -> bool:
        """Whether the whole op copies, and a cut to one element may let this rank's be a view."""
        node: Any = op.node
        if (value := op.operands[0]) is None or name_of(node) not in _VIEW_OR_COPY:
            return False
        spec = self._solution.spec(value)
        if all(len(self._part(value, spec, dim)) > 1 for dim in cut_dims(spec)):
            return False
        with (values := Values(node.graph)).running():
            given: Any = fx.map_arg(
                (node.args, node.kwargs), lambda x: values.stand_in(x.meta["val"])
            )
            result = values.call(node.target, *given)
        return result.untyped_storage() is not given[0][0].untyped_storage()

    def _shape_reader(self, op: Op) -> Any:
        """Sizes are those of whole tensors. A check of them cannot run on shards."""
        whole = (next(iter(self._versions[x])) == self._problem.whole for x in op.operands if x)
        if all(whole) and all(each in self.new for each in op.node.all_input_nodes):
            return self._copy(op.node)
        size = op.node.meta.get("val")
        return self._number(size) if isinstance(size, (int, torch.SymInt)) else None

    def _spans(self, op: Op, strategy: Strategy) -> tuple[dict[str, range], bool]:
        """This rank's part of each factor that is cut, and whether that leaves it nothing to do."""
        spans, idle = {}, False
        for letter in filter(None, strategy.letters):
            assert strategy.factors is not None
            value, dim = op.dimensions(strategy.factors)[letter][0]
            spec = tuple(dim if each == letter else WHOLE for each in strategy.letters)
            spans[letter] = self._part(value, spec, dim)
            idle |= not spans[letter] and any(along(spec, dim, self._rank.coordinates))
        return spans, idle

    def _term_of(self, op: Op, mixture: Mixture, strategy: Strategy) -> Any:
        """A mixture cuts its stacks itself, since a rank needs a part of each fused piece."""
        spans, idle = self._spans(op, strategy)
        slots = enumerate(mixture.operands)
        whole = {node: self._operand(op, slot, self._problem.whole) for slot, node in slots}
        if idle:
            return self._idle(op, strategy)
        return mixture.local(self._graph, lambda node: whole.get(node) or self.new[node], spans)

    def _local(self, op: Op, strategy: Strategy, operands: list[Any]) -> Any:
        if (factors := strategy.factors) is None:
            return self._copy(op.node, dict(zip(op.operands, operands, strict=True)))
        rule, (spans, idle) = factors.rule, self._spans(op, strategy)
        if idle:
            terms = [x for at in rule.added if (x := operands[at]) and x not in self._zeros]
            if not terms or not all(spans[each] for each in spans if each not in rule.summed):
                return self._idle(op, strategy)
            if any(value and value.layout for value in op.operands):
                return self._call(aten.add.Tensor, self._idle(op, strategy), *terms)
        arguments = self._arguments(op.node, operands)
        zeros = {n for n, x in arguments.items() if isinstance(x, fx.Node) and x in self._zeros}
        shape = functools.partial(self._shape, op.results[0], strategy.results[0])
        local = LocalCall(op.node, arguments, spans, zeros, shape, self._call)
        unread = any(x and not spec for x, spec in zip(operands, strategy.operands, strict=True))
        if rule.local and (spans or zeros or unread):
            return rule.local(local)
        if op.node.target in _VIEWS and not op.results[0].mutable:
            # What a collective returns may have other strides than the graph had.
            return self._call(aten.reshape.default, *arguments.values())
        return local.same()

    def _arguments(self, node: fx.Node, operands: list[Any]) -> dict[str, Any]:
        """By name. Operands go by position, since one tensor may be wanted in two placements."""
        names = (formal.name for formal in schema_of(node.target).arguments)
        given: Any = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        arguments, shards = dict(fx.map_arg(given, self.new.__getitem__)), iter(operands)
        for name in tensor_arguments(node.target):
            found = fx.node.map_aggregate(arguments.get(name), lambda x: next(shards) or x)
            if name in arguments:
                arguments[name] = found
        return arguments

    def _idle(self, op: Op, strategy: Strategy) -> Any:
        """The results of a rank that has no part in an op. Few kernels take empty tensors."""
        results = list(map(self._neutral, op.results, strategy.results))
        return results[0] if op.node in self._problem.value_of else results

    def _neutral(self, value: Value, spec: Spec) -> fx.Node:
        """What changes no result when it is combined with the other ranks' partial values."""
        dtype, fill = value.fake.dtype, 0.0
        if "max" in spec or "min" in spec:
            limits = None if dtype.is_floating_point else torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
            fill = low if "max" in spec else high
        shape = self._shape(value, spec)
        return self._call(aten.full.default, shape, fill, dtype=dtype, device=value.fake.device)

    def _operand(self, op: Op, slot: int, wanted: Spec | None) -> Any:
        if (value := op.operands[slot]) is None:
            return None
        versions = dict(self._versions[value]) if value.mutable else self._versions[value]
        own = next(iter(versions))
        if value not in self._known:
            for step in self._solution.transitions.get((op, slot), ()):
                versions[step.after] = self._reshard(value, versions[step.before], step)
        elif wanted and wanted not in versions:
            versions[wanted] = self._cut(value, versions[own], own, wanted)
        return versions[wanted or own]

    def _cut(self, value: Value, x: fx.Node, before: Spec, after: Spec) -> Any:
        """Placements that need no other rank: slices, and a sum to which only the first adds."""
        if value.layout is not None:
            return self._cut_packed(value, x, after)
        changed = tuple(
            WHOLE if new == old else new for old, new in zip(before, after, strict=True)
        )
        for dim in cut_dims(changed):
            held, part = (self._part(value, spec, dim) for spec in (before, after))
            x = self._call(
                aten.slice.Tensor, x, dim, part.start - held.start, part.stop - held.start
            )
        if any(along(changed, "sum", self._rank.coordinates)):
            self._zeros.add(x := self._call(aten.zeros_like.default, x))
        return x

    def _cut_packed(self, value: Value, data: Any, spec: Spec) -> Any:
        rows, columns = (self._part(value, spec, dim) for dim in range(2))
        if (len(rows), len(columns)) == value.shape or not (rows and columns):
            return data if rows and columns else None
        layout, top, left = str(value.layout), 0, 0
        # A cut of a cut is made at once, so that the rest of the first is never read.
        if data.target is cut_packed:
            data, layout, top, _, left, _ = data.args
        corners = top + rows.start, top + rows.stop, left + columns.start, left + columns.stop
        return self._call(cut_packed, data, layout, *corners)

    def _reshard(self, value: Value, x: fx.Node, step: Transition) -> Any:
        kind, axis, before, after = step
        at, count = self._rank.coordinates, self._problem.mesh[axis]
        if count == 1:
            return x
        if kind in LOCAL_KINDS:
            return self._cut(value, x, before, after)

        def sizes(spec: Spec) -> list[int]:
            """What each rank along the axis holds of the dimension that it shards."""
            everyone = ((*at[:axis], index, *at[axis + 1 :]) for index in range(count))
            return [len(self._part(value, spec, spec[axis], each)) for each in everyone]

        old, new = before[axis], after[axis]
        source = (old, sizes(before)) if isinstance(old, int) else (old,)
        target = (new, sizes(after), at[axis]) if isinstance(new, int) else ()
        return self._call(getattr(collectives, kind), x, *source, *target, self._rank.groups[axis])
