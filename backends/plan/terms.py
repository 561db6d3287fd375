"""Formulas of elements, as the pointwise kernel computes them: in float32 or in int64.

A truth is an integer, 0 or 1. The ops are those of csrc/rows/pointwise.cpp.
"""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fxlathe.backends.plan.views import Size, View
from fxlathe.kernels import native
from fxlathe.passes.fusion.nodes import require

INTEGERS = (torch.bool, torch.int32, torch.int64)
READS = ("load", "gather")

_COMPARISONS = {"lt", "le", "eq", "ne"}
_BITWISE = {"and", "or", "xor"}
_OF_EITHER_KIND = {"add", "sub", "mul", "minimum", "maximum", *_COMPARISONS, *_BITWISE}


def _operators(op: str) -> tuple[Callable[[Any, Any], "Term"], Callable[[Any, Any], "Term"]]:
    return lambda a, b: apply(op, a, b), lambda a, b: apply(op, b, a)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    op: str
    integer: bool
    operands: tuple["Term", ...] = ()
    detail: Any = None
    """A view, a constant's bits, a type to round to, a reduction's op, or the code of a fault."""

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")

    def __neg__(self) -> "Term":
        return 0 - self if self.integer else apply("neg", self)


def require_type(dtype: torch.dtype) -> None:
    require(dtype in native.DTYPES or dtype in INTEGERS, f"the kernel takes no {dtype}")


def term(x: Any) -> Term:
    """Of a view, a number or a size."""
    if isinstance(x, Term):
        return x
    if isinstance(x, View):
        require_type(x.dtype)
        return Term("load", x.dtype in INTEGERS, detail=x)
    if isinstance(x, float):
        return Term("constant", False, detail=int.from_bytes(ctypes.c_float(x), "little"))
    fits = abs(x) < 2**63 if isinstance(x, int) else getattr(x, "is_integer", None) is True
    require(fits, "a constant is neither a float nor an int64")
    return Term("constant", True, detail=int(x) if isinstance(x, int) else x)


def count(shape: tuple[Size, ...], axis: int) -> Term:
    """Each element's index along an axis."""
    strides = [0] * len(shape)
    strides[axis] = 1
    return Term("count", True, detail=View(None, torch.int64, (), ()).laid_out(shape, strides))


def real(given: Any) -> Term:
    x = term(given)
    if not x.integer:
        return x
    if x.op in READS:
        return dataclasses.replace(x, integer=False)
    if x.op == "constant" and isinstance(x.detail, int):
        return term(float(x.detail))
    return x.operands[0] if x.op == "to_integer" and _is_truth(x) else Term("to_real", False, (x,))


def _integer(x: Term) -> Term:
    return x if x.integer else Term("to_integer", True, (x,))


def _is_truth(x: Term) -> bool:
    if x.op in _BITWISE or x.op == "to_integer":
        return all(map(_is_truth, x.operands))
    return x.op in _COMPARISONS or (x.op in READS and x.detail.dtype == torch.bool)


def truth(x: Any) -> Term:
    return _integer(x) if _is_truth(x := term(x)) else apply("ne", x, 0)


def _alike(operands: tuple[Any, ...], integer: bool = True) -> tuple[Term, ...]:
    """Integers if all are, as torch promotes them."""
    terms = tuple(map(term, operands))
    return terms if integer and all(x.integer for x in terms) else tuple(map(real, terms))


def apply(op: str, *operands: Any) -> Term:
    terms = _alike(operands, op in _OF_EITHER_KIND)
    result = Term(op, terms[0].integer, terms)
    return _integer(result) if op in _COMPARISONS else result


def where(condition: Any, one: Any, other: Any) -> Term:
    terms = _alike((truth(condition), one, other))
    return Term("where", terms[0].integer, terms)


def along_rows(op: str, x: Term) -> Term:
    """The op is `cumsum`, or gives each element its row's `add`, `minimum` or `maximum`."""
    return Term(op, x.integer, (x,)) if op == "cumsum" else Term("reduce", x.integer, (x,), op)


def stored(x: Any, dtype: torch.dtype) -> Term:
    """What the kernel writes to a tensor of that type, which rounds it."""
    require_type(dtype)
    return truth(x) if dtype == torch.bool else _integer(term(x)) if dtype in INTEGERS else real(x)


def cast(x: Any, dtype: torch.dtype) -> Term:
    """What it would then read back."""
    value = stored(x, dtype)
    narrow = dtype in (torch.bfloat16, torch.float16, torch.int32)
    return Term("round_to", value.integer, (value,), dtype) if narrow else value


def in_order(*roots: Term | None) -> list[Term]:
    """Each part of some terms, after its operands."""
    found: dict[Term, None] = {}

    def visit(x: Term) -> None:
        if x not in found:
            for operand in x.operands:
                visit(operand)
            found[x] = None

    for root in filter(None, roots):
        visit(root)
    return list(found)


def rewriter(change: Callable[[Term], Term]) -> Callable[[Term], Term]:
    """A function that copies a term, with `change` made to each part that has a view."""

    @functools.cache
    def rewritten(x: Term) -> Term:
        x = Term(x.op, x.integer, tuple(map(rewritten, x.operands)), x.detail) if x.operands else x
        return change(x) if isinstance(x.detail, View) else x

    return rewritten
