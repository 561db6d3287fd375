"""Lets a step's recurrences go back over rejected tokens, with no second read of the weights.

A step with a draft copies what they read into a journal, and leaves their state as it was. The
next step first runs them alone over the part that was accepted. Both journals are inputs of
[rows, tokens, floats], and one with no rows turns its half of this off.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxlathe.generation.step_plan import TEXT_INPUTS
from fxlathe.kernels import recurrent
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.torch_private import new_size
from fxlathe.passes.effects import aliased_by, is_number, written_by
from fxlathe.passes.fusion.nodes import INPUTS, is_float, require, shape
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.recurrence.editor import reached
from fxlathe.passes.values import Values

aten = torch.ops.aten

_RECURRENCES = (recurrent.delayed, recurrent.short_conv, recurrent.running, recurrent.scan)
_LINE = 16  # Floats. Each operand in a journal starts a cache line.


def add_inputs(graph: fx.Graph) -> list[fx.Node]:
    """Every plan takes them, so that its other inputs have one place."""
    with graph.inserting_before(graph.find_nodes(op="placeholder")[TEXT_INPUTS - 1].next):
        return [graph.placeholder(name) for name in ("accepted", "journal")]


def keep_journals(graph: fx.Graph, inputs: list[fx.Node]) -> int:
    """Returns their width. Raises `Declined`, and changes nothing, if a state cannot go back."""
    ids = graph.find_nodes(op="placeholder")[0]
    starts, width = dict[fx.Node, dict[fx.Node, int]](), 0
    for node in _recurrences(graph):
        own = starts[node] = {}
        for x in (x for x in node.all_input_nodes if shape(x)[:1] == (math.prod(shape(ids)),)):
            require(is_float(x), "its recurrence reads integers")
            own[x], width = width, width + -(-math.prod(shape(x)[1:]) // _LINE) * _LINE
    if not starts:
        return 0
    known = Values.of(graph).mode.shape_env
    rows, tokens, written = (new_size(known, f"journal{at}", 2, 2, None) for at in range(3))
    accepted = _Journal(inputs[0], rows, tokens, width)
    journal = _Journal(inputs[1], written, ids.meta["val"].shape[1], width)
    for node, own in starts.items():
        accepted.replay(node, own)
        journal.record(node, own)
    return width


def _recurrences(graph: fx.Graph) -> Iterator[fx.Node]:
    """Besides their states, only keys and values may outlast a step."""
    for node in graph.nodes:
        if node.target in _RECURRENCES:
            state = node.all_input_nodes[0]
            alone = all(user is node or is_number(user) for user in state.users)
            require(alone and state.op == "placeholder", "its recurrent state cannot go back")
            yield node
        elif node.target is not extend_cache:
            memory = (each for x in written_by(node) for each in reached(x, aliased_by))
            require(all(x.op not in INPUTS for x in memory), "its state cannot go back")


class _Journal:
    """`starts` has the first column of each operand of a recurrence."""

    def __init__(self, given: fx.Node, *sizes: Any) -> None:
        graph = self._graph = given.graph
        with (values := Values.of(graph)).running():
            given.meta["val"] = torch.empty(sizes, dtype=torch.float32, device="cpu")
        self._values = values
        # Among the recurrences, a node for a size would cut the plan in two.
        with graph.inserting_before(next(node for node in graph.nodes if node.op not in INPUTS)):
            self._rows = self._call(given, aten.sym_size.int, given, 0)
            self._tokens = self._call(given, aten.sym_size.int, given, 1)
            self._count = self._call(given, operator.mul, self._rows, self._tokens)
            self._flat = self._call(given, aten.view.default, given, [self._count, sizes[2]])

    def replay(self, node: fx.Node, starts: dict[fx.Node, int]) -> None:
        with self._graph.inserting_before(node):
            swaps = {x: self._entry(x, start) for x, start in starts.items()}
            swaps[node.all_input_nodes[0]] = self._state(node)
            swaps |= dict.fromkeys(filter(is_number, node.all_input_nodes), self._tokens)
            self._call(node, node.target, *fx.map_arg(node.args, lambda x: swaps.get(x, x)))

    def record(self, node: fx.Node, starts: dict[fx.Node, int]) -> None:
        """The state is in the CPU's cache here, so saving it and putting it back cost little."""
        with self._graph.inserting_before(node):
            for x, start in starts.items():
                wanted = self._call(node, aten.narrow.default, x, 0, 0, self._count)
                self._call(node, aten.copy_.default, self._entry(x, start), wanted)
            saved = self._call(node, aten.clone.default, state := self._state(node))
        with self._graph.inserting_before(node.next):
            self._call(node, aten.copy_.default, state, saved)

    def _state(self, node: fx.Node) -> fx.Node:
        return self._call(node, aten.narrow.default, node.args[0], 0, 0, self._rows)

    def _entry(self, x: fx.Node, start: int) -> fx.Node:
        part = self._call(x, aten.narrow.default, self._flat, 1, start, math.prod(shape(x)[1:]))
        return self._call(x, aten.view.default, part, [self._count, *shape(x)[1:]])

    def _call(self, origin: fx.Node, op: Any, *args: Any) -> fx.Node:
        node = self._graph.call_function(op, args)
        node.meta.update(inherited_meta(origin))
        return self._values.describe(node)
