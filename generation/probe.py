"""Runs a model for two steps, to find what a trace would freeze or drop. No check has a margin."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.modules import packed_weights
from fxlathe.generation.errors import UntraceableError
from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import CHILDREN, TorchDispatchMode, tree_leaves, written_by

HIDDEN_STATE = "it keeps state that a trace does not capture"

Steps = list[tuple[Tensor, Tensor, Tensor]]


def check_hooks(model: nn.Module) -> None:
    if torch_private.has_global_forward_hooks():
        raise UntraceableError("a forward hook is set for all modules, which a plan would not call")
    for name, module in model.named_modules():
        for hook in torch_private.hooks_of(module):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                raise UntraceableError(
                    f"{name or 'the model'} has a forward hook, which a plan would not call"
                )


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((x.device for x in tensors), torch.device("cpu"))


def inputs(
    batch: int, past: int, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.arange(past, past + tokens, device=device).repeat(batch, 1)
    return positions + 1, positions, positions.new_ones(batch, past + tokens)


def two_steps(prompt: int, device: torch.device) -> Steps:
    """A prompt and one token: the sizes at which a model may branch, and which no trace has."""
    return [inputs(1, 0, prompt, device), inputs(1, prompt, 1, device)]


class Writes(TorchDispatchMode):
    """Notes whether a twin writes to a buffer, and stops it before it writes to a shared weight."""

    def __init__(self, twin: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        weights = (*twin.parameters(), *(each.data for each in packed_weights(twin).values()))
        self._weights = {id(tensor.untyped_storage()) for tensor in weights}
        self._buffers = {id(tensor.untyped_storage()) for tensor in twin.buffers()}
        self.to_buffers = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = {id(tensor.untyped_storage()) for tensor in written_by(op, args, kwargs or {})}
        if written & self._weights:
            raise UntraceableError("it writes to its own weights")
        self.to_buffers |= bool(written & self._buffers)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_draws_if_refused() -> Iterator[None]:
    """A model whose results are random fails its trace, and its own code then needs those numbers.

    To put them back after every trace would repeat what other threads have drawn meanwhile.
    """
    state = torch.get_rng_state()
    try:
        yield
    except Exception:
        torch.set_rng_state(state)
        raise


@contextlib.contextmanager
def looking_ahead(twin: nn.Module) -> Iterator[list[nn.Module]]:
    """Collects the attentions that run and are not causal."""
    ran: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for module in twin.modules():
            if getattr(module, "is_causal", True) is False:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _: ran.append(m)))
        yield ran


def _attributes(owners: list[Any]) -> list[Any]:
    held = (x for owner in owners for name, x in vars(owner).items() if name != CHILDREN)
    return tree_leaves([x for x in held if not isinstance(x, dict) or x])  # Most tables are empty.


def stateless_steps(step: Callable[..., Tensor], steps: Steps, owners: list[Any]) -> list[Tensor]:
    """The logits of `two_steps`, if the second leaves the attributes of `owners` as they were."""
    first, before = step(*steps[0]), _attributes(owners)
    second, after = step(*steps[1]), _attributes(owners)
    if len(before) != len(after) or not all(
        a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)
        for a, b in zip(before, after, strict=True)
    ):
        raise UntraceableError(HIDDEN_STATE)
    return [first, second]


def check_same(traced: Callable[..., Tensor], steps: Steps, expected: list[Tensor]) -> None:
    """The graph has to give the model's logits to the bit.

    Both ran the same ops on the same type of cache. Nothing looser can be judged: rounding
    activations to int8 can turn a difference in the last bit into a large one.
    """
    for each, theirs in zip(steps, expected, strict=True):
        if not torch.allclose(traced(*each), theirs, rtol=0, atol=0, equal_nan=True):
            raise UntraceableError("its trace computes something else at another length")
