"""Makes the lowered graph of a step fit to check drafts.

It gets three more inputs, `DRAFT_INPUTS`: how many of the last positions to give logits for, and
two journals of what recurrences read. A recurrent state cannot go back, so a step that writes a
journal leaves the state as it was. The next step first runs the recurrences alone over the part
that was accepted, which reads no weights. A journal with no rows turns either off.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.generation.speculation.exactness import (
    require_no_sums_over_the_text,
    require_positions_from_the_start,
)
from fxlathe.generation.step_plan import TEXT_INPUTS
from fxlathe.kernels import recurrent
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.torch_private import new_size
from fxlathe.passes.driver import remove_dead_code
from fxlathe.passes.effects import aliased_by, is_number, op_of, written_by
from fxlathe.passes.fusion.nodes import INPUTS, is_float, require, shape
from fxlathe.passes.graphs import inherited_meta
from fxlathe.passes.recurrence.editor import reached
from fxlathe.passes.values import Values, argument, expression

aten = torch.ops.aten

_RECURRENCES = (recurrent.delayed, recurrent.short_conv, recurrent.running, recurrent.scan)
_LINE = 16  # Floats. Each operand in a journal starts a cache line.


class _Journal(NamedTuple):
    flat: fx.Node
    """With `entries` rows, which is `rows` times `tokens`."""
    rows: fx.Node
    tokens: fx.Node
    entries: fx.Node


class Widening:
    def __init__(self, graph: fx.Graph) -> None:
        """Adds the inputs, which every plan takes."""
        self._graph, self._values = graph, Values.of(graph)
        inputs = graph.find_nodes(op="placeholder")
        self._ids, self._length = inputs[0], shape(inputs[2])[1]
        with graph.inserting_before(inputs[TEXT_INPUTS - 1].next):
            names = ("logits_to_keep", "accepted", "journal")
            self._kept, self._accepted, self._journal = map(graph.placeholder, names)
        self._first = next(node for node in graph.nodes if node.op not in INPUTS)
        self.rows, self._tokens = shape(self._ids)

    def widen(self) -> int:
        """Returns a journal's width. Raises `Declined` before it changes anything."""
        require_no_sums_over_the_text(self._graph, self.rows)
        require_positions_from_the_start(self._graph, self._length)
        recurrences, (cut, tail) = [*self._recurrences()], self._tail()
        self._keep_more(cut, tail)
        width = self._add_journals(recurrences) if recurrences else 0
        remove_dead_code(self._graph)
        return width

    def _recurrences(self) -> Iterator[fx.Node]:
        """Besides those, only keys and values may outlast a step."""
        for node in self._graph.nodes:
            if node.target in _RECURRENCES:
                state = node.all_input_nodes[0]
                alone = all(user is node or is_number(user) for user in state.users)
                fits = state.op == "placeholder" and all(map(is_float, self._operands(node)))
                require(alone and fits, "its recurrent state cannot go back")
                yield node
            elif node.target is not extend_cache:
                memory = (each for x in written_by(node) for each in reached(x, aliased_by))
                require(all(x.op not in INPUTS for x in memory), "its state cannot go back")

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        """Those with a row for each token."""
        return [x for x in node.all_input_nodes if shape(x)[:1] == (self.rows * self._tokens,)]

    def _tail(self) -> tuple[fx.Node, list[fx.Node]]:
        """The node that takes the last position, and those from there to the logits."""

        def varies(node: fx.Node) -> bool:
            return not all(isinstance(size, int) for size in shape(node))

        def sources(node: fx.Node) -> list[fx.Node]:
            is_cut = any(shape(x)[1:2] == (self._tokens,) for x in node.all_input_nodes)
            return [] if is_cut else [*filter(varies, node.all_input_nodes)]

        cut, *tail = sorted(reached(self._graph.output_node().all_input_nodes[0], sources))
        reason = "its last layers run for the last position alone"
        require(self._takes_the_last(cut), reason)
        for node in tail:
            own = {*filter(varies, node.all_input_nodes)} <= {cut, *tail}
            fixed = all(isinstance(size, int) for size in shape(node)[1:])
            require(own and fixed and shape(node)[0] == self.rows and node.op not in INPUTS, reason)
            sizes = [expression(x.meta["val"]) for x in node.all_input_nodes if is_number(x)]
            require(all(size == self.rows for size in sizes), reason)
        return cut, tail

    def _takes_the_last(self, node: fx.Node) -> bool:
        if op_of(node) not in ("slice", "select") or argument(node, "dim") not in (1, -2):
            return False
        rows, tokens, *rest = shape(node.args[0])
        fits = (rows, tokens) == (self.rows, self._tokens) and [*map(type, rest)] == [int]
        last = argument(node, "start" if op_of(node) == "slice" else "index") == -1
        return fits and last and math.prod(shape(node)[1:]) == rest[0]

    def _keep_more(self, cut: fx.Node, tail: list[fx.Node]) -> None:
        """The tail takes any batch, so the positions go through it as rows, one after another."""
        self._kept.meta["val"], x = self._symbol("kept"), cut.args[0]
        with self._graph.inserting_before(self._first):
            rows, tokens = (self._call(cut, aten.sym_size.int, self._ids, axis) for axis in (0, 1))
            first = self._call(cut, operator.sub, tokens, self._kept)
            count = self._call(cut, operator.mul, rows, self._kept)
        with self._graph.inserting_before(cut):
            last = self._call(cut, aten.narrow.default, x, 1, first, self._kept)
            turned = self._call(cut, aten.transpose.int, last, 0, 1)
            flat = self._call(cut, aten.reshape.default, turned, [count, *shape(cut)[1:]])
        for node in tail:
            for source in node.all_input_nodes:
                if source is cut or is_number(source):
                    node.replace_input_with(source, flat if source is cut else count)
            self._values.describe(node)

    def _add_journals(self, recurrences: list[fx.Node]) -> int:
        operands = [(node, x) for node in recurrences for x in self._operands(node)]
        starts, width = {}, 0
        for node, x in operands:
            starts[node, x] = width
            width += -(-math.prod(shape(x)[1:]) // _LINE) * _LINE
        tokens = self._ids.meta["val"].shape[1]
        earlier = self._symbol("accepted_rows"), self._symbol("accepted_tokens"), width
        forms = earlier, (self._symbol("journal_rows"), tokens, width)
        with self._values.running():
            self._accepted.meta["val"], self._journal.meta["val"] = (
                torch.empty(form, dtype=torch.float32, device="cpu") for form in forms
            )
        accepted, journal = map(self._opened, (self._accepted, self._journal))
        for node in recurrences:
            own = {x: starts[node, x] for x in self._operands(node)}
            self._replay(node, accepted, own)
            self._record(node, journal, own)
        return width

    def _opened(self, journal: fx.Node) -> _Journal:
        with self._graph.inserting_before(self._first):  # Later, a size would cut the plan in two.
            rows, tokens = (
                self._call(journal, aten.sym_size.int, journal, axis) for axis in (0, 1)
            )
            count = self._call(journal, operator.mul, rows, tokens)
            flat = self._call(journal, aten.view.default, journal, [count, shape(journal)[2]])
        return _Journal(flat, rows, tokens, count)

    def _replay(self, node: fx.Node, journal: _Journal, starts: dict[fx.Node, int]) -> None:
        with self._graph.inserting_before(node):
            swaps = {x: self._entry(x, journal, start) for x, start in starts.items()}
            state = node.all_input_nodes[0]
            swaps[state] = self._call(node, aten.narrow.default, state, 0, 0, journal.rows)
            swaps |= dict.fromkeys(filter(is_number, node.all_input_nodes), journal.tokens)
            self._call(node, node.target, *fx.map_arg(node.args, lambda x: swaps.get(x, x)))

    def _record(self, node: fx.Node, journal: _Journal, starts: dict[fx.Node, int]) -> None:
        """The state is in the CPU's cache here, so saving it and putting it back cost little."""
        with self._graph.inserting_before(node):
            for x, start in starts.items():
                wanted = self._call(node, aten.narrow.default, x, 0, 0, journal.entries)
                self._call(node, aten.copy_.default, self._entry(x, journal, start), wanted)
            state = self._call(node, aten.narrow.default, node.args[0], 0, 0, journal.rows)
            saved = self._call(node, aten.clone.default, state)
        with self._graph.inserting_before(node.next):
            self._call(node, aten.copy_.default, state, saved)

    def _entry(self, x: fx.Node, journal: _Journal, start: int) -> fx.Node:
        part = self._call(x, aten.narrow.default, journal.flat, 1, start, math.prod(shape(x)[1:]))
        return self._call(x, aten.view.default, part, [journal.entries, *shape(x)[1:]])

    def _symbol(self, name: str) -> Any:
        """A new size. Its example fits within those of the traced rows and tokens."""
        return new_size(self._values.mode.shape_env, name, 2, 2, None)

    def _call(self, origin: fx.Node, op: Any, *args: Any) -> fx.Node:
        node = self._graph.call_function(op, args)
        node.meta.update(inherited_meta(origin))
        return self._values.describe(node)
