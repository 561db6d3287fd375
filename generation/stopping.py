"""When each row of a request ends."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.generation.processors import limit_of, stock_name
from fxlathe.generation.sampling import Part, parts_of
from fxlathe.generation.sequence import Array
from fxlathe.generation.settings import Settings

Scores = tuple[Tensor, ...] | None
_Criterion = Callable[[Array, Scores], Sequence[bool]]
_BYTES = 4
"""The most tokens that one character takes."""


class Ending:
    def __init__(self, settings: Settings, mask: Tensor) -> None:
        self.finished = set[int]()
        self.most = 0
        """The most new tokens that any row may have."""
        self._by_prompt = bool(settings.per_prompt)
        self._stops: list[set[int]] = []
        self._criteria: list[tuple[Part, _Criterion]] = []
        self._device = mask.device
        for part in parts_of(settings, mask):
            self._add(part, mask.shape[1] - part.start)
        whole = Part(settings, slice(0, len(mask)), 0)
        for function in settings.stopping_criteria if settings.per_prompt else ():
            self._criteria.append((whole, functools.partial(self._ask, function)))
        self.is_padded = any(self._stops) or self._by_prompt
        """As in transformers, with no end token a finished row goes on until all have finished."""

    def _add(self, part: Part, width: int) -> None:
        settings, criteria = part.settings, list[_Criterion]()
        # As in transformers, a call's criterion takes the place of a setting's of the same class.
        own = {stock_name(function): function for function in settings.stopping_criteria[::-1]}
        stops, limit = settings.stops, limit_of(settings, width)
        if by_length := own.get("MaxLengthCriteria"):
            limit = max(by_length.max_length - width, 1)
        if by_token := own.get("EosTokenCriteria"):
            stops = by_token.eos_token_id.flatten().tolist()
        if settings.max_time is not None and "MaxTimeCriteria" not in own:
            end = time.monotonic() + settings.max_time
            criteria.append(lambda ids, _: [time.monotonic() > end] * len(ids))
        if settings.stop_strings and "StopStringCriteria" not in own:
            criteria.append(stop_strings(settings.stop_strings, settings.tokenizer))
        for function in settings.stopping_criteria:
            if function is not by_length and function is not by_token:
                criteria.append(functools.partial(self._ask, function))
        if self._by_prompt:
            criteria.append(lambda ids, _: [ids.shape[1] >= width + limit] * len(ids))
        rows = range(part.rows.start, part.rows.stop)
        self.finished.update(() if limit else rows)
        self.most = max(self.most, limit)
        self._stops += [set(stops)] * len(rows)
        self._criteria += [(part, criterion) for criterion in criteria]

    def _ask(self, function: Any, ids: Array, scores: Scores) -> list[bool]:
        answer = function(torch.from_numpy(ids).to(self._device), scores)
        try:
            ends: list[bool] = torch.as_tensor(answer).bool().expand(len(ids)).tolist()
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"stopping_criteria must return a bool, or one for each row, not {answer!r}."
            ) from error
        return ends

    def note(self, ids: Array, tokens: list[int], scores: Scores) -> None:
        """`tokens` are the last column of `ids`."""
        ended: list[int] = []
        for part, criterion in self._criteria:
            rows = range(part.rows.start, part.rows.stop)
            if not self.finished.issuperset(rows):
                is_all = not scores or len(rows) == len(ids)
                own = scores if is_all else tuple(each[part.rows] for each in scores or ())
                ended += itertools.compress(rows, criterion(ids[part.text], own))
        for row, token in enumerate(tokens):
            if token in self._stops[row]:
                ended.append(row)
        self.finished.update(ended)


def stop_strings(strings: Sequence[str], tokenizer: Any) -> _Criterion:
    """Whether the last token completes one of the strings, as `StopStringCriteria` tells.

    That takes about a second to go through the vocabulary for each new set of strings.
    """
    if tokenizer is None:
        raise ValueError("stop_strings needs the model's tokenizer. Pass tokenizer=tokenizer.")
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    reach = max(len(string.encode()) for string in strings) + 2 * _BYTES

    def ends(tail: list[int]) -> bool:
        # Half a character can spoil the whole run of byte tokens that it is in.
        for skipped in range(_BYTES):
            text: str = decode(tail[skipped:])
            if len(tail) < reach or not text.startswith("\N{REPLACEMENT CHARACTER}"):
                break
        if not any(string in text for string in strings):
            return False
        earlier = (decode(tail[skipped:-back]) for back in range(1, _BYTES + 1))
        old = max(len(os.path.commonprefix([text, each])) for each in earlier)  # noqa: RUF071
        return any(string in text[max(old - len(string) + 1, 0) :] for string in strings)

    return lambda ids, _: list(map(ends, ids[:, -reach:].clip(0).tolist()))
