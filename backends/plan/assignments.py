"""One call of the pointwise kernel: a term, the view that it is written to, and its program."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from fxlathe.backends.plan.terms import READS, Term, in_order, rewriter
from fxlathe.backends.plan.views import Axis, View, coalesced, typical
from fxlathe.kernels import native
from fxlathe.passes.fusion.nodes import require

_MOST_AXES, _MOST_INPUTS, _MOST_WORDS = 8, 8, 64


@functools.cache
def _number(field: str, choice: Any) -> int:
    """Of a value of the enum that a field of the kernel's arguments has."""
    signature = native.signature("pointwise")
    blank = dict.fromkeys(name.partition(".")[0] for name in signature.names)
    return int(signature.flatten(blank | {field: choice})[signature.names.index(field)])


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """All its views have one shape. `y` has a stride of 0 along an axis that is reduced."""

    y: View
    value: Term
    fold: str | None = None
    """The op that combines the values along the first axis."""
    places: Term | None = None
    """A further offset in `y` for each value."""
    accumulates: bool = False

    @functools.cached_property
    def terms(self) -> list[Term]:
        return in_order(self.places, self.value)

    @functools.cached_property
    def views(self) -> list[View]:
        others = (x.detail for x in self.terms if isinstance(x.detail, View))
        return list(dict.fromkeys([self.y, *others]))

    @functools.cached_property
    def reads(self) -> list[View]:
        return [x.detail for x in self.terms if x.op in READS]

    @functools.cached_property
    def whole_rows(self) -> bool:
        return any(x.op in ("reduce", "cumsum") for x in self.terms)

    @property
    def is_plain(self) -> bool:
        """Whether each element of `y` comes from the same element of its other views alone."""
        return not (self.fold or self.places or self.whole_rows)

    @property
    def buffers(self) -> list[Any]:
        return [view.buffer for view in (self.y, *self.reads)]

    @property
    def written(self) -> list[Any]:
        return [self.y.buffer]

    def rewritten(self, change: Callable[[Term], Term], y: View | None = None) -> "Assignment":
        new = rewriter(change)
        places = self.places and new(self.places)
        return Assignment(y or self.y, new(self.value), self.fold, places, self.accumulates)

    def with_views(self, change: Callable[[View], View]) -> "Assignment":
        return self.rewritten(
            lambda x: Term(x.op, x.integer, x.operands, change(x.detail)), change(self.y)
        )

    def with_axes(self, axes: Sequence[Axis]) -> "Assignment":
        """Each axis has a stride for each of `views`."""
        shape = [size for size, _ in axes]
        new = {v: v.laid_out(shape, [s[i] for _, s in axes]) for i, v in enumerate(self.views)}
        return self.with_views(new.__getitem__)

    @property
    def axes(self) -> list[Axis]:
        strides = zip(*(view.strides for view in self.views), strict=True)
        return list(zip(self.y.shape, strides, strict=True))

    @functools.cached_property
    def fewest_axes(self) -> list[Axis]:
        """In the order of `y`'s memory, unless the order of the writes matters."""
        axes, unused = self.axes, [(1, (0,) * len(self.views))]
        first = [axes.pop(0)] if self.fold else []
        last = [axes.pop()] if self.whole_rows else []
        if not self.places:
            axes.sort(key=lambda axis: -typical(axis[1][0]))
        return first + (coalesced(axes) + last or unused)

    def arguments(self, fault: View | None = None) -> dict[str, Any]:
        """The kernel's. Raises `Declined` if they do not fit."""
        axes = self.fewest_axes
        strides = {view: [steps[i] for _, steps in axes] for i, view in enumerate(self.views)}
        code = [size for size, _ in axes] + strides[self.y]
        first: dict[Any, Term] = {}
        alike: dict[Term, Term] = {}
        for x in self.terms:
            key = x.op, x.integer, tuple(map(alike.get, x.operands)), x.detail
            alike[x] = first.setdefault(key, x)
        program, result = list(first.values()), alike[self.value]
        if result is not program[-1]:  # The places had it first, but it has to come last.
            program.append(Term("maximum", result.integer, (result, result)))
        last_use = {alike[each]: x for x in program for each in x.operands}
        if self.places:
            last_use.pop(alike[self.places], None)
        inputs = list(dict.fromkeys(self.reads))
        registers: dict[Term, int] = {}
        free: list[int] = []
        for x in program:
            operands = [alike[each] for each in x.operands]
            sources = [registers[each] for each in operands]
            registers[x] = to = free.pop() if free else max(registers.values(), default=-1) + 1
            free += [registers[n] for n in dict.fromkeys(operands) if last_use.get(n) is x]
            fields = _number("fold", x.op), x.integer, to, *(sources * 3 or [0] * 3)[:3]
            word = sum(field << 8 * at for at, field in enumerate(fields))
            code.append(word | _detail(x, inputs) << 48)
            if isinstance(x.detail, View):
                code += strides[x.detail] + [x.detail.offset] * (x.op == "count")
            elif x.op == "constant":
                code.append(x.detail)
        fits = len(code) <= _MOST_WORDS and len(inputs) <= _MOST_INPUTS and len(axes) <= _MOST_AXES
        require(fits, "it has more dimensions or operands than the kernel takes")
        return {
            "y": self.y,
            "inputs": inputs + [None] * (_MOST_INPUTS - len(inputs)),
            "fault": fault if any(x.op == "place" for x in program) else None,
            "type": self.y.dtype,
            "rank": len(axes),
            "registers": max(registers.values()) + 1,
            "length": len(code),
            "whole_rows": self.whole_rows,
            "fold": self.fold,
            "places": registers[alike[self.places]] if self.places else -1,
            "accumulates": self.accumulates,
            "code": code + [0] * (_MOST_WORDS - len(code)),
        }


def _detail(x: Term, inputs: list[View]) -> int:
    if x.op in READS:
        return _number("type", x.detail.dtype) | inputs.index(x.detail) << 8
    field = {"round_to": "type", "reduce": "fold"}.get(x.op)
    return _number(field, x.detail) if field else x.detail if x.op == "place" else 0
