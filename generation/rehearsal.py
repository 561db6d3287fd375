"""Learns how `model.generate` calls a model, by running it with a stand-in for the forward pass.

A plan is one call for all steps. It may serve only a model whose own `generate`, with all that it
overrides and wraps, makes just that call.
"""

import bisect
import contextlib
import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    MaxLengthCriteria,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from fxlathe.compression.twin import twin_of
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.probe import check_hooks, device_of
from fxlathe.generation.stand_ins import OTHER_STATE
from fxlathe.kernels.torch_private import COMPILED_CALL

_CHOICES = ("_get_logits_processor", "_get_stopping_criteria")
_STEPS, _PROMPT, _LONGEST = 3, 4, 2**18


def _feeds(ids: Tensor, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
    slots = torch.arange(mask.shape[1] - ids.shape[1], mask.shape[1], device=ids.device)
    feeds = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
    return feeds | {"cache_position": slots}


class _Last(int):
    """A symbolic `logits_to_keep`. Models skip work only for an int, which they negate to slice."""

    count: Any

    def __new__(cls, count: Any) -> "_Last":
        last = super().__new__(cls, 2)  # With 1 they may skip the causal mask too.
        last.count = count
        return last

    def __neg__(self) -> Any:
        return -self.count


@dataclasses.dataclass(frozen=True)
class Call:
    """What `generate` does at each step."""

    path: str
    """Of the module that it calls: a wrapper hands `generate` on to the model inside."""
    feeds: frozenset[str]
    constants: dict[str, Any]
    empty: Any = dataclasses.field(compare=False)
    """Its cache before the first step."""
    reread: int | None = dataclasses.field(default=None, compare=False)
    """The length at which it drops its cache and reads the text again."""
    masks_past: bool = dataclasses.field(default=True, compare=False)
    """If not, only a prompt gets a mask, which covers just its tokens."""
    # Unlike a `LearntCall`, it takes any number of tokens and rows, and no further tensors.
    one_token, one_row, sizes = None, False, ()

    def examples(self, rows: int) -> list[Tensor]:
        return []

    def __call__(
        self,
        model: nn.Module,
        ids: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Any,
        *_: Any,
        kept: Any = None,
    ) -> Tensor:
        """The last position's logits, or as further rows those of the last `kept`."""
        given = {name: x for name, x in _feeds(ids, positions, mask).items() if name in self.feeds}
        if not self.masks_past:
            given["attention_mask"] = mask[:, -ids.shape[1] :]
        constants = dict(self.constants)
        if kept is not None and constants.get("logits_to_keep"):
            constants["logits_to_keep"] = _Last(kept)
        output = model.get_submodule(self.path)(**given, **constants, cache=cache)
        if output.get("cache", cache) is not cache:
            raise UntraceableError(OTHER_STATE)
        logits: Tensor = output.logits
        if kept is None:
            return logits[:, -1].float()
        return logits[:, -kept:].reshape(ids.shape[0] * kept, logits.shape[2]).float()


class _Rehearsal:
    """One `generate` on a padded batch. Raises `UntraceableError` unless a plan would do alike."""

    def __init__(
        self, model: nn.Module, length: int, spare: Any = None, keeps_twin: bool = False
    ) -> None:
        """With a `spare` cache, `generate` may drop its own."""
        self.model, self.calls = twin_of(model), list[Call]()
        self._spare, self.drops, self._keeps_twin = spare, list[int](), keeps_twin
        self._ids = (
            torch.arange(length + _STEPS, device=device_of(model)).remainder(5).add(3).repeat(2, 1)
        )
        self._mask = torch.ones_like(self._ids)
        self._mask[0, 0] = 0
        self._read, self._length, self._cache = 0, length, None
        stop = StoppingCriteriaList([MaxLengthCriteria(length + _STEPS)])
        for path, module in self.model.named_modules():
            if "generation_config" in vars(module):
                module.generation_config = GenerationConfig()
            if isinstance(module, GenerationMixin):
                vars(module)[COMPILED_CALL] = functools.partial(self._forward, path, module)
                # transformers' own would log that a long text is past the model's context.
                vars(module)["_get_stopping_criteria"] = lambda *_, **__: stop

    def run(self) -> Call:
        ids, mask = (x[:, : self._length].clone() for x in (self._ids, self._mask))
        generate: Any = self.model.generate
        result = generate(input_ids=ids, attention_mask=mask, max_new_tokens=_STEPS)
        if not (isinstance(result, Tensor) and torch.equal(result, self._ids) and self.calls):
            raise UntraceableError("its generate does more than pick a token at each step")
        if any(call != self.calls[0] for call in self.calls):
            raise UntraceableError("its generate calls it differently from step to step")
        return self.calls[-1]

    def _forward(self, path: str, module: Any, /, cache: Any = None, **given: Any) -> Any:
        if any(getattr(type(module), x) is not getattr(GenerationMixin, x) for x in _CHOICES):
            raise UntraceableError("its generate has rules of its own for the tokens")
        if cache is None and self._spare is not None:
            self._read, self._cache = 0, (cache := copy.deepcopy(self._spare))
            self.drops.append(self._length + len(self.calls))
        if not self.calls:
            check_hooks(self.model)
            self._cache, self._empty = cache, copy.deepcopy(cache)
            if self._keeps_twin:
                self.as_called = twin_of(self.model)
        if not isinstance(cache, DynamicCache) or cache is not self._cache:
            raise UntraceableError(OTHER_STATE)
        start, stop = self._read, self._length + len(self.calls)
        mask = self._mask[:, :stop]
        feeds = _feeds(self._ids[:, start:stop], (mask.cumsum(1) - 1).clamp(0)[:, start:], mask)
        given = {name: value for name, value in given.items() if not _is_absent(value)}
        for name, value in given.items():
            if not _is_constant(value) and not (name in feeds and _same(value, feeds[name])):
                raise UntraceableError(f"its generate prepares its own {name}")
        constants = {name: value for name, value in given.items() if _is_constant(value)}
        named = frozenset(given.keys() - constants.keys())
        dropped = frozenset[str]()
        if self.calls and all(cache.is_linear) and cache.layers:
            # Without attention, a mask matters only to the padding, which the prompt holds.
            dropped = (self.calls[0].feeds - named) & {"attention_mask"}
        self.calls.append(Call(path, named | dropped, constants, self._empty, None, not dropped))

        self._read, vars(cache)["get_seq_length"] = stop, lambda *_, **__: stop
        logits = nn.functional.one_hot(self._ids[:, stop, None], 8).float()
        return CausalLMOutputWithPast(logits=logits, cache=cache)


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _same(given: Any, ours: Tensor) -> bool:
    """Positions may come once for each axis of a picture, which for text are all alike."""
    fits = isinstance(given, Tensor) and given.shape[-ours.dim() :] == ours.shape
    return fits and bool((given == ours).all())


def rehearse(model: nn.Module) -> tuple[nn.Module, Call, int | None]:
    """A twin of the model as `generate` calls it, the call, and the longest text that gets it."""
    rehearsal = _Rehearsal(model, _PROMPT, keeps_twin=True)
    call = rehearsal.run()

    def differs(length: int) -> bool:
        try:
            return _Rehearsal(model, length - _STEPS + 1).run() != call
        except UntraceableError:
            return True

    def only_drops(length: int, at: int) -> bool:
        with contextlib.suppress(UntraceableError):
            again = _Rehearsal(model, length, call.empty)
            return again.run() == call and again.drops == [at]
        return False

    first = None
    if differs(_LONGEST):
        first = bisect.bisect_left(range(_LONGEST), True, _PROMPT + _STEPS, key=differs)
        if only_drops(first - 1, first) and only_drops(_LONGEST, _LONGEST):
            call, first = dataclasses.replace(call, reread=first), None
    return rehearsal.as_called, call, first and first - 1
