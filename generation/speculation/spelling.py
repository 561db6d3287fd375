"""A word has other tokens with no space before it, as when it is quoted or opens a line."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

_REMEMBERED = 1 << 15


class Respelt(NamedTuple):
    tokens: tuple[int, ...]
    end: int
    """The position after the word in its text."""


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = weakref.ref(tokenizer)
        # Some tokenizers add or drop a space at the start of a text, so a line break goes first.
        self._start = self._encode("\n")
        remembered = functools.lru_cache(_REMEMBERED)
        self._piece: Callable[[int], str] = remembered(self._decode)
        self._word: Callable[[str], tuple[int, ...]] = remembered(self._respell)

    def words(self, text: list[int]) -> list[Respelt]:
        """Those that follow a space, in order."""
        found, word = [], ""
        for at, piece in enumerate(itertools.chain(map(self._piece, text), [""])):
            if word and piece.isalpha():
                word += piece
                continue
            if word and (tokens := self._word(word)):
                found.append(Respelt(tokens, at))
            word = piece[1:] if piece[:1] == " " and piece[1:].isalpha() else ""
        return found

    def _respell(self, word: str) -> tuple[int, ...]:
        return tuple(self._encode("\n" + word)[len(self._start) :])

    def _encode(self, text: str) -> list[int]:
        tokenizer: Any = self._tokenizer()
        return list(tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, token: int) -> str:
        tokenizer: Any = self._tokenizer()
        text: str = tokenizer.decode([*self._start, token], clean_up_tokenization_spaces=False)
        return text.partition("\n")[2]


_spellers: weakref.WeakKeyDictionary[Any, Speller] = weakref.WeakKeyDictionary()


def respelt(tokenizer: Any, text: list[int]) -> list[Respelt]:
    try:
        if tokenizer not in _spellers:
            _spellers[tokenizer] = Speller(tokenizer)
        return _spellers[tokenizer].words(text)
    except Exception:  # A call's tokenizer need only decode its answer, and drafts do without.
        return []
