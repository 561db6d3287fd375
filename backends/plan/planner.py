"""Covers a graph with steps, and joins each run of them into one `Segment`.

A node without a step stays as it is. If it needs nothing from the run that is being collected it
moves in front of that run; otherwise it ends the run. Views cost nothing inside a run, and are
made again outside it for whoever needs them there.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan import linears
from fxlathe.backends.plan.attention import ATTENTION_MATCHERS
from fxlathe.backends.plan.builder import Buffer, Builder, symbols_in
from fxlathe.backends.plan.experts import experts_step
from fxlathe.backends.plan.generic import generic_step
from fxlathe.backends.plan.segment import Segment
from fxlathe.backends.plan.steps import MATCHERS, Step, Views, present
from fxlathe.backends.plan.views import View, aten_name, derive, is_copy, is_view, source_of
from fxlathe.passes import effects
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.graphs import empty_like
from fxlathe.passes.sizes import Sizes
from fxlathe.passes.values import UnknownValueError, expression, shape_of, tensor_of

_INPUTS = ("placeholder", "get_attr")
_DETACH = torch.ops.aten.detach.default
_SIZE_READERS = ("sym_size", "sym_stride", "sym_numel")
_MATCHERS = (*ATTENTION_MATCHERS, *MATCHERS, experts_step, generic_step)


def plan(gm: fx.GraphModule) -> fx.GraphModule:
    """A graph with the same inputs and results, for use where no gradients are needed.

    `gm` keeps its meaning, but not all of its nodes.
    """
    return _Planner(gm).planned


def _sizes_of(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return [expression(size) for size in (*value.shape, *value.stride())]
    return [expression(value)] if isinstance(value, torch.SymInt) else []


class _Planner:
    def __init__(self, gm: fx.GraphModule) -> None:
        self.planned = empty_like(gm)
        self._graph = self.planned.graph
        self._copies: dict[fx.Node, fx.Node] = {}
        self._views: set[fx.Node] = set()
        self._release_tensors(gm.graph)
        self._symbols: dict[Any, tuple[fx.Node, int | None]] = {}
        for node in gm.graph.nodes:
            if node.op in _INPUTS:
                self._outside(node)
                self._note_symbols(node)
        self._effects = effects.Effects(gm.graph)
        self._views = self._find_views(gm.graph)
        self._reinterprets = any(n.target is torch.ops.aten.view.dtype for n in gm.graph.nodes)
        self._steps: dict[fx.Node, Step] = {}
        self._aliases: dict[fx.Node, Callable[[Views], View]] = {}
        self._needed: set[fx.Node] = set()
        self._for_aten: set[fx.Node] = set()
        self._cover(gm.graph)

        self._runs: list[list[Step] | fx.Node] = []
        self._open: list[Step] = []
        self._pending: set[fx.Node] = set()
        self._escaping: set[fx.Node] = set()
        for node in gm.graph.nodes:
            if node in self._needed and node not in self._copies and node not in self._views:
                self._schedule(node)
        for run in self._runs:
            if isinstance(run, fx.Node):
                self._outside(run)
            else:
                self._emit(run)
        remove_dead_code(self._graph)
        self.planned.recompile()

    def _note_symbols(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        rank = value.dim() if isinstance(value, torch.Tensor) else 0
        for index, size in enumerate(_sizes_of(value)):
            if getattr(size, "is_Symbol", False):
                axis = None if not rank else index if index < rank else ~(index - rank)
                self._symbols.setdefault(size, (node, axis))

    def _computable(self, node: fx.Node) -> bool:
        """Whether all sizes around a node follow from the graph's inputs."""
        values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
        found = [symbols_in(size) for value in values for size in _sizes_of(value)]
        return all(symbols is not None and symbols <= self._symbols.keys() for symbols in found)

    def _find_views(self, graph: fx.Graph) -> set[fx.Node]:
        # A view is made late, so its source must keep its shape: no `t_` or `unsqueeze_`.
        reshaped = [
            target
            for node in graph.nodes
            if torch.Tag.inplace_view in getattr(node.target, "tags", ())
            and aten_name(node) != "detach_"
            for target in effects.written_by(node)
        ]
        return {
            node
            for node in graph.nodes
            if self._computable(node) and is_view(node)
            if not any(self._effects.may_alias(node, target) for target in reshaped)
        }

    def _release_tensors(self, graph: fx.Graph) -> None:
        """Stops nodes that only look at a tensor's shape or type from holding on to it."""
        sizes = Sizes(graph)
        for node in list(graph.nodes):
            name = aten_name(node)
            if name in _SIZE_READERS and node.args[0].op not in _INPUTS:
                with contextlib.suppress(UnknownValueError), graph.inserting_before(node):
                    size = sizes.node_for(node.meta["val"], ())
                    for user in list(node.users):
                        user.args, user.kwargs = fx.map_arg(
                            (user.args, user.kwargs),
                            lambda n: size if n is node else n,  # noqa: B023
                        )
                    graph.erase_node(node)
            elif name == "_assert_tensor_metadata":
                graph.erase_node(node)
            elif node.op == "placeholder":
                sizes.note(node)

    def _cover(self, graph: fx.Graph) -> None:
        """From the results back, so that the inside of a pattern is not computed as well."""
        found: list[linears.Linears] = []
        for node in reversed(graph.nodes):
            if not (node in self._needed or node.op == "output" or effects.must_run(node)):
                continue
            self._needed.add(node)
            step = None
            if node in self._views:
                self._needed.add(self._base(node))
                continue
            if node.op == "call_function" and self._computable(node) and "out" not in node.kwargs:
                if fused := linears.linears_at(node):
                    found.append(fused)
                    step = linears.step_for(fused)
                else:
                    step = next(filter(None, (match(node) for match in _MATCHERS)), None)
            if step is not None:
                self._steps[node] = step
                self._needed.update(step.operands, self._reads(present(step.writes)))
            if step is None or (step.light and node in self._for_aten):
                reads = self._reads(node.all_input_nodes)
                self._needed |= reads
                self._for_aten |= reads
        for merged in linears.merge(found[::-1]):
            if len(merged.results) > 1:
                step = linears.step_for(merged)
                self._steps.update(dict.fromkeys(merged.results, step))

    def _base(self, node: fx.Node) -> fx.Node:
        while node in self._views:
            node = source_of(node)  # type: ignore[assignment]
        return node

    def _bases(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return {self._base(node) for node in nodes}

    def _reads(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """What it takes to make these outside a run: `x.type_as(y)` needs `y` as well."""
        seen, stack = set[fx.Node](), list(nodes)
        while stack:
            node = stack.pop()
            if node not in seen and node in self._views:
                maker = node.all_input_nodes[0] if node.target is operator.getitem else node
                stack += maker.all_input_nodes
            seen.add(node)
        return seen - self._views

    def _schedule(self, node: fx.Node) -> None:
        step = self._steps.get(node)
        if step is not None and node is not step.results[0]:
            return
        if step is not None and step.light and node in self._for_aten:
            step = step if self._bases(step.operands) & self._pending else None
        if step is not None:
            self._escaping |= self._bases(step.operands) - self._pending
            self._escaping |= self._reads(present(step.writes))
            self._open.append(step)
            self._pending.update(step.results)
            return
        reads = self._reads(node.all_input_nodes)
        self._escaping |= reads
        if self._open and (reads & self._pending or not self._can_lead(node, reads)):
            self._runs.append(self._open)
            self._open, self._pending = [], set()
        self._runs.append(node)

    def _can_lead(self, node: fx.Node, reads: set[fx.Node]) -> bool:
        """Whether a node may run before the open steps, which come first in the graph."""
        if node.op == "output":
            return False
        if effects.must_run(node) and aten_name(node) is None:
            return effects.name_of(node) == "_set_grad_enabled"
        writes = effects.written_by(node)
        watched = [each for each in reads if each.meta.get("written")]
        return not any(
            self._overlap(writes, step.operands)
            or (step.writes is not None and self._overlap(watched, [step.writes]))
            for step in (self._open if writes or watched else ())
        )

    def _overlap(self, some: list[fx.Node], others: list[fx.Node]) -> bool:
        # Inputs may be views of one another, but hardly across integers and floats.
        def kind(node: fx.Node) -> bool | None:
            value = tensor_of(node)
            return None if value is None or self._reinterprets else value.dtype == torch.int64

        return any(
            self._effects.may_alias(one, other) and {kind(one), kind(other)} != {True, False}
            for one in some
            for other in others
        )

    def _outside(self, node: fx.Node) -> fx.Node:
        """The node of the planned graph with this one's value."""
        if node not in self._copies:
            self._copies[node] = copy = self._graph.node_copy(node, self._outside)
            # Made this late, a parameter's copy may be past the end of a `no_grad` block.
            if node in self._views and is_copy(node) and self._base(node).op in _INPUTS:
                self._copies[node] = self._graph.call_function(_DETACH, (copy,))
        return self._copies[node]

    def _emit(self, steps: list[Step]) -> None:
        builder = Builder()
        views: dict[fx.Node, View] = {}
        inputs: list[fx.Node] = []
        outputs: list[fx.Node] = []

        def view(node: fx.Node) -> View:
            if node not in views:
                if node in self._views:
                    views[node] = derive(node, view(source_of(node)))  # type: ignore[arg-type,assignment]
                elif node in self._aliases:
                    views[node] = self._aliases[node](view)
                else:
                    inputs.append(node)
                    views[node] = View.of(node, Buffer(may_alias="written" in node.meta))
            return views[node]

        for step in steps:
            for result in step.results:
                if step.alias is not None:
                    self._aliases[result] = step.alias
                elif result in self._escaping or result.meta.get("written"):
                    outputs.append(result)
                    views[result] = View.of(result, Buffer())
                else:
                    views[result] = _temporary(result, step.rounds)
            step.emit(builder, view)
            self.planned.meta.setdefault("fused", {}).update(step.fused)

        data = builder.finish(*([views[n].buffer for n in nodes] for nodes in (inputs, outputs)))
        written = self._bases(step.writes for step in steps if step.writes is not None)
        data |= {
            "inputs": len(inputs),
            "written": [i for i, node in enumerate(inputs) if node in written],
            "outputs": [_form(node, builder) for node in outputs],
            # Whoever calls the graph answers for its own inputs' shapes and strides.
            "checked": [
                [i, *_form(node, builder)]
                for i, node in enumerate(inputs)
                if node.op not in _INPUTS
            ],
        }
        holders = [self._symbols[symbol] for symbol in builder.symbols]
        places = {node: i for i, node in enumerate(dict.fromkeys(inputs + [n for n, _ in holders]))}
        data["symbols"] = [[places[node], axis] for node, axis in holders]

        call = self._graph.call_function(Segment(data), tuple(map(self._outside, places)))
        for index, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, index))
        for step in steps:
            if step.writes is not None and step.results[0] in self._escaping:
                self._copies[step.results[0]] = self._outside(step.writes)


def _temporary(node: fx.Node, rounds: bool) -> View:
    view = View.of(node)
    dtype = view.dtype if rounds else torch.float32
    return dataclasses.replace(view, buffer=Buffer(view.numel() * dtype.itemsize), dtype=dtype)


def _form(node: fx.Node, builder: Builder) -> list[Any]:
    value = node.meta["val"]
    shape, strides = shape_of(value), map(expression, value.stride())
    dtype = str(value.dtype).removeprefix("torch.")
    return [dtype, list(map(builder.number, shape)), list(map(builder.number, strides))]
