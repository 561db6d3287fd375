"""Chooses each step's draft: where its tokens come from, and how many are worth checking.

All is reckoned in plain steps. A drafted token saves what a token has cost of late, if it and all
before it are right. It costs its part of the step, and the smaller model's step if that is asked.
"""

import dataclasses
import math
import time
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fxlathe.generation.sequence import Array
from fxlathe.generation.speculation.costs import Costs, Timing
from fxlathe.generation.speculation.lookup import Lead, Lookup
from fxlathe.generation.speculation.opinions import Guess, Opinion, Opinions
from fxlathe.generation.speculation.spelling import Respelt

if TYPE_CHECKING:
    from fxlathe.generation.speculation.assistant import Assistant

_MEMORY = 0.9
"""How much of the recent cost of a token each step keeps."""
_ONWARD = 0.2
"""The further tokens that a right guess is counted to bring within reach."""
_HOPELESS = 0.1
_QUICK_STEP, _LONGEST_REST, _UNPROMISING = 0.015, 4, 0.25
"""A look at the text takes 1% of a step of so many seconds, mostly in cache misses. With quicker
steps, a text in which few guesses are right is looked at only every few."""
_TRIAL, _BETWEEN_TRIALS = 5, 800
"""A model that does not pay is now and then asked for a few tokens, in case it has begun to. It
first rests for as long as so many of its own steps take, so that trials cost about 1%."""


@dataclasses.dataclass
class Tally:
    drafted: int = 0
    accepted: int = 0


class Sources(NamedTuple):
    lookups: float
    """The most tokens of a draft to take from the text alone."""
    questions: float
    """The most to ask the assistant for."""
    assistant: "Assistant | None"
    words: Sequence[list[Respelt]] = ()
    """Of each row's prompt, if there is a tokenizer."""


class Drafting:
    def __init__(self, costs: Costs, sources: Sources, finished: Container[int], tally: Tally):
        self.attended = sources.assistant is not None
        self._costs, self._sources, self._finished, self._tally = costs, sources, finished, tally
        self._lookups: dict[int, Lookup] = {}
        """For each row that has not finished."""
        self._opinions = Opinions(bool(sources.assistant and sources.assistant.samples))
        self._guessed: list[tuple[list[int], dict[int, Opinion]]] = []
        """The last draft by columns, with those that were not checked."""
        self._last: Timing | None = None
        self._spent = self._gained = 1.0
        self._read = self._resting = 0
        self._asked, self._asking = 0, list[float]()
        """The seconds of the assistant's steps, until a step of the model gives them a unit."""

    def draft(self, ids: Array, mask: Array, most: int) -> Array | None:
        if self._resting:
            return None
        self._follow(ids, mask)
        costs, worth = self._costs.checking, min(self._spent / self._gained, 1)
        leads = {row: lookup.lead for row, lookup in self._lookups.items()}
        lookups, questions = self._sources[:2]
        reach, saved, best, length = 1.0, 0.0, 0.0, 0
        for at in range(min(most, len(costs) - 1)):
            chance = math.prod(x.chance for x in leads.values()) if lookups else 0.0
            column, opinions = [0] * len(ids), {}
            if questions and self._pays(leads, chance, reach * worth, costs[at + 1] - costs[at]):
                questions, opinions = questions - 1, self._ask(ids, mask, leads)
            guesses: Mapping[int, Guess | Lead] = leads
            if opinions:
                guesses = {row: self._opinions.best(each) for row, each in opinions.items()}
                chance = math.prod(each.chance for each in guesses.values())
            elif reach * chance < _HOPELESS:
                break
            else:
                lookups -= 1
            for row, guess in guesses.items():
                column[row] = guess.token
                leads[row] = self._lookups[row].suppose(leads[row], guess.token)
            self._guessed.append((column, opinions))
            reach *= chance
            saved += reach * worth
            if (net := saved + 1 - costs[at + 1]) > best:
                best, length = net, at + 1
        if self._last and self._last.drafted == length and not self._costs.knows(length):
            length //= 2  # Equal steps tell nothing about their cost.
        return self._columns(length) if length else None

    def note(self, drafted: int, accepted: int, seconds: float | None) -> None:
        step = Timing(drafted, seconds) if seconds else None
        if self._resting and not (self._last and self._last.drafted):
            self._resting, self._last = self._resting - 1, step
            return
        if seconds and not (accepted or self.attended or self._resting) and self._is_unpromising():
            self._resting = min(int(_QUICK_STEP / seconds), _LONGEST_REST)
        self._tally.drafted += drafted
        self._tally.accepted += accepted
        cost = self._costs.checking[drafted]
        self._spent = _MEMORY * self._spent + cost + self._asked * self._costs.assistant
        self._gained = _MEMORY * self._gained + 1 + accepted
        self._costs.since_asked = 0 if self._asked else self._costs.since_asked + 1
        if step:
            self._costs.note(self._last, step)
            for asking in self._asking:
                self._costs.note_assistant(asking * cost / step.seconds)
        self._last, self._asked, self._asking = step, 0, []

    def _is_unpromising(self) -> bool:
        return any(each.lead.record < _UNPROMISING for each in self._lookups.values())

    def _follow(self, ids: Array, mask: Array) -> None:
        """Reads the new tokens, and learns from them which guesses were right."""
        if not self._read:
            for row in range(len(ids)):
                words = self._sources.words[row] if self._sources.words else ()
                self._lookups[row] = Lookup(ids[row, mask[row] > 0].tolist(), words)
            self._read = ids.shape[1]
        new, self._read = ids[:, self._read :].tolist(), ids.shape[1]
        self._lookups = {row: x for row, x in self._lookups.items() if row not in self._finished}
        for row, lookup in self._lookups.items():
            lookup.read(new[row])
            for actual, (column, opinions) in zip(new[row], self._guessed, strict=False):
                if opinions:
                    self._opinions.learn(opinions[row], actual)
                if column[row] != actual:
                    break
        self._guessed = []

    def _pays(self, leads: dict[int, Lead], chance: float, worth: float, checking: float) -> bool:
        """Whether asking beats both the text's own guess, with its `chance`, and no guess."""
        if self._sources.assistant is None:
            return False
        cost = self._costs.assistant
        has_rested = self._costs.since_asked > cost * _BETWEEN_TRIALS
        if has_rested and self._asked < _TRIAL and chance < 0.5:
            return True
        expected = math.prod(map(self._opinions.expected, leads.values()))
        worth *= 1 + _ONWARD
        return expected * worth - cost > max(chance * worth, checking)

    def _ask(self, ids: Array, mask: Array, leads: dict[int, Lead]) -> dict[int, Opinion]:
        assistant, settled, start = self._sources.assistant, ids.shape[1], time.perf_counter()
        assert assistant is not None
        if self._guessed:
            guessed = self._columns(len(self._guessed))
            ids = np.concatenate([ids, guessed], 1)
            mask = np.concatenate([mask, np.ones_like(guessed)], 1)
        if (answer := assistant.guess(ids, mask, settled)) is None:
            self._sources = self._sources._replace(assistant=None)
            return {}
        tokens, sureness = answer
        self._asked += 1
        if assistant.was_read <= 2:
            self._asking.append(time.perf_counter() - start)
        return {row: self._opinions.of(tokens[row], sureness[row], x) for row, x in leads.items()}

    def _columns(self, count: int) -> Array:
        return np.array([column for column, _ in self._guessed[:count]], np.int64).T
