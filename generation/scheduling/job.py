"""One text for the scheduler to write, and what its owner hears of it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fxlathe.generation.outputs import Choice
from fxlathe.generation.request import Request


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens in its place, with their log-probabilities."""


def tokens_of(chosen: Tensor | Choice) -> list[Token]:
    """One for each row."""
    if isinstance(chosen, Tensor) or chosen.logprobs is None:
        return list(map(Token, (chosen if isinstance(chosen, Tensor) else chosen.tokens).tolist()))
    ids, logprobs = chosen.tokens.tolist(), chosen.logprobs.tolist()
    if chosen.top_tokens is None or chosen.top_logprobs is None:
        return list(map(Token, ids, logprobs))
    tops = map(zip, chosen.top_tokens.tolist(), chosen.top_logprobs.tolist())
    return list(map(Token, ids, logprobs, map(tuple, tops)))


class Scored(NamedTuple):
    """The prompt's tokens after its first. It comes before any new token."""

    tokens: list[Token]


class Ended(NamedTuple):
    error: Exception | None = None


Event = Token | Scored | Ended


@dataclasses.dataclass(eq=False)
class Job:
    inputs: Mapping[str, Any]
    """The model's, for one prompt."""
    settings: Mapping[str, Any]
    """Those of `fxlathe.stream`, with `max_new_tokens`."""
    request: Request | None
    """None if only the model's own `generate` can start on these inputs."""
    hear: Callable[[Event], None]
    """It may be called on any thread, but never by two at once."""
    scores_prompt: bool = False
    group: Hashable = None
    """Groups take turns for places, as do the requests that each stand for many jobs."""
    is_scored: bool = False
    reused: int | None = None
    """Once it has started, how many of the prompt's tokens were not read again."""

    @property
    def prompt(self) -> list[int]:
        ids: list[int] = self.inputs["input_ids"][0].tolist() if "input_ids" in self.inputs else []
        return ids
