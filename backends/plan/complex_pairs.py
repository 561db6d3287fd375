"""The steps of complex numbers, as far as rotary embeddings use them. Each is a pair of floats."""

from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import LIGHT, Traits, step
from fxlathe.backends.plan.terms import apply, term
from fxlathe.backends.plan.views import View
from fxlathe.passes.fusion.nodes import require

aten = torch.ops.aten


def is_complex(x: Any) -> bool:
    return isinstance(x, View) and x.dtype == torch.complex64


def _pairs(z: View) -> View:
    require(is_complex(z), f"the kernel takes no {z.dtype}")
    strides = (*(2 * stride for stride in z.strides), 1)
    return View(z.buffer, torch.float32, (*z.shape, 2), strides, 2 * z.offset)


def _parts(z: View) -> list[View]:
    pairs = _pairs(z)
    return [pairs.laid_out(z.shape, pairs.strides[:-1], part) for part in (0, 1)]


@step(aten.view_as_complex, aten.view_as_real)
def _reinterpret(plan: Builder, y: View, x: View) -> Traits:
    require(not plan.node.meta.get("written"), "it is a view of a tensor that is written to")
    plan.assign(*((_pairs(y), x) if y.dtype.is_complex else (y, _pairs(x))))
    return LIGHT


@step(aten.polar)
def _polar(plan: Builder, y: View, size: View, angle: View) -> Traits:
    for part, function in zip(_parts(y), ("cos", "sin"), strict=True):
        plan.assign(part, apply(function, angle) * size)
    return LIGHT


def multiply(plan: Builder, y: View, one: Any, other: Any) -> Traits:
    one, other = (one, other) if is_complex(one) else (other, one)
    require(is_complex(one), "a constant is neither a float nor an int64")
    a, b = map(term, _parts(one))
    if is_complex(other):
        c, d = _parts(other)
        values = a * c - b * d, a * d + b * c
    else:
        values = a * other, b * other
    for part, value in zip(_parts(y), values, strict=True):
        plan.assign(part, value)
    return LIGHT
