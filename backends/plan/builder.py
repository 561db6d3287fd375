"""Collects kernel calls on views, gives the temporaries their places, and writes the plan."""

import dataclasses
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxlathe.backends.plan.assignments import Assignment
from fxlathe.backends.plan.inlining import inlined
from fxlathe.backends.plan.terms import Term, stored
from fxlathe.backends.plan.views import Size, Temporary, View, same, temporary
from fxlathe.kernels import native
from fxlathe.passes.fusion.nodes import INPUTS, require
from fxlathe.passes.values import expression, shape_of

_OPERATIONS = {"Add": "add", "Mul": "multiply", "Pow": "multiply", "Max": "max", "Min": "min"}
_OPERATIONS |= {"FloorDiv": "floor_divide", "CleanDiv": "floor_divide"}
_OPERATIONS |= {"Mod": "modulo", "PythonMod": "modulo"}
_FAULT_WORD = View(object(), torch.int64, (), ())

Holders = dict[Any, tuple[fx.Node, int | None]]
"""For each symbol an input of the graph, and its size's axis, its stride's `~axis`, or None."""


def _sizes_of(value: Any) -> list[Size]:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return [expression(size) for size in (*value.shape, *value.stride())]
    return [expression(value)] if isinstance(value, torch.SymInt) else []


def holders_in(graph: fx.Graph) -> Holders:
    holders: Holders = {}
    for node in (node for node in graph.nodes if node.op in INPUTS):
        sizes = _sizes_of(node.meta.get("val"))
        axes = range(len(sizes) // 2)
        for size, axis in zip(sizes, [*axes, *(~axis for axis in axes)] or [None], strict=False):
            if getattr(size, "is_Symbol", False):
                holders.setdefault(size, (node, axis))
    return holders


class KernelCall(NamedTuple):
    kernel: str
    words: list[Any]
    buffers: list[Any]
    written: list[Any]


class Builder:
    node: fx.Node
    """Whose step is adding calls."""

    def __init__(self, holders: Holders) -> None:
        self.calls: list[Any] = []  # Each a `KernelCall`, or until `finish` an `Assignment`.
        self._holders = holders
        self._faults: list[str] = []
        self._symbols: list[tuple[fx.Node, int | None]] = []
        self._terms: list[tuple[int, int, int]] = []
        self._number = functools.cache(self._new_number)

    def call(self, kernel: str, **arguments: Any) -> None:
        """As `native.run`, with views for tensors and expressions for integers."""
        signature = native.signature(kernel)
        given = list(zip(signature.kinds, signature.flatten(arguments), strict=True))
        words = [float(word) if kind == "real" else word for kind, word in given]
        buffers = [word.buffer for word in words if isinstance(word, View)]
        written = [word.buffer for kind, word in given if kind == "written" and word]
        self.calls.append(KernelCall(kernel, words, buffers, written))

    def assign(self, y: View, value: Any, **how: Any) -> None:
        """Writes a term, a view or a number, broadcast to `y`. See `Assignment` for `how`."""

        def fitted(view: View) -> View:
            for size, wanted in zip(view.shape[::-1], y.shape[::-1], strict=False):
                if size != 1:
                    self.check_equal([size], [wanted])
            return view.expand(y.shape)

        given = Assignment(y, stored(value, y.dtype), **how).with_views(fitted)
        for view in given.reads:
            if view.buffer is y.buffer and (view != given.y or not given.is_plain):
                # Each tile is written before the next is read.
                copy = temporary(y.shape, torch.int64 if given.value.integer else torch.float32)
                self.assign(copy, given.value)
                given = dataclasses.replace(
                    given, value=Term("load", given.value.integer, (), copy)
                )
                break
        given.arguments()
        self.calls.append(given)

    def fault(self, message: str) -> dict[str, Any]:
        """The argument with which a kernel makes the call raise an IndexError."""
        self._faults += [message] * (message not in self._faults)
        return {"word": _FAULT_WORD, "code": self._faults.index(message) + 1}

    def check_at_most(self, size: Size, limit: Size) -> None:
        """Makes each call compare two sizes before any kernel runs, unless they are the same."""
        if not same(size, limit):
            self._term("at_most", self._number(size), self._number(limit))

    def check_equal(self, some: Sequence[Size], others: Sequence[Size]) -> None:
        for one, other in zip(some, others, strict=True):
            self.check_at_most(one, other)
            self.check_at_most(other, one)

    def require_sizes(self, node: fx.Node) -> None:
        """Declines a node unless a plan can compute all sizes around it."""
        for each in (node, *node.all_input_nodes):
            for size in _sizes_of(each.meta.get("val")):
                self._number(size)

    def _term(self, operation: str, a: int, b: int = 0) -> int:
        self._terms.append((native.OPERATIONS[operation], a, b))
        return len(self._terms) - 1

    def _new_number(self, size: Size) -> int:
        """The place of a size among the numbers that the plan computes on each call."""
        if isinstance(size, int) or size.is_Integer:
            return self._term("constant", int(size))
        if size in self._holders:
            self._symbols.append(self._holders[size])
            return self._term("symbol", len(self._symbols) - 1)
        known = type(size).__name__ in _OPERATIONS and (not size.is_Pow or size.exp in range(2, 9))
        require(known, "its sizes do not follow from those of the graph's inputs")
        parts = [size.base] * int(size.exp) if size.is_Pow else size.args
        combine = functools.partial(self._term, _OPERATIONS[type(size).__name__])
        return functools.reduce(combine, map(self._number, parts))

    def _place_temporaries(self, bases: dict[Any, int]) -> list[int]:
        """Gives a temporary the base of a dead one of its size, which is still in the cache."""
        last_use = {buffer: i for i, call in enumerate(self.calls) for buffer in call.buffers}
        first_base = len(bases)
        sizes: list[int] = []
        free: dict[Size, list[int]] = {}
        for i, call in enumerate(self.calls):
            temporaries = [b for b in dict.fromkeys(call.buffers) if isinstance(b, Temporary)]
            for buffer in (b for b in temporaries if b not in bases):
                if not free.setdefault(buffer.nbytes, []):
                    free[buffer.nbytes].append(first_base + len(sizes))
                    sizes.append(self._number(buffer.nbytes))
                bases[buffer] = free[buffer.nbytes].pop()
            for buffer in (b for b in temporaries if last_use[b] == i):
                free[buffer.nbytes].append(bases[buffer])
        bases[_FAULT_WORD.buffer] = first_base + len(sizes)
        return sizes

    def _slot(self, word: Any, bases: dict[Any, int]) -> tuple[int, int]:
        if word is None or isinstance(word, int):
            return native.Plan.PLAIN, int(word or 0)
        if isinstance(word, View):
            return bases[word.buffer], self._number(word.offset * word.dtype.itemsize)
        if isinstance(word, float):
            return native.Plan.PLAIN, struct.unpack("q", struct.pack("d", word))[0]
        return native.Plan.NUMBER, self._number(word)

    def _form(self, node: fx.Node) -> list[Any]:
        value = node.meta["val"]
        shape, strides = shape_of(value), map(expression, value.stride())
        dtype = str(value.dtype).removeprefix("torch.")
        return [dtype, list(map(self._number, shape)), list(map(self._number, strides))]

    def finish(self, outputs: Sequence[fx.Node]) -> tuple[dict[str, Any], list[fx.Node]]:
        """The plan as plain data for a `Segment`, and the nodes to call that with."""
        joined, self.calls = inlined(self.calls), []
        for each in joined:
            if isinstance(each, Assignment):
                self.call("pointwise", **each.arguments(_FAULT_WORD))
            else:
                self.calls.append(each)
        used = dict.fromkeys(buffer for call in self.calls for buffer in call.buffers)
        inputs = [node for node in used if isinstance(node, fx.Node) and node not in outputs]
        written = {buffer for call in self.calls for buffer in call.written}
        bases: dict[Any, int] = {node: i for i, node in enumerate([*inputs, *outputs])}
        temporaries = self._place_temporaries(bases)
        data = {
            "terms": self._terms,
            "steps": [
                [kernel, [self._slot(w, bases) for w in words]] for kernel, words, *_ in self.calls
            ],
            "temporaries": temporaries,
            "faults": self._faults,
            "inputs": len(inputs),
            "written": [i for i, node in enumerate(inputs) if node in written],
            "outputs": [self._form(node) for node in outputs],
            # Whoever calls the graph answers for its own inputs' shapes and strides.
            "checked": [[i, *self._form(n)] for i, n in enumerate(inputs) if n.op not in INPUTS],
        }
        arguments = list(dict.fromkeys(inputs + [node for node, _ in self._symbols]))
        data["symbols"] = [[arguments.index(node), axis] for node, axis in self._symbols]
        return data, arguments
