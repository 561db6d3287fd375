"""The steps that the elementwise kernel runs: copies, arithmetic, activations and masks.

Between two passes over the weights every cache is cold, and even the smallest op, as for a mask or
a rotary table, would cost some ten microseconds from Python.
"""

from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import Traits, step
from fxlathe.backends.plan.views import View, as_rows, is_copy, require_dimensions, temporary
from fxlathe.kernels import native
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion import rowwise
from fxlathe.passes.fusion.nodes import COPIES, RESHAPES, SAME_ORDER, require, source_of

aten = torch.ops.aten

_INTEGERS = (torch.int64, torch.bool)
_LIGHT = Traits(light=True)
# Attention tells from a mask's type which of its values hide a key.
_LIGHT_AND_ROUNDED = Traits(light=True, rounds=True)


def require_rows(*views: View | None) -> None:
    """What the kernels that walk rows of floats need. None stands for an operand that is absent."""
    for view in filter(None, views):
        require(view.dtype in native.DTYPES, f"the kernel takes no {view.dtype}")
        require(0 not in view.shape, "an operand is empty")
        require(view.dense_rows, "the last dimension of an operand is not dense")
        require_dimensions(view)


def strided(view: View) -> dict[str, Any]:
    """The `Strided` of strided.h, for a view of four dimensions."""
    return {"data": view, "type": view.dtype, "strides": view.strides}


def _dtype(operand: Any) -> torch.dtype:
    """For a number, the type that it promotes as."""
    if isinstance(operand, View):
        return operand.dtype
    return torch.float32 if isinstance(operand, float) else torch.int64


def _input(x: Any) -> dict[str, Any]:
    if isinstance(x, View):
        return strided(x) | {"integer": 0, "real": 0.0}
    unfit = isinstance(x, complex) or (isinstance(x, int) and abs(x) >= 2**63)
    require(not unfit, "a constant is neither a float nor an int64")
    integer, real = (0, x) if isinstance(x, float) else (x, 0.0)
    return {"data": None, "type": None, "strides": None, "integer": integer, "real": real}


def _call(plan: Builder, op: str, y: View, operands: list[Any], sizes: Any, **rest: Any) -> None:
    types = {_dtype(x) for x in (y, *operands)}
    for dtype in types:
        require(dtype in (*native.DTYPES, *_INTEGERS), f"the kernel takes no {dtype}")
    plan.call(
        "elementwise",
        op=op,
        y=strided(y),
        sizes=sizes,
        inputs=[*map(_input, operands), None, None][:3],
        in_integers=types.issubset(_INTEGERS),
        **dict.fromkeys(("activation", "places", "limits", "fault")) | rest,
    )


def elementwise(plan: Builder, op: str, y: View, *operands: Any, **rest: Any) -> None:
    """y = op(*operands), each a number or a view that broadcasts to `y`."""
    tensors = (x.expand(y.shape) for x in operands if isinstance(x, View))
    y, *rows = as_rows([y, *tensors], keep_width=op == "rotary")
    inputs = [rows.pop(0) if isinstance(x, View) else x for x in operands]
    _call(plan, op, y, inputs, y.shape, **rest)


def copied(plan: Builder, x: View, dtype: torch.dtype) -> View:
    """A contiguous temporary with the values of `x`."""
    copy = temporary(x.shape, dtype)
    elementwise(plan, "copy", copy, x)
    return copy


@step(*(getattr(aten, name) for name in SAME_ORDER))
def _copy(plan: Builder, y: View, x: View, *_: Any, **__: Any) -> Traits:
    """For those that are not views."""
    node = plan.node
    if x.dtype in _INTEGERS and x.dtype != y.dtype and op_of(node) in COPIES:
        elementwise(plan, "copy", y, x)
        return _LIGHT_AND_ROUNDED
    require_rows(y, x)
    require(source_of(node, SAME_ORDER), "it changes the values")
    # If the op in truth returns a view, a write to one would show in the other.
    written = node.meta.get("written") and node.all_input_nodes[0].meta.get("written")
    require(not written, "it may be a view of a tensor that is written to")
    require(y.contiguous or is_copy(node), "its result may have gaps")
    elementwise(plan, "copy", y.dense(x.shape) if op_of(node) in RESHAPES else y, x)
    return Traits(light=True, rounds=y.dtype != x.dtype)


@step(aten.cat)
def _cat(plan: Builder, y: View, tensors: list[View], dim: int = 0) -> Traits:
    pieces, start = [x for x in tensors if 0 not in x.shape], 0
    require_rows(y, *pieces)
    for x in pieces:
        elementwise(plan, "copy", y.narrow(dim, start, x.shape[dim]), x)
        start += x.shape[dim]
    return Traits(light=len(pieces) == len(tensors), rounds=True)


@step(*rowwise.ACTIVATION_OPS)
def _activate(plan: Builder, y: View, x: View, *_: Any, **__: Any) -> Traits:
    require_rows(y, x)
    elementwise(plan, "activate", y, x, activation=rowwise.activation_of(plan.node))
    return Traits(light=plan.node.target is not rowwise.activate)


@step(rowwise.rotary)
def _rotary(plan: Builder, y: View, x: View, cos: View, sin: View) -> None:
    require_rows(y, x, cos, sin)
    elementwise(plan, "rotary", y, x, cos, sin)


_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITY = dict.fromkeys(("add", "sub", "mul", "div", "__and__", "__or__", *_COMPARISONS), 2)
_ARITY |= {"cos": 1, "sin": 1, "where": 3}


@step(*(getattr(aten, name) for name in _ARITY))
def _arithmetic(plan: Builder, y: View, *operands: Any, **options: Any) -> Traits:
    name = op_of(plan.node)
    require(len(operands) == _ARITY[name] and not options, "the kernel takes no options")
    if name == "div":
        tensors = [x for x in operands if isinstance(x, View)]
        require_rows(y, *tensors)
        require(all(x.shape[-1:] == y.shape[-1:] for x in tensors), "an operand is broadcast")
    elif name in ("__and__", "__or__"):
        require(y.dtype == torch.bool, "the kernel has no bitwise operations")
    elif name in _COMPARISONS:
        narrow = {torch.bfloat16, torch.float16} & set(map(_dtype, operands))
        require(not narrow, "a comparison in a 16-bit type rounds its operands first")
    elementwise(plan, name.strip("_"), y, *operands)
    return _LIGHT_AND_ROUNDED if name == "where" else _LIGHT


@step(aten.add_)
def _count_up(plan: Builder, _: View, x: View, *amount: Any, **options: Any) -> Traits:
    """A static cache's length."""
    by_number = len(amount) == 1 and not options and not isinstance(amount[0], View)
    require(x.dtype == torch.int64 and by_number, "in place, only a counter has a kernel")
    elementwise(plan, "add", x, x, *amount)
    return Traits(light=True, result=x)


@step(aten.ones, aten.new_ones, aten.zeros, aten.new_zeros)
def _fill(plan: Builder, y: View, *_: Any, **__: Any) -> Traits:
    elementwise(plan, "copy", y, int(op_of(plan.node).endswith("ones")))
    return _LIGHT_AND_ROUNDED


@step(aten.arange)
def _arange(plan: Builder, y: View, *bounds: Any, **options: Any) -> Traits:
    counts = len(bounds) <= 2 and "step" not in options
    require(counts and {*map(_dtype, (y, *bounds))} == {torch.int64}, "it does not count by 1")
    elementwise(plan, "arange", y, bounds[0] if len(bounds) == 2 else 0)
    return _LIGHT


@step(aten.index)
def _index(plan: Builder, y: View, table: View, indices: list[View | None]) -> Traits:
    """A look-up in a padding mask."""
    pairs = len(table.shape) == 2 and [x and x.dtype for x in indices] == [torch.int64] * 2
    require(pairs and table.dtype in _INTEGERS, "it is not a look-up in a matrix of integers")
    y, *rows = as_rows([y, *(x.expand(y.shape) for x in indices if x)], keep_width=False)
    rows.append(table.laid_out((*table.shape, 1, 1), (*table.strides, 0, 0)))
    fault = plan.fault("an index into a mask is out of range.")
    _call(plan, "index", y, rows, y.shape, limits=table.shape, fault=fault)
    return _LIGHT


@step(aten.index_copy_)
def _index_copy(plan: Builder, _: View, cache: View, dim: int, index: View, new: View) -> Traits:
    """A static cache's update."""
    require_rows(cache, new)
    is_cache = len(cache.shape) == 4 and dim in (2, -2)
    require(is_cache, "it does not write along the third of four dimensions")
    require(index.dtype == torch.int64 and index.contiguous, "its index is not dense int64")
    full = "index_copy_ got an index out of range. If this is a KV cache, it is full: enlarge it."
    places = {"places": index, "limits": (cache.shape[2], 0), "fault": plan.fault(full)}
    _call(plan, "copy", cache, [new], new.shape, **places)
    return Traits(light=True, result=cache)
