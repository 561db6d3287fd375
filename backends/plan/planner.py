"""Joins each run of nodes that have a step into one `Segment`, and gives their results buffers.

A node without a step stays as it is. If it needs nothing from the run that is being collected it
moves in front of that run; otherwise it ends the run. Views cost nothing inside a run, and are
made again outside it for whoever needs them there.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

import fxlathe.backends.plan.attention
import fxlathe.backends.plan.layers
import fxlathe.backends.plan.moves
import fxlathe.backends.plan.pointwise
import fxlathe.backends.plan.recurrent
import fxlathe.backends.plan.reductions
import fxlathe.backends.plan.routing
import fxlathe.backends.plan.windows  # noqa: F401  (They declare the steps.)
from fxlathe.backends.plan import steps
from fxlathe.backends.plan.builder import Builder, holders_in
from fxlathe.backends.plan.segment import Segment
from fxlathe.backends.plan.views import Size, View, as_view, is_copy, temporary
from fxlathe.kernels.torch_private import set_grad_enabled
from fxlathe.passes.driver import Declined, decline_record, remove_dead_code
from fxlathe.passes.effects import Effects, must_run, op_of, written_by
from fxlathe.passes.fusion import fuse
from fxlathe.passes.fusion.linears import fusions
from fxlathe.passes.fusion.nodes import INPUTS, shape
from fxlathe.passes.graphs import empty_like, history
from fxlathe.passes.values import tensor_of


def plan(gm: fx.GraphModule) -> fx.GraphModule:
    """A graph with the same inputs and results, for use where no gradients are needed.

    Its `history` has the declines of fusion and planning alone, and `meta["fused"]` the `fusions`.
    """
    scratch = Builder(holders_in(gm.graph))
    fused = fuse(gm, functools.partial(steps.trial, scratch))
    planned = _Planner(fused, scratch).planned
    planned.meta["fused"] = fusions(fused.graph)
    return planned


def _results(node: fx.Node) -> dict[fx.Node, Any]:
    """The nodes that hold the tensors of a step, each with its index among them."""
    if isinstance(node.meta.get("val"), Tensor):
        return {node: 0}
    return {user: user.args[1] for user in node.users if user.target is operator.getitem}


def _writes_nothing(node: fx.Node) -> bool:
    targets = written_by(node) if op_of(node) else []
    return bool(targets) and all(0 in shape(each) for each in targets)


class _Planner:
    def __init__(self, gm: fx.GraphModule, scratch: Builder) -> None:
        self.planned = empty_like(gm)
        self._holders, self._effects = holders_in(gm.graph), Effects(gm.graph)
        self._reinterprets = any(n.target is torch.ops.aten.view.dtype for n in gm.graph.nodes)
        writes = [target for node in gm.graph.nodes for target in written_by(node)]
        for node in gm.graph.nodes:
            if node.meta.get("written") and not self._overlap([node], writes):
                del node.meta["written"]  # A mask is no view of a cache.
        self._views: dict[fx.Node, tuple[fx.Node, Size]] = {}  # Each one's base, and its offset.
        self._find_views(gm.graph, scratch)

        self._steps: dict[fx.Node, steps.Traits] = {}
        self._for_aten: set[fx.Node] = set()
        needed = self._cover(gm.graph, scratch)

        self._runs: list[list[fx.Node] | fx.Node] = []
        self._open: list[fx.Node] = []
        self._pending: set[fx.Node] = set()
        self._escaping: set[fx.Node] = set()
        self._copies: dict[fx.Node, fx.Node] = {}
        for node in gm.graph.nodes:
            if node.op in INPUTS:
                self._outside(node)
            elif node in needed:
                self._schedule(node)

        # Whoever reads the result of a write in place reads the tensor that it wrote to.
        for node in reversed(gm.graph.nodes):
            if node in self._escaping and node in self._steps:
                self._escaping |= self._reads(written_by(node))

        self._placed: dict[fx.Node, View] = {}
        for run in self._runs:
            if isinstance(run, fx.Node):
                self._outside(run)
            else:
                self._emit(run)
        remove_dead_code(self.planned.graph)
        self.planned.recompile()

    def _find_views(self, graph: fx.Graph, scratch: Builder) -> None:
        # A view is made late, so its source must keep its shape: no `t_` or `unsqueeze_`.
        reshaped = [
            target
            for node in graph.nodes
            if torch.Tag.inplace_view in getattr(node.target, "tags", ())
            and op_of(node) != "detach_"
            for target in written_by(node)
        ]
        for node in graph.nodes:
            with contextlib.suppress(Declined):
                found = as_view(node)
                if found and not any(self._effects.may_alias(node, each) for each in reshaped):
                    scratch.require_sizes(node)
                    base, offset = self._views.get(found[0], (found[0], 0))
                    self._views[node] = base, offset + found[1]

    def _bases(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return {self._views[node][0] if node in self._views else node for node in nodes}

    def _reads(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """What it takes to make these outside a run: `x.type_as(y)` needs `y` as well."""
        seen, stack = set[fx.Node](), list(nodes)
        while stack:
            node = stack.pop()
            if node not in seen and node in self._views:
                maker = node.all_input_nodes[0] if node.target is operator.getitem else node
                stack += maker.all_input_nodes
            seen.add(node)
        return {node for node in seen if node not in self._views}

    def _cover(self, graph: fx.Graph, scratch: Builder) -> set[fx.Node]:
        """Finds the nodes that have to run, and their steps. A step may not need every input."""
        needed: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if not (node in needed or (must_run(node) and not _writes_nothing(node))):
                continue
            needed.add(node)
            try:
                if steps.step_of(node.target):
                    self._steps[node] = step = steps.trial(scratch, node)
                    needed |= self._bases(step.operands) | self._reads(written_by(node))
            except Declined as declined:
                history(self.planned).declines.append(decline_record("plan", node, declined.reason))
            if node not in self._steps or self._is_optional(node):
                needed |= (reads := self._reads(node.all_input_nodes))
                passes_on = node.target is operator.getitem and node not in self._for_aten
                self._for_aten |= set() if passes_on or node.op == "output" else reads
        return needed

    def _is_optional(self, node: fx.Node) -> bool:
        return self._steps[node].light and node in self._for_aten

    def _schedule(self, node: fx.Node) -> None:
        if node.target is operator.getitem and node.args[0] in self._steps:
            return
        if step := self._steps.get(node):
            bases = self._bases(step.operands)
            if bases & self._pending or not self._is_optional(node):
                self._escaping |= (bases | self._bases(written_by(node))) - self._pending
                self._open.append(node)
                self._pending.update(_results(node))
                return
        reads = self._reads(node.all_input_nodes)
        self._escaping |= reads
        if self._open and (reads & self._pending or not self._can_lead(node, reads)):
            self._runs.append(self._open)
            self._open, self._pending = [], set()
        self._runs.append(node)

    def _can_lead(self, node: fx.Node, reads: set[fx.Node]) -> bool:
        """Whether a node may run before the open steps, which come first in the graph."""
        if must_run(node) and not op_of(node):
            return node.target is set_grad_enabled
        writes, watched = written_by(node), [each for each in reads if each.meta.get("written")]
        return not any(
            self._overlap(writes, self._steps[each].operands)
            or self._overlap(watched, written_by(each))
            for each in (self._open if writes or watched else ())
        )

    def _overlap(self, some: Sequence[fx.Node], others: Sequence[fx.Node]) -> bool:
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
            graph = self.planned.graph
            self._copies[node] = copy = graph.node_copy(node, self._outside)
            # Made this late, a parameter's copy may be past the end of a `no_grad` block.
            if node in self._views and self._views[node][0].op in INPUTS and is_copy(node):
                self._copies[node] = graph.call_function(torch.ops.aten.detach.default, (copy,))
        return self._copies[node]

    def _view(self, node: fx.Node) -> View:
        traced = self._placed.get(node) or View.of(node.meta["val"], node)
        if node not in self._views:
            return traced
        base, offset = self._views[node]
        return self._view(base).laid_out(traced.shape, traced.strides, offset)

    def _emit(self, run: list[fx.Node]) -> None:
        builder, outputs = Builder(self._holders), list[fx.Node]()
        for node in run:
            step, results = self._steps[node], _results(node)
            ys = [_temporary_for(value, step.rounds) for value in steps.values_of(node)]
            for result, index in results.items():
                if not step.result and result in self._escaping:
                    outputs.append(result)
                    ys[index] = View.of(result.meta["val"], result)
            in_place = steps.emit(builder, node, ys, self._view).result
            self._placed |= {result: in_place or ys[index] for result, index in results.items()}

        data, arguments = builder.finish(outputs)
        graph = self.planned.graph
        call = graph.call_function(Segment(data), tuple(map(self._outside, arguments)))
        for index, node in enumerate(outputs):
            self._copies[node] = graph.call_function(operator.getitem, (call, index))
        for node in run:
            if self._steps[node].result and node in self._escaping:
                self._copies[node] = self._outside(node.all_input_nodes[0])


def _temporary_for(value: Tensor, rounds: bool) -> View:
    traced = View.of(value)
    dtype = traced.dtype if rounds or not traced.dtype.is_floating_point else torch.float32
    return temporary(traced.shape, dtype).laid_out(traced.shape, traced.strides)
