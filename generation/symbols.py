"""The named sizes of a trace, and what the traced code has assumed of them."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels import torch_private
from fxlathe.passes.values import expression

_EACH_UP_TO, LONGEST = 4096, 2**24


class NarrowedError(Exception):
    """A trace does not hold for all the values that one of its sizes may take."""


class Symbols:
    """A size may be any from 2 up, or within its `ranges`. Equal names are one symbol."""

    def __init__(self, ranges: Mapping[str, tuple[int, int | None]] | None = None) -> None:
        self.mode = torch_private.symbolic_mode()
        self._known: Any = self.mode.shape_env
        self._ranges = ranges or {}
        self._sizes: dict[str, tuple[int, Any]] = {}
        self._declared: dict[str, tuple[Any, Any]] = {}
        self._fakes: dict[Any, Tensor] = {}

    def fake(self, example: Tensor, names: Mapping[int, str]) -> Tensor:
        """Contiguous, with a symbol for each of the axes in `names`. Equal ones are one object."""
        form = example.dtype, example.device, example.shape, *names.items()
        if form not in self._fakes:
            shape = [self._size(names.get(axis), size) for axis, size in enumerate(example.shape)]
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            with self.mode:
                fake = torch.empty_strided(
                    shape, strides, dtype=example.dtype, device=example.device
                )
            self._fakes[form] = fake
        return self._fakes[form]

    def _size(self, name: str | None, example: int) -> Any:
        if name is None:
            return example
        if name not in self._sizes and example > 1:
            least, most = self._ranges.get(name, (2, None))
            if example > (most or example):
                raise NarrowedError(f"the example's {name} is over {most}")
            size = torch_private.new_size(self._known, name, example, least, most)
            self._sizes[name] = example, size
            self._declared[name] = expression(size), self._known.var_to_range[expression(size)]
        if name not in self._sizes or self._sizes[name][0] != example:
            raise NarrowedError(f"the example's {name} cannot stand for others")
        return self._sizes[name][1]

    def check(self, but: str | None = None) -> None:
        """Raises if a size is tied down. The one named `but` may have conditions of its own."""
        conditions = list(filter(_may_fail, self._known.get_nontrivial_guards()))
        for name, (symbol, declared) in self._declared.items():
            if (now := expression(self._sizes[name][1])) != symbol:
                raise NarrowedError(f"it holds only if {name} is {self._named(now)}")
            own = [each for each in conditions if each.free_symbols == {symbol}]
            if name != but and own:
                raise NarrowedError(f"it holds only if {self._named(own[0])}")
            if name != but and (allowed := self._known.var_to_range[symbol]) != declared:
                raise NarrowedError(f"it holds only for {name} in {allowed}")

    def _named(self, expr: Any) -> str:
        text = str(expr)
        for name, (symbol, _) in sorted(self._declared.items(), key=lambda x: -len(x[1][0].name)):
            text = text.replace(symbol.name, name)
        return text

    def longest(self, name: str, others: Mapping[str, int]) -> int | None:
        """The last value from the example's on for which the trace holds, if there is a last.

        The other sizes are as in `others`, or else as in the example.
        """
        values = {x: others.get(n, self._sizes[n][0]) for n, (x, _) in self._declared.items()}
        symbol = self._declared[name][0]
        guards = {each.expr for each in self._known.guards if symbol in each.expr.free_symbols}
        holds = torch_private.as_function([*guards])

        def fails(value: int) -> bool:
            return not all(holds(values | {symbol: value}))

        # A condition on a remainder shows among the first. Past those, only a limit is left.
        first = next(filter(fails, range(self._sizes[name][0], _EACH_UP_TO)), None)
        if first is None and fails(LONGEST):
            first = bisect.bisect_left(range(LONGEST), True, _EACH_UP_TO, key=fails)
        return first and first - 1


def _may_fail(condition: Any) -> bool:
    """torch 2.11 does not see which of two multiples of a size is the smaller."""
    import sympy  # Slow to import.

    least = (each for each in sympy.preorder_traversal(condition) if type(each).__name__ == "Min")
    return condition.xreplace({each: sympy.Min(*each.args) for each in least}) is not sympy.true
