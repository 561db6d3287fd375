"""The steps of recurrent state."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.rows import copied
from fxlathe.backends.plan.steps import Traits, step
from fxlathe.backends.plan.views import View, temporary
from fxlathe.kernels import native, recurrent
from fxlathe.kernels.carry import carry_in, carry_out
from fxlathe.passes.effects import name_of
from fxlathe.passes.fusion.nodes import require

_ARGUMENTS = {
    "short_conv": recurrent.conv_arguments,
    "running": recurrent.running_arguments,
    "scan": recurrent.scan_arguments,
}


def _prepared(plan: Builder, x: View, dtype: torch.dtype, axes: Sequence[int]) -> View:
    part = x.laid_out([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])
    return x if x.dtype == dtype and part.contiguous else copied(plan, x, dtype)


@step(recurrent.short_conv, recurrent.running, recurrent.scan)
def _recur(plan: Builder, y: View, state: View, *args: Any) -> None:
    for x in (x for x in (y, state, *args) if isinstance(x, View)):
        require(x.dtype in native.DTYPES, f"the kernel takes no {x.dtype}")
        require(0 not in x.shape, "an operand is empty")
    require(state.contiguous, "its state is not contiguous")
    kernel, prepare = name_of(plan.node), functools.partial(_prepared, plan)
    plan.call(kernel, **_ARGUMENTS[kernel](prepare, y, state, *args))


@step(recurrent.delayed)
def _delayed(plan: Builder, y: View, state: View, x: View, tokens: Any) -> None:
    batch, channels, history = state.shape
    held = state.laid_out((batch, history, channels), [state.strides[i] for i in (0, 2, 1)])
    new = x.laid_out((batch, tokens, channels), (tokens * x.strides[0], *x.strides))
    text = temporary((batch, history + tokens, channels), state.dtype)
    plan.assign(text.narrow(1, 0, history), held)
    plan.assign(text.narrow(1, history, tokens), new)
    windows = (batch, tokens, history * channels)
    plan.assign(y.dense(windows), text.laid_out(windows, (text.strides[0], channels, 1)))
    plan.assign(held, text.narrow(1, tokens, history))


@step(carry_in)
def _carry_in(plan: Builder, y: View, state: View, tokens: Any) -> Traits:
    plan.check_equal([tokens], [1])
    plan.assign(y.narrow(0, 0, state.shape[0]), state)
    return Traits(rounds=True)


@step(carry_out)
def _carry_out(plan: Builder, _: Any, state: View, new: View, tokens: Any) -> None:
    plan.check_equal([tokens], [1])
    plan.assign(state, new.narrow(0, 0, state.shape[0]))
