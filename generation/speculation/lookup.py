"""Guesses that a text goes on as it did where its last tokens came before."""

import math
from typing import NamedTuple

from fxlathe.generation.speculation.odds import Odds, Signs

_ORDERS = (1, 2, 4)
_TRIED = 4


class Lead(NamedTuple):
    """Where the text may be copying from, and so its next token."""

    sources: dict[int, float]
    token: int
    signs: Signs
    chance: float


class Lookup:
    def __init__(self, prompt: list[int]) -> None:
        self.text: list[int] = []
        self._latest: dict[tuple[int, ...], int] = {}
        self._earlier: dict[int, list[int]] = {order: [] for order in _ORDERS}
        self._odds = Odds((-3.0, 1.3, 1.5), (0.1, 0.01, 0.0))
        for token in prompt:
            self._index()
            self.text.append(token)
        self.lead = self._lead({})

    def _index(self) -> None:
        end = len(self.text)
        for order, earlier in self._earlier.items():
            earlier.append(self._latest.get(key := tuple(self.text[-order:]), 0))
            self._latest[key] = end

    def read(self, token: int) -> None:
        if self.lead.signs:
            self._odds.learn(self.lead.signs, token == self.lead.token)
        self._index()
        self.lead = self.suppose(self.lead, token)

    def suppose(self, lead: Lead, token: int) -> Lead:
        text = self.text
        text.append(token)
        return self._lead({at + 1: n + 1 for at, n in lead.sources.items() if text[at] == token})

    def take_back(self) -> None:
        del self.text[len(self._earlier[1]) :]

    def _lead(self, sources: dict[int, float]) -> Lead:
        text = self.text
        for order in reversed(_ORDERS):
            at = self._latest.get(tuple(text[-order:]), 0)
            for _ in range(_TRIED):
                if not at:
                    break
                sources.setdefault(at, order)
                at = self._earlier[order][at]
        if not sources:
            return Lead(sources, 0, (), 0.0)
        sources = dict(sorted(sources.items(), key=lambda x: -x[1])[:12])
        votes: dict[int, float] = {}
        for at, length in sources.items():
            votes[text[at]] = votes.get(text[at], 0) + length**2
        token = max(votes, key=votes.__getitem__)
        signs = 1.0, math.log(max(sources.values())), votes[token] / sum(votes.values())
        return Lead(sources, token, signs, self._odds.chance(signs))
