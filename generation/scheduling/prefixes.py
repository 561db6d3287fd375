"""Keeps the state of finished texts, and finds the one that saves a new prompt the most reading."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from fxlathe.generation.loop import REWRITTEN
from fxlathe.generation.runner import Runner
from fxlathe.generation.scheduling.apart import Conversation
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.scheduling.job import Job
from fxlathe.generation.scheduling.reading import Text, grain_of, top_count
from fxlathe.generation.sequence import Array, KVCache, shared_length

_MOST_KEPT = 256  # Each is compared with every new prompt.


class Match(NamedTuple):
    text: Text | None
    start: int
    """Where reading can go on from `text`."""
    parting: int
    """The most that the prompt shares with any text, whether or not its state can go back there."""


class Prefixes:
    def __init__(self, runner: Runner | None, footprint: Footprint) -> None:
        self._runner, self._footprint = runner, footprint
        self._kept: dict[Text | Conversation, int] = {}
        """With their bytes, and the least recently used first."""

    @property
    def nbytes(self) -> int:
        return sum(self._kept.values())

    def size(self, held: Text | Conversation) -> int:
        if isinstance(held, Conversation):
            return held.nbytes
        return self._footprint(held.sequence.state.whole.capacity)

    def keep(self, held: Text | Conversation) -> None:
        if isinstance(held, Conversation) or (len(held.sequence) and held.reusable):
            self._kept[held] = self.size(held)
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]

    def shrink(self, nbytes: int) -> None:
        while self._kept and self.nbytes > nbytes:
            del self._kept[next(iter(self._kept))]

    def usable(self, job: Job, ids: Array, text: Text, its_ids: Array) -> int:
        """How much of `ids` need not be read, once `text` holds `its_ids`. The last always is."""
        assert self._runner is not None and job.request is not None
        shared, grain = shared_length(ids, its_ids), grain_of(self._runner.plan)
        if job.scores_prompt:  # A position's logits score the token after it.
            same = grain == 1 and text.top == top_count(job)
            shared = max(min(shared, text.prompt) - 1, 0) if same else 0
        prompt = job.request.prompt.shape[1]
        shared = min(shared, text.reusable, (ids.shape[1] if grain == 1 else prompt) - 1)
        return int(shared - shared % grain)

    def best(self, job: Job, ids: Array, running: Iterable[Text]) -> Match:
        found, start, parting = None, 0, 0
        for text in (*reversed(self._kept), *running):
            if isinstance(text, Text):
                shared = self.usable(job, ids, text, text.sequence.ids)
                parting = max(parting, shared)
                if shared > start and (nearest := text.sequence.nearest(shared)) > start:
                    found, start = text, nearest
        return Match(found, start, parting)

    def resume(self, job: Job, match: Match, capacity: int, room: int) -> Text:
        """A text with room for `capacity` positions. All that is kept has to fit in `room` too."""
        assert self._runner is not None and job.request is not None
        source, start, size = match.text, match.start, self._footprint(capacity)
        held = self._kept.pop(source, None) if source else None
        # A conversation that goes on has no more use for its last state.
        goes_on = source and start >= max(source.prompt - REWRITTEN, len(source.sequence) // 2)
        if source and held is not None and (goes_on or held + size > room):
            sequence = source.sequence.cut_back(start)
            if not job.request.ids.shape[1] <= sequence.state.whole.capacity <= capacity:
                self.shrink(room - size - held)
                sequence.resize(capacity)
            self.shrink(room - size)
        else:
            if source and held is not None:
                self._kept[source] = held
            self.shrink(room - size)
            origin = source.sequence if source else self._runner.new_sequence(1)
            sequence = origin.branch(start, capacity)
        prompt = job.request.prompt.shape[1]
        scores = source.scores[:start] if source and job.scores_prompt else []
        return Text(sequence, prompt, self._reusable(job, prompt), scores, top_count(job))

    def _reusable(self, job: Job, prompt: int) -> int:
        assert self._runner is not None
        if grain_of(self._runner.plan) == 1:
            return sys.maxsize
        # torch's attention rounds by how much a window holds, which depends on when it last slid.
        plan = self._runner.plan
        return 0 if job.scores_prompt or (any(plan.windows) and not plan.ranks) else prompt

    def conversation(self, prompt: list[int]) -> KVCache:
        """Takes the cache of the turn before, if `prompt` adds a turn to one."""
        for held in reversed(self._kept):
            if isinstance(held, Conversation) and 0 < len(held.prompt) < len(prompt):
                end = max(len(held.prompt) - REWRITTEN, 1)
                if held.prompt[:end] == prompt[:end]:
                    del self._kept[held]
                    return held.cache
        return KVCache()
