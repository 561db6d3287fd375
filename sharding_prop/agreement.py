"""Keeps ranks in step: they compare what has to be equal, and hear what the first one decides."""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.sharding_prop.collectives import DIRECT, all_reduce
from fxlathe.sharding_prop.groups import GROUPS, NOTE, out_of_step, position
from fxlathe.sharding_prop.placements import ShardingError

_WORD = 8
_MOST_FACTS = 7
_DIFFERS = bytes(_WORD)
_COMPARING, _ANNOUNCING = b"compare ", b"announce"
_ROUGHLY_ULPS = 8
_WITHOUT_LIMIT = datetime.timedelta(days=365)
_reduce = DIRECT[all_reduce]


def disagreement(what: str) -> ShardingError:
    return ShardingError(
        f"the ranks disagree on {what}. Every rank has to make the same calls, with the "
        "same model, options and inputs, and the same version of fxlathe."
    )


def _words(group: str, purpose: bytes, words: list[bytes], limit: Any = None) -> list[list[bytes]]:
    """Each rank's words. All messages are as long, so a rank that is elsewhere can be told."""
    message = bytearray(NOTE + b"".join((purpose, *words)).ljust(_WORD * (1 + _MOST_FACTS), b"\0"))
    mine = torch.frombuffer(message, dtype=torch.uint8)
    swapped = GROUPS[group].swap(mine, limit=limit, is_note=True)
    messages = [each.numpy().tobytes()[len(NOTE) :] for each in swapped]
    if not all(each.startswith(purpose) for each in messages):
        raise out_of_step()
    starts = range(_WORD, _WORD * (1 + len(words)), _WORD)
    return [[each[start : start + _WORD] for start in starts] for each in messages]


def differing(groups: Sequence[str], facts: Mapping[str, object]) -> list[str]:
    """The names of the facts that are not equal on all ranks. Every rank gets the same answer."""
    assert len(facts) <= _MOST_FACTS
    texts = (fact if type(fact) is bytes else repr(fact).encode() for fact in facts.values())
    words = [hashlib.sha256(text).digest()[:_WORD] for text in texts]
    for group in groups:
        by_fact = zip(*_words(group, _COMPARING, words), strict=True)
        words = [each[0] if len(set(each)) == 1 else _DIFFERS for each in by_fact]
    return [name for name, word in zip(facts, words, strict=True) if word == _DIFFERS]


def agree(groups: Sequence[str], facts: Mapping[str, object]) -> None:
    """Raises on every rank unless all have the same `facts`."""
    if names := differing(groups, facts):
        raise disagreement(names[0])


def nearly_equal(groups: Sequence[str], x: Tensor, tolerance: float) -> bool:
    """Whether every element of a float tensor of one shape differs between ranks by rounding only.

    That is measured against its own magnitude plus the median one. Every rank gets the same answer.
    """
    tolerance = max(tolerance, _ROUGHLY_ULPS * torch.finfo(x.dtype).eps)
    x = x.detach().resolve_conj().cpu()
    values = (torch.view_as_real(x) if x.is_complex() else x).flatten().double()
    finite = values.nan_to_num(0, 0, 0)
    kinds = (values.isposinf().double() + 2 * values.isneginf()) + 3 * values.isnan()
    extremes = torch.stack((finite, kinds, -finite, -kinds))
    for group in groups:
        extremes = _reduce(extremes, "max", group)
    spread, other_kinds = extremes[:2] + extremes[2:]
    magnitude = torch.maximum(extremes[0], extremes[2])
    typical = magnitude[magnitude > 0].median().nan_to_num(0)
    return not (other_kinds.any() or (spread > tolerance * magnitude + tolerance * typical).any())


def announce(groups: Sequence[str], message: bytes, *, patient: bool = False) -> bytes:
    """The first rank's message. If `patient`, the others wait for as long as that rank lives."""
    message = b"" if any(map(position, groups)) else message
    length = len(message).to_bytes(_WORD)
    for group in groups:
        [length] = max(_words(group, _ANNOUNCING, [length], _WITHOUT_LIMIT if patient else None))
    given = list(message or bytes(int.from_bytes(length)))
    body = torch.tensor(given, dtype=torch.uint8, device="cpu")
    for group in groups:
        body = _reduce(body, "max", group)
    return bytes(body.tolist())
