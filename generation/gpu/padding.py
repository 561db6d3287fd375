"""Finds whether a step gives a text the same when it is padded on the left to a fixed length.

A CUDA graph has fixed shapes, so its masks are of such a length. Only attention may see that, since
it takes a row's own keys from the end. Whatever a step makes before it reads any state is
computed both ways here and compared.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxlathe.backends.gpu import ops
from fxlathe.generation.step_plan import JOURNALS, TEXT_INPUTS, StepPlan
from fxlathe.kernels.torch_private import OpOverload, schema_of
from fxlathe.passes.driver import Declined
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.program import OpCall, Program, Ref, refs

FIRST_STATE = TEXT_INPUTS + JOURNALS
_CACHES = {"cache", "scales", "k", "v", "k_scales", "v_scales"}


def text_inputs(ids: Tensor, counts: Tensor, length: int, held: int) -> list[Any]:
    """A step's first inputs, for rows of so many tokens, the new one included."""
    mask = (torch.arange(-length, 0, device=ids.device) >= -counts[:, None]).long()
    positions, none = (counts[:, None] - 1).clamp(min=0), [None] * JOURNALS
    return [ids[:, None], positions, mask, mask[:, length - held :], ids[:1], *none]


def _roles(call: OpCall) -> list[tuple[int, str]]:
    """Each value that a call reads, with its name there if that is a call on the cache."""
    if call.function not in (ops.store, ops.attend):
        return [(index, "") for index in refs((call.args, call.kwargs))]
    named = zip(call.args, schema_of(call.function).arguments, strict=True)
    return [(given.index, formal.name) for given, formal in named if isinstance(given, Ref)]


class Padding:
    def __init__(self, plan: StepPlan, weights: list[Tensor], caches: int) -> None:
        """Raises `Declined` if more than attention reads the state's first `caches` tensors."""
        program, count = plan.program, len(plan.program.inputs)
        held = range(count - len(weights), count)
        stateful, handed_on, writes = (
            set(range(FIRST_STATE, held.start)),
            set[tuple[int, str]](),
            [],
        )
        for index, call in enumerate(program.calls, count):
            for value, role in (roles := _roles(call)):
                is_cache = FIRST_STATE <= value < FIRST_STATE + caches
                require(is_cache == (role in _CACHES), "more than attention reads its cache")
            if not stateful.isdisjoint(value for value, _ in roles):
                stateful.add(index)
                handed_on.update(x for x in roles if x[0] not in stateful and x[0] not in held)
            elif isinstance(call.function, OpOverload) and schema_of(call.function).is_mutable:
                writes.append(index)
        require(program.result.index in stateful, "it has no state")
        self._handed_on = sorted(handed_on)
        self._program = _only_for(program, [value for value, _ in self._handed_on], writes)
        self._rest = [*[None] * (count - FIRST_STATE - len(weights)), *weights]
        self._window = max(plan.windows, default=0)

    def check(self, length: int, device: torch.device) -> None:
        """Raises `Declined` unless texts of up to `length` tokens can be padded to that."""
        for row, count in enumerate({length, length - 1, length // 3 | 1, 2, 1} - {0}):
            row, held = row % 2, min(count, self._window + 3)
            counts = [count, length][:: 1 - 2 * row]
            own, padded = (
                self._program.run([*text_inputs(*given), *self._rest])
                for given in (
                    (*_rows([count, count], device), count, held),
                    (*_rows(counts, device), length, length),
                )
            )
            for (_, role), alone, ours in zip(self._handed_on, own, padded, strict=True):
                if not _agree(role, alone, ours, row, (count, held), length):
                    raise Declined("its steps depend on how far a text is padded")


def _rows(counts: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.ones(2, dtype=torch.long, device=device), torch.tensor(counts, device=device)


def _agree(role: str, alone: Any, ours: Any, row: int, keys: tuple[int, int], length: int) -> bool:
    if role == "length":
        return alone in keys and ours == length
    if role == "diagonal":  # The one query then sees all keys.
        return alone + 1 in keys and ours + 1 == length
    if not isinstance(alone, Tensor):
        return isinstance(alone, int | float) and bool(alone == ours)
    if role in ("mask", "bias") and alone.dim():
        ours = ours[..., -alone.shape[-1] :]
    if alone.shape != ours.shape:
        return False
    return torch.equal(*((alone[row], ours[row]) if alone.shape[:1] == (2,) else (alone, ours)))


def _only_for(program: Program, wanted: list[int], writes: list[int]) -> Program:
    """With these values as its result, and only the calls that they and the `writes` need."""
    needed, calls = {*wanted, *writes}, [*program.calls]
    for at in reversed(range(len(calls))):
        read = refs((calls[at].args, calls[at].kwargs))
        if at + len(program.inputs) in needed:
            needed.update(read)
        else:
            calls[at] = OpCall(int, (), {})
    return dataclasses.replace(program, calls=tuple(calls), result=[*map(Ref, wanted)])
