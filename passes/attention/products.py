"""Reads matmul, bmm, baddbmm and einsum alike: as two operands whose axes have labels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from fxlathe.passes.effects import op_of
from fxlathe.passes.spellings import einsum_axes, einsum_terms
from fxlathe.passes.values import argument, tensor_of

_OPERANDS = {
    "matmul": ("self", "other"),
    "linalg_matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


class Labelled(NamedTuple):
    node: fx.Node
    labels: Sequence[str]


class Product(NamedTuple):
    """A sum over the one label that both operands have and the result has not."""

    operands: tuple[Labelled, Labelled]
    labels: Sequence[str]
    summed: str


def as_product(node: fx.Node) -> Product | None:
    op = op_of(node)
    if op == "einsum":
        equation, operands = argument(node, "equation"), argument(node, "tensors")
    elif op in _OPERANDS:
        equation = "...ik,...kj->...ij"
        operands = [argument(node, name) for name in _OPERANDS[op]]
    else:
        return None
    values = [value for value in map(tensor_of, (*operands, node)) if value is not None]
    if len(operands) != 2 or len(values) != 3 or min(value.dim() for value in values[:2]) < 2:
        return None
    terms = zip(einsum_terms(equation), values, strict=True)
    left, right, result = (einsum_axes(term, value.dim()) for term, value in terms)
    summed = {*left, *right} - {*result}
    if len(summed) != 1 or not summed <= {*left} & {*right}:
        return None
    if any(len({*labels}) < len(labels) for labels in (left, right)):
        return None
    return Product((Labelled(operands[0], left), Labelled(operands[1], right)), result, *summed)
