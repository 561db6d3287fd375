"""Steps for the small ops that build masks and rotary tables.

Between two passes over the weights every cache is cold, and each such op would cost some ten
microseconds from Python.
"""

from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan.builder import MOST_DIMENSIONS, Builder
from fxlathe.backends.plan.steps import Step, Views, present
from fxlathe.backends.plan.views import KEEPS_VALUES, View, aten_name, is_plain
from fxlathe.kernels import native
from fxlathe.passes.values import argument, expression

_TYPES = {*native.DTYPES, torch.int64, torch.bool}
_OPS = "copy add sub mul lt le gt ge eq ne __and__ __or__ where cos sin arange index"
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_FILLS = {"ones": 1, "new_ones": 1, "zeros": 0, "new_zeros": 0}


def _dtype(operand: Any) -> torch.dtype | None:
    """For a number, the type that it promotes as. None for what the kernel cannot take."""
    value = operand.meta.get("val") if isinstance(operand, fx.Node) else operand
    if isinstance(value, torch.Tensor):
        fits = is_plain(operand) and value.dtype in _TYPES and value.dim() <= MOST_DIMENSIONS
        return value.dtype if fits else None
    if isinstance(value, float):
        return torch.float32
    whole = isinstance(value, torch.SymInt) or (isinstance(value, int) and abs(value) < 2**63)
    return torch.int64 if whole else None


def _operation(node: fx.Node, name: str) -> tuple[str, tuple[Any, ...]] | None:
    dtype, args = _dtype(node), node.args
    if name in _FILLS:
        return "copy", (_FILLS[name],)
    if name == "arange":
        counts = {dtype, *map(_dtype, args)} == {torch.int64}
        counts = counts and len(args) <= 2 and "step" not in node.kwargs
        return ("arange", (args[0] if len(args) == 2 else 0,)) if counts else None
    if name in KEEPS_VALUES - {"dropout"}:
        # Between floats the pointwise kernel is quicker, and from a float to an integer may trap.
        copies = _dtype(args[0]) in (torch.int64, torch.bool) and _dtype(args[0]) != dtype
        return ("copy", args[:1]) if copies else None
    if name == "index":
        indices = argument(node, "indices")
        table = _dtype(args[0]) in (torch.int64, torch.bool) and len(View.of(args[0]).shape) == 2  # type: ignore[arg-type]
        pairs = [_dtype(index) for index in indices] == [torch.int64] * 2
        return ("index", (*indices, args[0])) if table and pairs else None
    name = "add" if name == "add_" and dtype == torch.int64 else name
    arity = 3 if name == "where" else 1 if name in ("cos", "sin") else 2
    if name not in _OPS.split() or name == "copy" or node.kwargs or len(args) != arity:
        return None
    if name in ("__and__", "__or__"):
        return (name, args) if dtype == torch.bool else None
    # A comparison in a 16-bit type would round its operands first.
    if name in _COMPARISONS and {torch.bfloat16, torch.float16} & set(map(_dtype, args)):
        return None
    return name, args


def _operand(operand: Any, view: Views, shape: tuple[Any, ...]) -> Any:
    if is_plain(operand):
        return view(operand).expand(shape)
    return expression(operand.meta["val"]) if isinstance(operand, fx.Node) else operand


def generic_step(node: fx.Node) -> Step | None:
    name = aten_name(node)
    found = _operation(node, name) if name and is_plain(node) and _dtype(node) else None
    if found is None or None in (types := [_dtype(operand) for operand in found[1]]):
        return None
    op, operands = found
    tensors = [operand for operand in present(*operands) if is_plain(operand)]
    in_place = name == "add_"
    if in_place and len(tensors) > 1:
        return None
    in_integers = not any(each and each.is_floating_point for each in (*types, _dtype(node)))

    def emit(builder: Builder, view: Views) -> None:
        y = view(node)
        shape = (1,) * (MOST_DIMENSIONS - len(y.shape)) + y.shape
        inputs = [_operand(each, view, shape) for each in operands[: 3 - (op == "index")]]
        rest: dict[str, Any] = {"in_integers": in_integers}
        if op == "index":
            table = view(operands[2])
            inputs.append(table.laid_out((*table.shape, 1, 1), (*table.strides, 0, 0)))
            fault = builder.fault("an index into a mask is out of range.")
            rest |= {"limits": table.shape, "fault": fault}
        builder.elementwise(op.strip("_"), y.expand(shape), inputs, **rest)

    # Attention tells from a mask's type which of its values hide a key.
    rounds = op in ("copy", "where") or not node.meta["val"].is_floating_point()
    step = Step(tensors, [node], emit, light=True, rounds=rounds)
    if in_place:
        step.writes, step.alias = tensors[0], lambda view: view(tensors[0])
    return step
