"""Reads any spelling of a matrix product as a contraction: two operands whose axes have labels.

An operand is a graph's node or a tensor. So the backend, on graphs, and `compress`, on real calls,
take the same products for linear layers and stacks, and rearrange them alike.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.values import shape_of, tensor_of
from fxlathe.passes.weights import swaps_last_axes

aten = torch.ops.aten

Axes = list[str]
Operand = TypeVar("Operand", fx.Node, Tensor)

# transformers has an op of its own wherever torch's takes only bfloat16.
GROUPED_MATMULS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def call(op: Any, first: Operand, *args: Any) -> Operand:
    """Runs an op on tensors, or adds it to the graph of nodes."""
    if isinstance(first, fx.Node):
        return first.graph.call_function(op, (first, *args))
    result: Operand = op(first, *args)
    return result


def sizes_of(operand: object) -> Any:
    """The shape. None in a graph that has no shapes."""
    if isinstance(operand, Tensor):
        return operand.shape
    value = tensor_of(operand)
    return None if value is None else shape_of(value)


def rank_of(operand: object) -> int | None:
    return None if (sizes := sizes_of(operand)) is None else len(sizes)


def transposed(matrix: Any) -> Any:
    is_transpose = isinstance(matrix, fx.Node) and swaps_last_axes(matrix, 2)
    return matrix.args[0] if is_transpose else call(aten.t.default, matrix)


def arranged(
    operand: Operand, axes: Sequence[Any], order: Sequence[Any], call: Any = call
) -> Operand:
    """`operand` with its axes in `order`, and one of size 1 for each that it lacks."""
    if (positions := [axes.index(axis) for axis in order if axis in axes]) != sorted(positions):
        operand = call(aten.permute.default, operand, positions)
    for at, axis in enumerate(order):
        if axis not in axes:
            operand = call(aten.unsqueeze.default, operand, at)
    return operand


@dataclasses.dataclass(frozen=True)
class Contraction:
    """`alpha * einsum(x, weight) + beta * added`. As read, `weight` is just the second operand."""

    x: Any
    weight: Any
    x_axes: Axes
    weight_axes: Axes
    out_axes: Axes
    added: Any = None
    alpha: float = 1
    beta: float = 1
    ends: Any = None
    """For a grouped matmul, where each matrix's rows of `x` end."""

    def swapped(self) -> "Contraction":
        axes = {"x_axes": self.weight_axes, "weight_axes": self.x_axes}
        return dataclasses.replace(self, x=self.weight, weight=self.x, **axes)  # type: ignore[arg-type]

    @functools.cached_property
    def roles(self) -> tuple[Axes, Axes, Axes]:
        """The axes that only `x` has, that both operands have, and that only the weight has."""
        kept = [axis for axis in self.x_axes if axis not in self.weight_axes]
        shared = [axis for axis in self.weight_axes if axis in self.x_axes]
        return kept, shared, [axis for axis in self.weight_axes if axis not in shared]

    def _pairs_up(self, summed: Axes) -> bool:
        """Whether no axis is a diagonal, and both operands have the whole of the summed ones."""
        weight_sizes = dict(zip(self.weight_axes, sizes_of(self.weight), strict=True))
        x_sizes = dict(zip(self.x_axes, sizes_of(self.x) or (), strict=False)) or weight_sizes
        distinct = all(len(set(axes)) == len(axes) for axes in (self.x_axes, self.weight_axes))
        return distinct and all(x_sizes[axis] == weight_sizes[axis] for axis in summed)

    def why_no_linear(self) -> str | None:
        """Why it is not one linear layer, if it is not."""
        kept, shared, made = self.roles
        if not shared or not made:
            return "the weight is no matrix"
        if any(axis in self.out_axes for axis in shared):
            return "the weight has a batch axis, so this is many small products"
        if sorted(kept + made) != sorted(self.out_axes) or not self._pairs_up(shared):
            return "it also sums, broadcasts or takes a diagonal"
        if "..." in self.x_axes and (kept + shared, kept + made) != (self.x_axes, self.out_axes):
            return "the graph has no shapes, so the axes behind '...' are unknown"
        return None

    def _weight_sizes(self, axes: Axes) -> list[int]:
        return [sizes_of(self.weight)[self.weight_axes.index(axis)] for axis in axes]

    def matrix(self) -> Any:
        """The weight of a linear layer, as `[outputs, inputs]`."""
        _, summed, made = self.roles
        if len(self.weight_axes) == 2:
            return self.weight if self.weight_axes == made + summed else transposed(self.weight)
        shape = [math.prod(self._weight_sizes(axes)) for axes in (made, summed)]
        weight = arranged(self.weight, self.weight_axes, made + summed)
        return call(aten.reshape.default, weight, shape)

    def with_linear(self, linear: Callable[[Any], Operand]) -> Operand:
        """The result, given the linear layer of `matrix()`."""
        kept, summed, made = self.roles
        x = arranged(self.x, self.x_axes, kept + summed)
        y = linear(call(aten.flatten.using_ints, x, -len(summed), -1) if len(summed) > 1 else x)
        if len(made) > 1:
            y = call(aten.unflatten.int, y, -1, self._weight_sizes(made))
        return self._finished(y, kept + made)

    def stack_is_transposed(self) -> bool | None:
        """Whether the weight is a stack of `[inputs, outputs]`. None if it serves as no stack."""
        if len(self.weight_axes) < 2:
            return None
        *leading, made, summed = self.weight_axes
        if flipped := made in self.x_axes:
            made, summed = summed, made
        fits = made in set(self.out_axes) - set(self.x_axes)
        fits &= set(self.x_axes) - {*self.out_axes, *leading} == {summed}
        return flipped if fits and self._pairs_up([summed]) else None

    def with_experts(self, experts: Any, routed: Callable[[Any, Any], Operand]) -> Operand:
        """The result, given the product of some rows, each with one matrix of the stack.

        `experts` numbers the matrices along the weight's leading axes; if grouped, the rows'.
        """
        if self.ends is not None:
            return routed(self.x, experts)
        *leading, made, summed = self.weight_axes
        made, summed = (summed, made) if made in self.x_axes else (made, summed)
        rows: Axes = [axis for axis in dict.fromkeys(self.out_axes + leading) if axis != made]
        x = arranged(self.x, self.x_axes, [*rows, summed])
        y = routed(x, arranged(experts, leading, rows))
        if dropped := [at for at, axis in enumerate(rows) if axis not in self.out_axes]:
            y = call(aten.sum.dim_IntList, y, dropped)
        return self._finished(y, [*(axis for axis in rows if axis in self.out_axes), made])

    def _finished(self, y: Operand, axes: Axes) -> Operand:
        y = arranged(y, axes, self.out_axes)
        y = y if self.alpha == 1 else call(aten.mul.Tensor, y, self.alpha)
        if self.added is None or self.beta == 0:  # Then addmm ignores it, NaNs included.
            return y
        added = self.added if self.beta == 1 else call(aten.mul.Tensor, self.added, self.beta)
        return call(aten.add.Tensor, y, added)


@functools.cache
def _labels(equation: str, *ranks: int | None) -> list[Axes]:
    """Of the operands and the result. Those behind `...` count from the right, if ranks tell."""
    left, arrow, out = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        out = "..." * ("..." in left) + "".join(once)
    terms, hidden = left.split(","), list[Axes]()
    for term, rank in zip(terms, ranks, strict=True):
        count = 0 if rank is None else rank - len(term.replace("...", ""))
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"{term} does not fit {rank} axes")
        unknown = rank is None and "..." in term
        hidden.append(["..."] if unknown else [f".{index}" for index in range(count, 0, -1)])
    hidden.append(max(hidden, key=len))
    parts = (term.partition("...") for term in (*terms, out))
    return [
        [*before, *(behind if dots else ()), *after]
        for (before, dots, after), behind in zip(parts, hidden, strict=True)
    ]


def _einsum(equation: str, tensors: Sequence[Any], path: Any = None, **rest: Any) -> Contraction:
    x, weight = tensors
    x_axes, weight_axes, out_axes = _labels(equation, rank_of(x), rank_of(weight))
    return Contraction(x, weight, x_axes, weight_axes, out_axes, **rest)


def _matmul(left: Any, right: Any, **rest: Any) -> Contraction:
    rows, columns = "m" * (rank_of(left) not in (None, 1)), "n" * (len(sizes_of(right)) > 1)
    return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right), **rest)


def _addmm(added: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Contraction:
    return _matmul(left, right, added=added, beta=beta, alpha=alpha)


def _linear(input: Any, weight: Any, bias: Any = None) -> Contraction:
    return _einsum("...k,nk->...n", (input, weight), added=bias)


def _tensordot(left: Any, right: Any, left_dims: list[int], right_dims: list[int]) -> Contraction:
    x_axes = [f"x{axis}" for axis in range(len(sizes_of(left)))]
    weight_axes = [f"w{axis}" for axis in range(len(sizes_of(right)))]
    for x_dim, weight_dim in zip(left_dims, right_dims, strict=True):
        weight_axes[weight_dim] = x_axes[x_dim]
    out_axes = [axis for axis in x_axes + weight_axes if (axis in x_axes) != (axis in weight_axes)]
    return Contraction(left, right, x_axes, weight_axes, out_axes)


def _grouped_mm(
    x: Any, stack: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Contraction | None:
    plain = offs is not None and bias is None
    return _einsum("tk,ekn->tn", (x, stack), ends=offs) if plain else None


_READERS: dict[str, Callable[..., Contraction | None]] = {
    **{f"aten.{name}.default": _matmul for name in ("matmul", "linalg_matmul", "mm", "bmm", "mv")},
    **dict.fromkeys(("aten.addmm.default", "aten.baddbmm.default"), _addmm),
    **dict.fromkeys(GROUPED_MATMULS, _grouped_mm),
    "aten.linear.default": _linear,
    "aten.einsum.default": _einsum,
    "aten.tensordot.default": _tensordot,
}


def is_product(op: Any) -> bool:
    """Whether `read_product` knows an op."""
    return isinstance(op, OpOverload) and str(op) in _READERS


def read_product(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Contraction | None:
    """A call of an op, if it is a product of two operands and the shapes tell which."""
    try:
        return _READERS[str(op)](*args, **kwargs) if is_product(op) else None
    except (TypeError, ValueError, IndexError):  # More operands, no shapes, or a faulty call.
        return None
