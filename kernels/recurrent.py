"""The ops that take a recurrent state through any number of tokens, and update it in place.

A state is [batch, ...]. Operands and results hold each row's tokens one after another, as
[batch * tokens, ...]. No result depends on how a text is cut into calls: a 16-bit state is rounded
after each token.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.kernels import native
from fxlathe.kernels.library import Op, define

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda x: x}
ACTIVATIONS |= {"silu": F.silu, "relu": F.relu, "gelu": F.gelu}
_OPERANDS = ("decay", "key", "value", "query", "weight", "scale", "probe", "gain")


def _check(holds: Any, usage: str, tokens: int, state: Tensor, *operands: Tensor | None) -> None:
    given = [state, *(x for x in operands if x is not None)]
    if not (holds and tokens > 0):
        shapes = ", ".join(str(tuple(x.shape)) for x in given)
        raise ValueError(f"{usage}, not {shapes} for {tokens} tokens.")


def _check_floats(*tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and x.dtype not in (*native.DTYPES, torch.float64):
            raise TypeError(f"a recurrence computes on floats of 16 to 64 bits, not {x.dtype}.")


def _broadcasts(x: Tensor | None, shape: Sequence[int]) -> bool:
    pairs = () if x is None else zip(x.shape, shape, strict=False)
    return x is None or (x.dim() == len(shape) and all(a == b or a == 1 for a, b in pairs))


def _wide(x: Tensor, state: Tensor) -> Tensor:
    return x.to(torch.promote_types(state.dtype, torch.float32))


def _by_token(x: Tensor, state: Tensor, tokens: int) -> Sequence[Tensor]:
    rows = _wide(x, state).expand(len(state) * tokens, *x.shape[1:])
    return torch.unflatten(rows, 0, (len(state), tokens)).unbind(1)


def _joined(steps: list[Tensor]) -> Tensor:
    return torch.stack(steps, 1).flatten(0, 1).contiguous()


def _define(schema: str, aten: Op, result: Op, arguments: Op | None = None) -> Op:
    """`result` checks a call and makes its empty result. `arguments` are those of its kernel."""

    def checked(*args: Any) -> Tensor:
        dtype = result(*args).dtype
        y: Tensor = aten(*args).to(dtype)
        return y

    def cpu(state: Tensor, *args: Any) -> Tensor:
        y: Tensor = result(state, *args)
        tensors = [x for x in (state, *args) if isinstance(x, Tensor)]
        if not (arguments and all(x.dtype in native.DTYPES and x.numel() for x in tensors)):
            return checked(state, *args)
        dense = state.contiguous()
        native.run(schema.partition("(")[0], **arguments(_prepared, y, dense, *args))
        if dense is not state:
            state.copy_(dense)
        return y

    return define(schema, aten=checked, fake=result, cpu=cpu)


def _prepared(x: Tensor, dtype: torch.dtype, axes: Sequence[int]) -> Tensor:
    return x.to(dtype).contiguous()


Prepare = Callable[[Any, torch.dtype, Sequence[int]], Any]
"""Gives an operand a type, and makes some of its axes dense. Plans call the `*_arguments` too."""


def _strides(x: Any) -> list[Any]:
    return [0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]


def _delayed_result(state: Tensor, x: Tensor, tokens: int) -> Tensor:
    fits = state.dim() == 3 and x.shape == (state.shape[0] * tokens, state.shape[1])
    usage = "a state of [batch, channels, history] takes inputs of [batch * tokens, channels]"
    _check(fits and state.shape[2] > 0, usage, tokens, state, x)
    return state.new_empty((x.shape[0], state.shape[2], state.shape[1]))


def _delayed(state: Tensor, x: Tensor, tokens: int) -> Tensor:
    text = torch.cat((state.mT, x.to(state.dtype).unflatten(0, (len(state), tokens))), 1)
    state.copy_(text[:, tokens:].mT)
    return _joined([text[:, t : t + state.shape[2]] for t in range(tokens)])


delayed = _define(
    "delayed(Tensor(a!) state, Tensor x, SymInt tokens) -> Tensor", _delayed, _delayed_result
)
"""A shift register. Gives the inputs before each token: [batch * tokens, history, channels]."""


def _conv_result(state: Tensor, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    tokens, dilation, activation = rest
    _check_floats(state, x, weight, bias)
    if activation not in ACTIVATIONS:
        raise ValueError(f"an activation is one of {list(ACTIVATIONS)}, not {activation!r}.")
    fits = (
        (state.dim(), weight.dim()) == (3, 2)
        and x.shape == (state.shape[0] * tokens, state.shape[1])
        and all(each.shape[:1] == x.shape[1:] for each in (weight, bias) if each is not None)
        and (bias is None or bias.dim() == 1)
        and 0 < dilation <= state.shape[2]
        and 0 <= (weight.shape[1] - 1) * dilation <= state.shape[2]
    )
    usage = (
        "a state of [batch, channels, history] takes inputs of [batch * tokens, channels], a "
        f"weight of [channels, taps] whose taps, {dilation} apart, fit it, and a bias of [channels]"
    )
    _check(fits, usage, tokens, state, x, weight, bias)
    return x.new_empty(x.shape)


def _short_conv(state: Tensor, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    tokens, dilation, activation = rest
    window = torch.cat((_wide(_delayed(state, x, tokens), state), _wide(x, state)[:, None]), 1)
    taps = window[:, state.shape[2] - (weight.shape[1] - 1) * dilation :: dilation]
    y = (taps * _wide(weight, state).T).sum(1)
    return ACTIVATIONS[activation](y if bias is None else y + _wide(bias, state))


def conv_arguments(prepare: Prepare, y: Any, state: Any, x: Any, *rest: Any) -> native.Arguments:
    weight, bias, tokens, dilation, activation = rest
    tensors = {"y": y, "state": state, "x": prepare(x, x.dtype, [1])}
    tensors["weight"] = prepare(weight, weight.dtype, [0, 1])
    tensors["bias"] = None if bias is None else prepare(bias, bias.dtype, [0])
    return {
        **tensors,
        **{f"{name}_type": getattr(each, "dtype", None) for name, each in tensors.items()},
        **dict(zip(("batch", "channels", "history"), state.shape, strict=True)),
        "x_stride": tensors["x"].stride()[0],
        "tokens": tokens,
        "taps": weight.shape[1],
        "dilation": dilation,
        "activation": activation,
    }


short_conv = _define(
    "short_conv(Tensor(a!) state, Tensor x, Tensor weight, Tensor? bias, SymInt tokens, "
    "int dilation, str activation) -> Tensor",
    *(_short_conv, _conv_result, conv_arguments),
)
"""A shift register that only a convolution of each channel reads. Its last tap is on `x`."""


def _running_result(state: Tensor, a: Tensor, b: Tensor, tokens: int, maximum: bool) -> Tensor:
    _check_floats(state, a, b)
    shape = [state.shape[0] * tokens, math.prod(state.shape[1:])] if state.dim() else []
    usage = "a state of [batch, ...] takes operands that broadcast to [batch * tokens, elements]"
    _check(shape and _broadcasts(a, shape) and _broadcasts(b, shape), usage, tokens, state, a, b)
    return state.new_empty((shape[0], *state.shape[1:]))


def _running(state: Tensor, a: Tensor, b: Tensor, tokens: int, maximum: bool) -> Tensor:
    steps = []
    for first, second in zip(*(_by_token(x, state, tokens) for x in (a, b)), strict=True):
        steps.append(state.clone())
        s = _wide(state, state).reshape(len(state), math.prod(state.shape[1:]))
        s = torch.maximum(s + first, second) if maximum else first * s + second
        state.copy_(s.reshape(state.shape))
    return _joined(steps)


def running_arguments(prepare: Prepare, y: Any, state: Any, *rest: Any) -> native.Arguments:
    a, b = (prepare(x, torch.float32, [1]) for x in rest[:2])
    return {
        "y": y,
        "y_type": y.dtype,
        "state": state,
        "state_type": state.dtype,
        **{name: {"data": x, "strides": _strides(x)} for name, x in (("a", a), ("b", b))},
        "batch": state.shape[0],
        "cols": math.prod(state.shape[1:]),
        "tokens": rest[2],
        "maximum": int(rest[3]),
    }


running = _define(
    "running(Tensor(a!) state, Tensor a, Tensor b, SymInt tokens, bool maximum) -> Tensor",
    *(_running, _running_result, running_arguments),
)
"""`s = a * s + b`, or `s = max(s + a, b)`, for each element. It gives `s` before each token."""


def _matrices(state: Any, transposed: bool) -> tuple[Any, ...]:
    """The heads, rows and columns."""
    return math.prod(state.shape[1:-2]), *state.shape[-2:][:: -1 if transposed else 1]


def _scan_result(state: Tensor, *rest: Any) -> Tensor:
    *operands, rates, tokens, transposed = rest
    decay, key, value, query, weight, scale, probe, gain = operands
    _check_floats(state, *operands, rates)
    usage = (
        "a state of [batch, *heads, rows, cols] takes operands of [batch * tokens, groups, rows, "
        "1] and [batch * tokens, groups, 1, cols], and rates of [*heads, rows, cols]"
    )
    fits = state.dim() > 2 and (probe is None) == (gain is None)
    _check(
        fits and all(x is None or x.dim() == 4 for x in operands), usage, tokens, state, *operands
    )
    count, (heads, rows, cols) = state.shape[0] * tokens, _matrices(state, transposed)

    def is_operand(x: Tensor | None, *tail: int) -> bool:
        groups = 1 if x is None else x.shape[1]
        return groups > 0 and heads % groups == 0 and _broadcasts(x, (count, groups, *tail))

    fits = (
        all(
            x is None or (is_operand(x, rows, 1) and x.shape[2] == rows)
            for x in (key, query, probe)
        )
        and all(is_operand(x, 1, cols) for x in (value, weight, scale, gain))
        and (is_operand(decay, 1, cols) or (rates is None and is_operand(decay, rows, 1)))
        and (rates is None or rates.shape == state.shape[1:])
    )
    _check(fits, usage, tokens, state, *operands, rates)
    return _wide(state.new_empty(()), state).new_empty((count, heads, cols))


def _scan(state: Tensor, *rest: Any) -> Tensor:
    *operands, rates, tokens, transposed = rest
    heads, steps = _matrices(state, transposed)[0], []

    def upright(x: Tensor, batch: int) -> Tensor:
        x = _wide(x, state).reshape(batch, heads, *x.shape[-2:])
        return x.mT if transposed else x

    def of_heads(x: Tensor | None) -> Sequence[Any]:
        if x is None:
            return [1] * int(tokens)
        return _by_token(x.repeat_interleave(heads // x.shape[1], 1), state, tokens)

    for token in zip(*map(of_heads, operands), strict=True):
        decay, key, value, query, weight, scale, probe, gain = token
        s = upright(state, len(state))
        kept = decay if rates is None else (decay * upright(rates, 1)).exp()
        read = 0 if operands[-1] is None else gain * (probe * s).sum(2, keepdim=True)
        s = kept * s + key * (weight * value + read)
        steps.append((scale * (query * s).sum(2, keepdim=True)).squeeze(2))
        state.copy_((s.mT if transposed else s).reshape(state.shape))
    return _joined(steps)


def scan_arguments(prepare: Prepare, y: Any, state: Any, *rest: Any) -> native.Arguments:
    *operands, rates, tokens, transposed = rest
    heads, rows, cols = _matrices(state, transposed)

    def operand(given: Any) -> Any:
        x = prepare(given, torch.float32, [2, 3])
        return {"data": x, "sharing": heads // x.shape[1], "strides": _strides(x)}

    if rates is not None:
        rates = prepare(rates, torch.float32, range(len(rates.shape)))
    named = zip(_OPERANDS, operands, strict=True)
    return {
        "y": y,
        "state": state,
        "type": state.dtype,
        "transposed": int(transposed),
        "rates": rates,
        **{name: None if x is None else operand(x) for name, x in named},
        "batch": state.shape[0],
        "tokens": tokens,
        "heads": heads,
        "rows": rows,
        "cols": cols,
    }


scan = _define(
    "scan(Tensor(a!) state, Tensor decay, Tensor key, Tensor value, Tensor query, Tensor? weight, "
    "Tensor? scale, Tensor? probe, Tensor? gain, Tensor? rates, SymInt tokens, bool transposed)"
    " -> Tensor",
    *(_scan, _scan_result, scan_arguments),
)
"""For each head's matrix `S`, which the state holds `transposed` or not, and for each token:

    S = decay * S + key * (weight * value + gain * sum(probe * S))
    y = scale * sum(query * S)

The sums are over rows. With `rates`, the decay is `exp(decay * rates)`. Each operand has its own
number of groups, which neighbouring heads share. `weight` and `scale` take the gates and the
lengths of keys and queries, which would each cost a pass over a larger operand.
"""
