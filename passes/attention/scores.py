"""Brings scalings, caps and masks, in whatever order, to the one order that the kernel has.

The scores so far are always `where(mask, fill, cap * tanh(scale * q k^T) + sum(addends))`, with
the parts that have not been seen left out.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from fxlathe.passes.attention.nodes import Builder, Number, is_ordinary, shape, value
from fxlathe.passes.driver import Declined

aten = torch.ops.aten

_NO_SCALE = "the scores are multiplied by something other than a scale"
# Added to any score in f32, a value this low comes out unchanged, as if it had overwritten it.
_ABSORBING = -1e30
_LOWEST_FLOAT32 = torch.finfo(torch.float32).min


@dataclasses.dataclass
class Fill:
    mask: fx.Node
    true_hides: bool
    amount: Number

    def absorbs(self) -> bool:
        return isinstance(self.amount, float) and self.amount <= _ABSORBING


@dataclasses.dataclass
class Scores:
    build: Builder
    q: fx.Node
    scale: Number = 1.0
    cap: Number | None = None
    addends: list[fx.Node] = dataclasses.field(default_factory=list)
    fill: Fill | None = None

    @property
    def is_bare(self) -> bool:
        """Whether the scores are still a multiple of q k^T."""
        return self.cap is None and not self.addends and self.fill is None

    def multiply(self, kind: str, factor: Number) -> None:
        """`kind` is "mul" or "div"."""
        if not isinstance(factor, fx.Node) and not is_ordinary(factor):
            raise Declined(_NO_SCALE)
        op, tensor_op = operator.mul if kind == "mul" else operator.truediv, getattr(aten, kind)
        if self.cap is None:
            self.scale = self.build.compute(op, self.scale, factor)
        else:
            self.cap = self.build.compute(op, self.cap, factor)
        if factor != 1:
            self.addends = [self.build.call(tensor_op.Tensor, x, factor) for x in self.addends]
        if self.fill is not None:
            self.fill.amount = self.build.compute(op, self.fill.amount, factor)

    def multiply_rows(self, kind: str, factors: fx.Node) -> None:
        if not self.is_bare or shape(factors)[-1:] not in ((), (1,)):
            raise Declined(_NO_SCALE)
        self.q = self.build.call(getattr(aten, kind).Tensor, self.q, factors)

    def tanh(self) -> None:
        if not self.is_bare:
            raise Declined("tanh comes after a mask, a bias or another tanh")
        self.cap = 1.0

    def add(self, addend: fx.Node) -> None:
        if self.fill is not None:
            if not self.fill.absorbs():
                raise Declined("a bias is added after a mask has filled in a finite value")
            if self.fill.amount != -torch.inf:
                self._add_as_bias(self.fill)
                self.fill = None
        self.addends.append(addend)

    def overwrite(self, later: Fill) -> None:
        earlier, call = self.fill, self.build.call
        if earlier is None:
            self.fill = later
        elif earlier.amount == later.amount:
            either = call(aten.logical_or.default, self._hidden(earlier), self._hidden(later))
            self.fill = Fill(either, True, later.amount)
        elif earlier.absorbs():
            self._add_as_bias(earlier)
            self.fill = later
        elif later.absorbs():
            self._add_as_bias(later)
            spared = call(aten.logical_not.default, self._hidden(later))
            only = call(aten.logical_and.default, self._hidden(earlier), spared)
            self.fill = Fill(only, True, earlier.amount)
        else:
            raise Declined("two masks fill in different finite values")

    def _hidden(self, fill: Fill) -> fx.Node:
        if fill.true_hides:
            return fill.mask
        return self.build.call(aten.logical_not.default, fill.mask)

    def _add_as_bias(self, fill: Fill) -> None:
        if isinstance(fill.amount, float) and -torch.inf < fill.amount < _LOWEST_FLOAT32:
            hidden = self.build.cast(self._hidden(fill), torch.float64)
            self.addends.append(self.build.call(aten.mul.Tensor, hidden, fill.amount))
        else:
            amounts = (fill.amount, 0.0) if fill.true_hides else (0.0, fill.amount)
            self.addends.append(self.build.call(aten.where.Scalar, fill.mask, *amounts))

    def options(self) -> dict[str, Any]:
        """The operator's arguments, but for q, k and v."""
        addends = list(self.addends)
        options: dict[str, Any] = {"scale": self.scale}
        if self.cap is not None:
            # x tanh(y / x) is the same for either sign of x.
            options["softcap"] = self.build.compute(operator.abs, self.cap)
            options["scale"] = self.build.compute(operator.mul, self.scale, self.cap)
        if self.fill is not None:
            options |= {"mask": self.fill.mask, "true_hides": self.fill.true_hides}
            options["fill"] = None if self.fill.amount == -torch.inf else self.fill.amount
        elif addends:
            # The kernel skips what the mask hides, and models add their mask after their bias.
            options["mask"] = addends.pop()
        for addend in addends:
            if "bias" in options:
                dtype = torch.promote_types(value(addend).dtype, torch.float32)
                wide = self.build.cast(addend, dtype)
                addend = self.build.call(aten.add.Tensor, options["bias"], wide)
            options["bias"] = addend
        return options
