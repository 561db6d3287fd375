"""The steps of pointwise ops and their in-place forms, each by its formula.

Between two passes over the weights every cache is cold, and even the smallest op, as for a mask or
a rotary table, would cost some ten microseconds from Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.complex_pairs import is_complex, multiply
from fxlathe.backends.plan.steps import LIGHT, LIGHT_AND_ROUNDED, Traits, call_if_fits, step
from fxlathe.backends.plan.terms import Term, apply, cast, count, real, term, truth, where
from fxlathe.backends.plan.views import View
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion import rowwise
from fxlathe.passes.fusion.nodes import require

aten = torch.ops.aten


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else term(x) * factor


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _floor(x: Term) -> Term:
    nearest = apply("nearest", x)
    return x if x.integer else where(nearest > x, nearest - 1, nearest)


def _div(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Term:
    a, b = term(dividend), term(divisor)
    if rounding_mode is None:
        return a / b
    by_number = a.integer and b.integer and b.op == "constant" and b.detail != 0
    require(by_number, "only an integer's quotient by a number is rounded")
    towards_zero = Term("div", True, (a, b))
    if rounding_mode == "trunc":
        return towards_zero
    rest = a - towards_zero * b
    return towards_zero - where(b > 0, rest < 0, rest > 0)


def _pow(x: Any, exponent: Any) -> Term:
    x = real(x) if isinstance(exponent, float) else term(x)
    if exponent in (1, 2, 3):
        factors: list[Term] = [x] * int(exponent)
        return functools.reduce(Term.__mul__, factors)
    require(not (x.integer and term(exponent).integer), "the kernel has no powers of integers")
    if exponent in (-0.5, -1, -2):
        return 1 / _pow(real(x), -exponent)
    return apply("sqrt", x) if exponent == 0.5 else apply("pow", x, exponent)


def _softplus(x: Term, beta: Any = 1, threshold: Any = 20) -> Term:
    soft = apply("log1p", apply("exp", scaled := _scaled(x, beta)))
    return where(scaled > threshold, x, soft if beta == 1 else soft / beta)


def _function(op: str) -> Callable[[Term], Term]:
    return lambda x: apply(op, x)


def _binary(op: str, of: Callable[[Any], Any] = term) -> Callable[[Any, Any], Term]:
    return lambda a, b: apply(op, of(a), of(b))


_FUNCTIONS = (
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "silu",
)
_COMPARISONS: dict[str, Callable[..., Any]] = {op: _binary(op) for op in ("lt", "le", "eq", "ne")}
_COMPARISONS |= {"gt": lambda a, b: apply("lt", b, a), "ge": lambda a, b: apply("le", b, a)}
# The arguments have the names that they have in aten, and tensors and sizes come as terms.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{op: _function(op) for op in _FUNCTIONS},
    **{op: _binary(op) for op in ("mul", "minimum", "maximum")},
    **{each: _binary(op) for op in ("and", "or", "xor") for each in (f"__{op}__", f"bitwise_{op}")},
    **{f"logical_{op}": _binary(op, truth) for op in ("and", "or", "xor")},
    **_COMPARISONS,
    "add": lambda a, b, alpha=1: term(a) + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: term(a) - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: term(b) - _scaled(a, alpha),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": lambda a, b: term(a) - _div(a, b, "floor") * b,
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "neg": lambda x: -x,
    "abs": lambda x: apply("maximum", x, -x) if x.integer else apply("abs", x),
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "round": lambda x: x if x.integer else apply("nearest", x),
    "clamp": _clamp,
    "clamp_min": _binary("maximum"),
    "clamp_max": _binary("minimum"),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: _clamp(x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "gelu": lambda x, approximate="none": apply("gelu" + "_tanh" * (approximate == "tanh"), x),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: _scaled(
        where(x > 0, x, _scaled(apply("expm1", _scaled(x, input_scale)), alpha)), scale
    ),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), torch.inf),
    "isfinite": lambda x: apply("abs", x) < torch.inf,
    "logical_not": lambda x: apply("eq", x, 0),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, _like(value, x), x),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: 0,
}
_ALIASES = {"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div"}
_ALIASES |= {"negative": "neg", "absolute": "abs", "clip": "clamp", "not_equal": "ne"}
_ALIASES |= {"greater": "gt", "less": "lt", "greater_equal": "ge", "less_equal": "le"}
_NAMES = {name: name for name in _FORMULAS} | _ALIASES
_IN_PLACE = {f"{op}_": name for op, name in _NAMES.items()}
_IN_PLACE |= {"__iand__": "__and__", "__ior__": "__or__"}
_CHOICES = ("where", "masked_fill", "fill")


def _like(value: Any, x: Term) -> Any:
    return cast(value, torch.int64) if x.integer else value


def _ops(*names: str) -> list[Any]:
    return [getattr(aten, name) for name in names if hasattr(aten, name)]


def _compared_in(node: fx.Node) -> torch.dtype:
    """A comparison rounds its operands first."""
    values = fx.map_arg(node.args, lambda each: each.meta["val"])
    return torch.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in values))  # type: ignore[arg-type]


@step(*_ops(*_NAMES, *_IN_PLACE))
def _pointwise(plan: Builder, y: View, *args: Any, **options: Any) -> Traits:
    op = op_of(plan.node)
    if op == "mul" and is_complex(y):
        return multiply(plan, y, *args)
    name, y = (_IN_PLACE[op], args[0]) if op in _IN_PLACE else (_NAMES[op], y)
    operands = [x if x is None or isinstance(x, int | float | str) else term(x) for x in args]
    if name in _COMPARISONS and (dtype := _compared_in(plan.node)).itemsize == 2:
        operands = [cast(x, dtype) for x in operands]
    plan.assign(y, call_if_fits(_FORMULAS[name], *operands, **options))
    return Traits(light=True, rounds=name in _CHOICES, result=y if op in _IN_PLACE else None)


@step(aten.bitwise_not)
def _invert(plan: Builder, y: View, x: View) -> Traits:
    plan.assign(y, apply("eq", x, 0) if x.dtype == torch.bool else -1 - term(x))
    return LIGHT


@step(aten.glu)
def _glu(plan: Builder, y: View, x: View, dim: int = -1) -> Traits:
    values, gates = (x.narrow(dim, start, y.shape[dim]) for start in (0, y.shape[dim]))
    plan.assign(y, apply("sigmoid", gates) * values)
    return LIGHT


@step(rowwise.activate)
def _activate(plan: Builder, y: View, x: View, kind: str) -> None:
    plan.assign(y, apply(kind, x))


_FILLS = {"ones": 1, "zeros": 0, "empty": 0, "full": None}
_FILLS = {form.format(op): x for op, x in _FILLS.items() for form in ("{}", "new_{}", "{}_like")}


@step(*_ops(*_FILLS), aten.scalar_tensor)
def _fill(plan: Builder, y: View, *args: Any, **_: Any) -> Traits:
    value = _FILLS.get(op_of(plan.node))
    plan.assign(y, args[-1] if value is None else value)
    return LIGHT_AND_ROUNDED


@step(aten.arange)
def _arange(plan: Builder, y: View, *bounds: Any, **options: Any) -> Traits:
    start = bounds[0] if len(bounds) > 1 else 0
    stride = bounds[2] if len(bounds) > 2 else options.get("step", 1)
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stride)]
    require(all(term(x).integer for x in whole), "it does not count in integers")
    counted = count(y.shape, 0).detail.laid_out(y.shape, whole[1:], whole[0])
    plan.assign(y, Term("count", True, detail=counted))
    return LIGHT_AND_ROUNDED


@step(aten.tril, aten.triu)
def _triangle(plan: Builder, y: View, x: View, diagonal: Any = 0) -> Traits:
    above = count(y.shape, -1) - count(y.shape, -2)
    kept = above <= diagonal if op_of(plan.node) == "tril" else above >= diagonal
    plan.assign(y, where(kept, x, 0))
    return LIGHT_AND_ROUNDED
