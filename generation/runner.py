"""Runs one step of a plan on the new tokens of any sequences.

The sequences go through the plan side by side. A packed layer takes the tokens of all as one flat
list, and so reads its weights once. Every other op runs for each sequence by itself. So none is
padded to another's length, and each gets to the bit the logits that it gets alone.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe.backends.plan.segment import Run, Segment
from fxlathe.generation.adoption import adopted
from fxlathe.generation.errors import CacheOverflowError, TooLongError
from fxlathe.generation.gpu import bounds
from fxlathe.generation.sequence import Array, Sequence
from fxlathe.generation.speculation.drafter import MOST_CHECKED
from fxlathe.generation.state import State
from fxlathe.generation.step_plan import JOURNALS, TEXT_INPUTS, StepPlan
from fxlathe.kernels import gpu
from fxlathe.kernels.torch_private import address_of
from fxlathe.passes.program import OpCall

_CHANGING = TEXT_INPUTS + JOURNALS
_KEPT = [torch.empty(n + 1, dtype=torch.long, device="cpu") for n in range(MOST_CHECKED)]
"""By the length of the draft."""


class Feed(NamedTuple):
    """A step reads `ids[:, start:]`, after the first `start` positions that `sequence` holds."""

    sequence: Sequence
    start: int
    ids: Array
    mask: Array
    drafted: int = 0
    """How many of the last ids are guesses. With any, the sequence keeps only what it `accept`s."""


class _Frame(NamedTuple):
    """The plan's values for one state, and its segments with the state and the weights put in."""

    values: list[Any]
    segments: dict[int, Callable[..., Run]]
    address: int


class Runner:
    """It serves one thread at a time."""

    def __init__(
        self, plan: StepPlan, tensors: Mapping[str, Tensor], owner: Any, *models: nn.Module
    ) -> None:
        self.owner = owner
        self._weights, self._sample = plan.weights(tensors, *models), next(iter(tensors.values()))
        self._follow(plan)

    def _follow(self, plan: StepPlan) -> None:
        self.plan = plan
        self._frames: weakref.WeakKeyDictionary[State, _Frame] = weakref.WeakKeyDictionary()
        self._slides = any(plan.windows)
        self._fixed = range(_CHANGING, len(plan.program.inputs))
        self._no_journal = torch.empty(0, 1, plan.journal, dtype=torch.float32, device="cpu")
        calls = tuple(map(self._without_fixed, plan.program.calls))
        self._is_long = False
        """Whether a text of the current step is past the model's context."""
        if plan.device.type != "cpu":
            is_long = functools.partial(getattr, weakref.proxy(self), "_is_long")
            calls = tuple(bounds.checked(call, is_long) for call in calls)
        self._program = dataclasses.replace(plan.program, calls=calls)

    def _without_fixed(self, call: OpCall) -> OpCall:
        if not isinstance(call.function, Segment):
            return call
        return call._replace(args=[ref for ref in call.args if ref.index not in self._fixed])

    def alike(self) -> Self:
        """A runner whose attention gives a token the same bits however a text is cut into steps.

        Otherwise that holds up to `MOST_CHECKED` tokens a step, and more take a quicker kernel.
        """

        def changed(call: OpCall) -> OpCall:
            if not isinstance(call.function, Segment):
                return call
            return call._replace(function=call.function.with_flag("attention", "alike"))

        runner, program = copy.copy(self), self.plan.program
        program = dataclasses.replace(program, calls=tuple(map(changed, program.calls)))
        runner._follow(dataclasses.replace(self.plan, program=program))
        return runner

    def new_sequence(self, rows: int) -> Sequence:
        empty = np.empty((rows, 0), np.int64)
        return Sequence(empty, empty, State.empty(self.plan.form, rows), self.owner)

    def adopt(
        self, cache: Any, ids: Array, mask: Array, model: Any = None, given: Iterable[Tensor] = ()
    ) -> Sequence:
        """A sequence with a copy of the state that `model` has, after `ids`, in its own cache."""
        state = adopted(self.plan.form, cache, model, *ids.shape)
        state.given.extend(given)
        sequence = Sequence(ids, mask, state, self.owner, floor=ids.shape[1])
        sequence.snapshot()
        return sequence

    def step(self, feeds: list[Feed]) -> list[Tensor]:
        """For each feed, float32 logits of [rows, vocabulary]. After an error none has advanced.

        With a draft, each row is followed by one for each of its guesses.
        """
        began, logits = time.perf_counter(), self.read(feeds)
        if len(feeds) == 1:
            feeds[0].sequence.seconds, feeds[0].sequence.company = time.perf_counter() - began, 0
            return logits
        rows = sum(len(feed.ids) for feed in feeds)
        for feed in feeds:
            feed.sequence.seconds, feed.sequence.company = None, rows - len(feed.ids)
        return logits

    def read(self, feeds: list[Feed]) -> list[Tensor]:
        """A step that is neither timed nor compared with other ranks'."""
        if torch.is_autocast_enabled(kind := self.plan.device.type):
            with torch.autocast(kind, enabled=False):  # The plan holds every cast that it needs.
                return self.read(feeds)
        with self.naming_lack_of_memory():
            for feed in feeds:
                self._make_room(feed)
            logits = self._run_feeds(feeds)
        if any(map(self._overflowed, feeds, logits)):
            raise CacheOverflowError
        for sequence, _, ids, mask, drafted in feeds:
            sequence.owed, sequence.spoiled = None, False
            if not drafted:
                sequence.ids, sequence.mask = ids, mask
        return logits

    def naming_lack_of_memory(self) -> contextlib.AbstractContextManager[None]:
        if self.plan.device.type == "cpu":
            return contextlib.nullcontext()
        advice = "Use fewer or shorter texts, kv_dtype='int8', or fewer bits for the weights."
        return gpu.naming_lack_of_memory(self.plan.device, "this step and its state", advice)

    def _run_feeds(self, feeds: list[Feed]) -> list[Tensor]:
        frames = list(map(self._frame, feeds))
        if not self._sample.is_cpu:
            self._is_long = any(x.ids.shape[1] > (self.plan.context or math.inf) for x in feeds)
        self._spoil(feeds)
        return self._run(frames) if frames else []

    def _spoil(self, feeds: list[Feed]) -> None:
        for feed in feeds if self.plan.carried else ():
            feed.sequence.spoiled = True

    def _overflowed(self, feed: Feed, logits: Tensor) -> bool:
        """A wrong guess must not widen the cache, so a draft is left to whoever checks it."""
        return not feed.drafted and feed.sequence.state.overflowed(feed.start, feed.ids.shape[1])

    def _make_room(self, feed: Feed) -> None:
        sequence, start, ids, _, drafted = feed
        if self.plan.limit is not None and ids.shape[1] > self.plan.limit:
            raise TooLongError(self.plan.limit, ids.shape[1])
        if self.plan.one_token and ids.shape[1] != start + 1:
            raise ValueError(f"this plan takes one token a step, because {self.plan.one_token}.")
        if sequence.spoiled or start != len(sequence):
            self._return_to(feed)
        sequence.reserve(ids.shape[1])
        if self._slides:
            sequence.slide(ids.shape[1] - drafted)

    def _frame(self, feed: Feed) -> _Frame:
        sequence, start, ids, mask, drafted = feed
        # A frame holds addresses, and `model.share_memory()` moves every tensor.
        frame, address = self._frames.get(sequence.state), address_of(self._sample)
        if frame is None or frame.address != address:
            frame = self._frames[sequence.state] = self._bind(sequence.state, address)
        text = ids[:, start:], _positions(mask, start), mask
        *tokens, whole = map(torch.from_numpy, map(np.ascontiguousarray, text))
        if not self._sample.is_cpu:
            *tokens, whole = (x.to(self.plan.device) for x in (*tokens, whole))
        first = sequence.state.recent.first
        recent = whole[:, first:] if first else whole
        frame.values[:TEXT_INPUTS] = *tokens, whole, recent, _KEPT[drafted]
        if self.plan.journal:
            frame.values[TEXT_INPUTS:_CHANGING] = self._journals(feed)
        return frame

    def _journals(self, feed: Feed) -> tuple[Tensor, Tensor]:
        sequence, start, ids, _, drafted = feed
        form = len(ids) if drafted else 0, ids.shape[1] - start, self.plan.journal
        journal, owed = np.empty(form, np.float32), self._no_journal
        sequence.journal = journal if drafted else None
        if sequence.owed is not None:
            owed = torch.from_numpy(np.ascontiguousarray(sequence.owed))
        return owed, torch.from_numpy(journal)

    def _return_to(self, feed: Feed) -> None:
        """Reads again what lies between the last snapshot and the feed's start."""
        sequence, start, ids, mask, _ = feed
        sequence.rewind(start)
        if len(sequence) < sequence.floor:
            raise ValueError(f"this sequence cannot go back before position {sequence.floor}.")
        while (at := len(sequence)) < start:
            stop = min(at + self.plan.chunk(len(ids)), start)
            Runner.step(self, [Feed(sequence, at, ids[:, :stop], mask[:, :stop])])

    def _bind(self, state: State, address: int) -> _Frame:
        values: list[Any] = [None] * _CHANGING + state.tensors + self._weights
        segments = {
            at: function.partial(
                {i: values[ref.index] for i, ref in enumerate(args) if ref.index in self._fixed}
            )
            for at, (function, args, _) in enumerate(self.plan.program.calls)
            if isinstance(function, Segment)
        }
        return _Frame(values + [None] * len(self._program.calls), segments, address)

    def _run(self, frames: list[_Frame]) -> list[Tensor]:
        program = self._program
        for at, (args, kwargs) in enumerate(program.readers):
            function, index = program.calls[at].function, len(program.inputs) + at
            if isinstance(function, Segment):
                results = function.run([each.segments[at](*args(each.values)) for each in frames])
            else:
                results = [function(*args(each.values), **kwargs(each.values)) for each in frames]
            for frame, result in zip(frames, results, strict=True):
                frame.values[index] = result
                for spent in program.dead[at]:
                    frame.values[spent] = None
        logits = [frame.values[program.result.index] for frame in frames]
        for frame in frames:  # It lives as long as its state, which may be kept for long.
            frame.values[program.result.index] = None
        return logits


def _positions(mask: Array, start: int) -> Any:
    """Of the tokens from `start` on. The mask is 1, or 0 for padding, whose position is 0."""
    if start == mask.shape[1] - 1:  # With cold caches, each of NumPy's functions takes 20 us.
        return [[row[-1] and row.tobytes().count(1) - 1] for row in mask]
    return (mask.cumsum(1)[:, start:] - 1) * mask[:, start:]
