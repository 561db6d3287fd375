"""The two ends of a recurrence, in a graph whose batch holds each row's tokens one after another.

`state` is [batch, ...]. `carry_in` gives its value before each token, as [batch * tokens, ...], and
`carry_out` takes its value after each, and keeps the last. Each token's input is thus an output of
the same graph, so as they stand the ops run only for one token. For more, a pass has to replace
them and the nodes between them with a scan.
"""

from torch import Tensor

from fxlathe.kernels.library import define


def _require_one(tokens: int) -> None:
    if tokens != 1:
        raise ValueError(f"a recurrence that is not a scan takes one token a step, not {tokens}.")


def _carry_in(state: Tensor, tokens: int) -> Tensor:
    _require_one(tokens)
    return state.clone()


def _carry_out(state: Tensor, new: Tensor, tokens: int) -> None:
    _require_one(tokens)
    state.copy_(new)


carry_in = define(
    "carry_in(Tensor state, SymInt tokens) -> Tensor",
    aten=_carry_in,
    fake=lambda state, tokens: state.new_empty((state.shape[0] * tokens, *state.shape[1:])),
)
carry_out = define(
    "carry_out(Tensor(a!) state, Tensor new, SymInt tokens) -> ()",
    aten=_carry_out,
    fake=lambda state, new, tokens: None,
)
