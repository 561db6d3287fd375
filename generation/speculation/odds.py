"""How likely a guess is to be right."""

import math
import operator
from collections.abc import Sequence

Signs = tuple[float, ...]
"""What speaks for a guess. The first is always 1."""


class Odds:
    """A logistic regression that starts from fitted weights, and learns from the text at hand."""

    def __init__(self, weights: Sequence[float], rates: Sequence[float]) -> None:
        self._weights, self._rates = weights, rates

    def chance(self, signs: Signs) -> float:
        return 0.5 + math.tanh(sum(map(operator.mul, self._weights, signs)) / 2) / 2

    def learn(self, signs: Signs, was_right: bool) -> None:
        error = was_right - self.chance(signs)
        each = zip(self._weights, self._rates, signs, strict=True)
        self._weights = [weight + rate * sign * error for weight, rate, sign in each]
