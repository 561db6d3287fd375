"""Weighs a smaller model's guess against the text's own."""

import math
from typing import NamedTuple

from fxlathe.generation.speculation.lookup import Lead
from fxlathe.generation.speculation.odds import Odds, Signs

# The numbers are fitted to a model of 135M that drafts for one of 1.7B.
_RATES = (0.08, 0.005, 0.005)
_USUAL, _FORGETTING = 0.6, 0.03
_DOUBT = 1.2
"""In log odds. Random numbers make a draw look surer than it is."""


class Guess(NamedTuple):
    token: int
    chance: float


class Opinion(NamedTuple):
    """The smaller model's, on one position of one row."""

    token: int
    lead: Lead
    signs: Signs


class Opinions:
    def __init__(self, samples: bool) -> None:
        self._doubt = _DOUBT * samples
        self._agreed = Odds((0.7, 0.8, 0.2), _RATES)
        self._model = Odds((-0.45, 0.85, -0.1), _RATES)
        self._lookup = Odds((-2.0, -0.4, 0.85), _RATES)
        self._mended = _USUAL
        """The share of the text's wrong guesses for which the model had the right one."""

    def expected(self, lead: Lead) -> float:
        """The chance that a guess would have, before the model is asked."""
        return lead.chance + (1 - lead.chance) * self._mended

    def of(self, token: int, sureness: float, lead: Lead) -> Opinion:
        return Opinion(token, lead, (1.0, _logit(sureness) - self._doubt, _logit(lead.chance)))

    def best(self, opinion: Opinion) -> Guess:
        token, lead, signs = opinion
        if token == lead.token:
            return Guess(token, self._agreed.chance(signs))
        ours, theirs = self._model.chance(signs), self._lookup.chance(signs)
        return Guess(lead.token, theirs) if lead.places and theirs > ours else Guess(token, ours)

    def learn(self, opinion: Opinion, actual: int) -> None:
        token, lead, signs = opinion
        if actual != lead.token:
            self._mended += _FORGETTING * ((actual == token) - self._mended)
        if token == lead.token:
            self._agreed.learn(signs, actual == token)
        else:
            self._model.learn(signs, actual == token)
            self._lookup.learn(signs, actual == lead.token)


def _logit(chance: float) -> float:
    return math.log((chance + 0.01) / (1.01 - chance))
