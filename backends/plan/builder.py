"""Collects kernel calls on views, gives the temporaries their places, and writes the plan."""

import dataclasses
import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxlathe.backends.plan.views import Size, View, dense_strides, same
from fxlathe.kernels import native

_OPERATIONS = {
    "Add": "add",
    "Mul": "multiply",
    "Pow": "multiply",
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "modulo",
    "PythonMod": "modulo",
    "Max": "max",
    "Min": "min",
}
# These use no scratch, so neighbours that share no data need no barrier between them.
_INDEPENDENT_KERNELS = frozenset({"elementwise"})
MOST_DIMENSIONS = 4

FAULT = object()
"""As an argument: the address of the plan's fault word."""


@functools.lru_cache(maxsize=4096)
def symbols_in(size: Size) -> frozenset[Any] | None:
    """None if a plan cannot compute this size."""
    if isinstance(size, int) or size.is_Integer:
        return frozenset()
    if size.is_Symbol:
        return frozenset({size})
    if type(size).__name__ not in _OPERATIONS or (size.is_Pow and size.exp not in range(2, 9)):
        return None
    parts: list[Any] = [symbols_in(part) for part in size.args]
    return None if None in parts else frozenset().union(*parts)


@functools.lru_cache(maxsize=4096)
def _typical(size: Size) -> int:
    """For ordering strides."""
    return size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 99)))


@dataclasses.dataclass(eq=False)
class Buffer:
    """An input or output tensor of the plan, or with `nbytes` a temporary."""

    nbytes: Size | None = None
    may_alias: bool = False
    """Whether it may be a view of another input that the graph writes to."""


@dataclasses.dataclass
class _Call:
    kernel: str
    arguments: list[Any]
    written: list[Buffer]

    def buffers(self) -> list[Buffer]:
        return [each.buffer for each in self.arguments if isinstance(each, View)]


def strided(view: View) -> dict[str, Any]:
    """The `Strided` of strided.h, for a view of four dimensions."""
    return {"data": view, "type": view.dtype, "strides": view.strides}


def _input(x: Any) -> dict[str, Any]:
    if isinstance(x, View):
        return strided(x) | {"integer": 0, "real": 0.0}
    integer, real = (0, x) if isinstance(x, float) else (x, 0.0)
    return {"data": None, "type": None, "strides": None, "integer": integer, "real": real}


def as_rows(views: Sequence[View], *, keep_width: bool) -> list[View]:
    """Views of one shape in four dimensions, as few of them used as can be, the last dense."""
    shape, rank = views[0].shape, len(views[0].shape)
    order = list(range(rank - 1))
    order.sort(key=lambda d: -_typical(views[1].strides[d] or views[0].strides[d]))
    order += [rank - 1] if rank and not keep_width else []
    axes: list[tuple[Size, list[Size]]] = []
    for d in (d for d in order if shape[d] != 1):
        steps = [view.strides[d] for view in views]
        joined = axes and all(map(same, axes[-1][1], (step * shape[d] for step in steps)))
        axes.append((axes.pop()[0] * shape[d] if joined else shape[d], steps))
    if keep_width:
        axes.append((shape[-1], [1] * len(views)))
    elif not axes or any(step != 1 for step in axes[-1][1]):
        axes.append((1, [1] * len(views)))
    elif len(axes) == 1 and rank > 1 and all(view.strides[-1] == 1 for view in views):
        return as_rows(views, keep_width=True)  # One long row would leave threads idle.
    axes = [(1, [0] * len(views))] * (MOST_DIMENSIONS - len(axes)) + axes
    sizes = [size for size, _ in axes]
    return [view.laid_out(sizes, [s[i] for _, s in axes]) for i, view in enumerate(views)]


class Builder:
    def __init__(self) -> None:
        self.symbols: list[Any] = []
        self.faults: list[str] = []
        self._calls: list[_Call] = []
        self._terms: list[tuple[int, int, int]] = []
        self._numbers: dict[Size, int] = {}

    def temporary(self, shape: Sequence[Size], dtype: torch.dtype = torch.float32) -> View:
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return View(buffer, dtype, tuple(shape), dense_strides(shape))

    def call(self, kernel: str, **arguments: Any) -> None:
        """As `native.run`, with views for tensors and expressions for integers."""
        signature = native.signature(kernel)
        given = list(zip(signature.kinds, signature.flatten(arguments), strict=True))
        words = [float(word) if kind == "real" else word for kind, word in given]
        written = [w.buffer for kind, w in given if kind == "written" and isinstance(w, View)]
        self._calls.append(_Call(kernel, words, written))

    def elementwise(self, op: str, y: View, operands: Sequence[Any], **rest: Any) -> None:
        """For views of four dimensions, and numbers."""
        inputs = [*map(_input, operands), None, None][:3]
        unused = dict.fromkeys(("activation", "in_integers", "places", "limits", "fault"))
        given = {"op": op, "y": strided(y), "inputs": inputs, "sizes": y.shape}
        self.call("elementwise", **unused | given | rest)

    def pointwise(
        self, op: str, y: View, *inputs: View, activation: str | None = None, scalar: float = 0.0
    ) -> None:
        y, *rows = as_rows([y, *(x.expand(y.shape) for x in inputs)], keep_width=op == "rotary")
        if len(y.shape) > MOST_DIMENSIONS:
            raise AssertionError(f"a step was matched on rows that it cannot walk: {y}")
        self.elementwise(op, y, [*rows, float(scalar)], activation=activation)

    def copied(self, view: View, dtype: torch.dtype) -> View:
        """A contiguous temporary with the values of `view`."""
        copy = self.temporary(view.shape, dtype)
        self.pointwise("copy", copy, view)
        return copy

    def fault(self, message: str) -> dict[str, Any]:
        """The argument with which a kernel makes the call raise an IndexError."""
        self.faults.append(message)
        return {"word": FAULT, "code": len(self.faults)}

    def check_at_most(self, size: Size, limit: Size) -> None:
        """Makes each call compare two sizes before any kernel runs, unless they are the same."""
        if not same(size, limit):
            self._term("at_most", self.number(size), self.number(limit))

    def check_equal(self, some: Sequence[Size], others: Sequence[Size]) -> None:
        for one, other in zip(some, others, strict=True):
            self.check_at_most(one, other)
            self.check_at_most(other, one)

    def number(self, size: Size) -> int:
        """The place of a size among the numbers that the plan computes on each call."""
        if size not in self._numbers:
            self._numbers[size] = self._compute(size)
        return self._numbers[size]

    def _term(self, operation: str, a: int, b: int = 0) -> int:
        self._terms.append((native.OPERATIONS[operation], a, b))
        return len(self._terms) - 1

    def _compute(self, size: Size) -> int:
        if isinstance(size, int) or size.is_Integer:
            return self._term("constant", int(size))
        if size.is_Symbol:
            self.symbols.append(size)
            return self._term("symbol", len(self.symbols) - 1)
        parts = [size.base] * int(size.exp) if size.is_Pow else size.args
        combine = functools.partial(self._term, _OPERATIONS[type(size).__name__])
        return functools.reduce(combine, map(self.number, parts))

    def _place_temporaries(self, first_base: int) -> tuple[dict[Buffer, int], list[int]]:
        """Gives a temporary the place of a dead one of its size, which is still in the cache."""
        last_use = {buffer: i for i, call in enumerate(self._calls) for buffer in call.buffers()}
        bases: dict[Buffer, int] = {}
        sizes: list[int] = []
        free: dict[Size, list[int]] = {}
        for i, call in enumerate(self._calls):
            temporaries = [b for b in dict.fromkeys(call.buffers()) if b.nbytes is not None]
            for buffer in (b for b in temporaries if b not in bases):
                if not free.setdefault(buffer.nbytes, []):
                    free[buffer.nbytes].append(first_base + len(sizes))
                    sizes.append(self.number(buffer.nbytes))
                bases[buffer] = free[buffer.nbytes].pop()
            for buffer in (b for b in temporaries if last_use[b] == i):
                free[buffer.nbytes].append(bases[buffer])
        return bases, sizes

    def _slot(self, argument: Any, bases: dict[Any, int]) -> tuple[int, int]:
        if isinstance(argument, View):
            return bases[argument.buffer], self.number(argument.offset * argument.dtype.itemsize)
        if argument is FAULT:
            return bases[FAULT], self.number(0)
        if isinstance(argument, float):
            return native.Plan.PLAIN, struct.unpack("q", struct.pack("d", argument))[0]
        if argument is None or isinstance(argument, int):
            return native.Plan.PLAIN, int(argument or 0)
        return native.Plan.NUMBER, self.number(argument)

    def _waits(self, bases: dict[Any, int]) -> Iterator[bool]:
        """For each call, whether it needs a barrier before it."""
        group: list[_Call] = []

        def spoils(writer: _Call, other: _Call) -> bool:
            read = [buffer for buffer in other.buffers() if buffer not in other.written]
            return any(
                bases[written] in map(bases.get, other.buffers())
                or (written.may_alias and any(buffer.may_alias for buffer in read))
                for written in writer.written
            )

        for call in self._calls:
            waits = any(each.kernel not in _INDEPENDENT_KERNELS for each in (call, *group))
            waits = waits or any(spoils(call, each) or spoils(each, call) for each in group)
            group = [call] if waits else [*group, call]
            yield waits

    def finish(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> dict[str, Any]:
        """The plan as plain data, for `Segment`. `number` may still add to its terms."""
        bases: dict[Any, int] = {buffer: i for i, buffer in enumerate([*inputs, *outputs])}
        temporaries, sizes = self._place_temporaries(len(bases))
        bases[FAULT] = len(bases) + len(sizes)
        bases |= temporaries
        steps = [
            [call.kernel, waits, [self._slot(argument, bases) for argument in call.arguments]]
            for call, waits in zip(self._calls, self._waits(bases), strict=True)
        ]
        return {"terms": self._terms, "steps": steps, "temporaries": sizes, "faults": self.faults}
