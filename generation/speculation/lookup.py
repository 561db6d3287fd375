"""Guesses that a text goes on as it did where its last tokens came before.

A few earlier places compete as the source that the text is copying. A place gains with each token
that it foretells. One that fails waits, and is taken up again if the text returns to what lies just
past it, as after an edit, or after a field's value in a list of records. New places come from an
index of the latest n-grams, so a token takes the same time however long the text is.
"""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

from fxlathe.generation.speculation.odds import Odds, Signs
from fxlathe.generation.speculation.spelling import Respelt

# The numbers are fitted to a small chat model's edits, extractions and free answers.
_ORDERS = (3, 2, 1)
_TRIED, _KEPT, _WAITING = 2, 6, 3
_FIRST, _MOST = 1.0, 8.0
"""A place's score is about the length of its match, up to a limit."""
_FAILED, _WAITED, _SKIPPED, _AHEAD = 0.5, 0.95, 0.05, 24
"""What a score keeps on a failure and for each token of waiting, and loses for each one skipped."""
_QUOTED, _FOLLOWING = 1.5, 4
"""The score of a respelt word's place, and how many of the tokens after the word come with it."""
_VOTE = 1.0
_WEIGHTS, _RATES = (-6.1, 1.1, 5.1, 1.2), (0.1, 0.02, 0.0, 0.0)
_RECORD = 0.05

Places = dict[int, float]
"""By the position of the token that each foretells, its score."""


class Lead(NamedTuple):
    """What is known at one position, and the guess for it."""

    places: Places
    waiting: Places
    record: float
    """The share of the recent guesses that were right."""
    token: int = -1
    signs: Signs = ()
    chance: float = 0.0


class Lookup:
    def __init__(self, prompt: list[int], words: Iterable[Respelt] = ()) -> None:
        self._text, self._odds = list[int](), Odds(_WEIGHTS, _RATES)
        self._words: dict[int, list[int]] = {}
        """By its first token, the places in each respelt word. They lie before the real text."""
        for tokens, end in words:
            self._words.setdefault(tokens[0], []).append(len(self._text) + 1)
            self._text += (*tokens, *prompt[end : end + _FOLLOWING])
        self._start, self._last_word = len(self._text), 0
        self._latest: dict[tuple[int, ...], int] = {}
        """Where each n-gram last ended."""
        self._earlier: dict[int, list[int]] = {n: [0] * self._start for n in _ORDERS}
        """For each such end, the one before it, or 0."""
        for token in prompt[:-1]:
            self._index()
            self._text.append(token)
        self.lead = Lead({}, {}, 0.0)
        self._index()
        self.lead = self.suppose(self.lead, prompt[-1])

    def read(self, tokens: list[int]) -> None:
        """Adds to the text, and drops what was supposed."""
        del self._text[len(self._earlier[1]) :]
        for token in tokens:
            if self.lead.signs:
                self._odds.learn(self.lead.signs, token == self.lead.token)
            for at in self.lead.places:
                if at < self._start and self._text[at] == token == self.lead.token:
                    self._last_word = at
            self._index()
            self.lead = self.suppose(self.lead, token)

    def suppose(self, lead: Lead, token: int) -> Lead:
        """What follows if `token` comes at the position of `lead`, which is the text's end."""
        text, places = self._text, Places()
        text.append(token)
        waiting = {at: score * _WAITED for at, score in lead.waiting.items()}
        for at, score in lead.places.items():
            if text[at] == token:
                places[at + 1] = min(score + 1, _MOST)
            elif score * _FAILED > max(waiting.get(at, 0), _FIRST):
                waiting[at] = score * _FAILED
        waiting = _best(waiting, _WAITING)
        for at, score in waiting.items():
            if token in (ahead := text[at : min(at + _AHEAD, len(text) - 1)]):
                skipped = ahead.index(token)
                score = _FIRST + score / (1 + _SKIPPED * skipped)
                places[at + skipped + 1] = max(places.get(at + skipped + 1, 0), score)
        for order in _ORDERS:
            at = self._latest.get(tuple(text[-order:]), 0)
            for _ in range(_TRIED):
                if at:
                    places[at] = max(places.get(at, 0), order)
                    at = self._earlier[order][at]
        if words := self._words.get(token):  # Words tend to be quoted in order.
            at = words[bisect.bisect(words, self._last_word) % len(words)]
            places[at] = max(places.get(at, 0), _QUOTED)
        record = lead.record + _RECORD * ((token == lead.token) - lead.record)
        return self._voted(_best(places, _KEPT), waiting, record)

    def _voted(self, places: Places, waiting: Places, record: float) -> Lead:
        if not places:
            return Lead(places, waiting, record)
        votes: dict[int, float] = {}
        for at, score in places.items():
            votes[self._text[at]] = votes.get(self._text[at], 0) + math.exp(_VOTE * score)
        token = max(votes, key=votes.__getitem__)
        score = math.log(votes[token]) / _VOTE
        signs = 1.0, math.log(score), votes[token] / sum(votes.values()), record
        return Lead(places, waiting, record, token, signs, self._odds.chance(signs))

    def _index(self) -> None:
        """Of the n-grams that end here. A token is about to follow them."""
        for order, earlier in self._earlier.items():
            earlier.append(self._latest.get(gram := tuple(self._text[-order:]), 0))
            self._latest[gram] = len(self._text)


def _best(places: Places, count: int) -> Places:
    if len(places) <= count:
        return places
    return {at: places[at] for at in sorted(places, key=places.__getitem__, reverse=True)[:count]}
