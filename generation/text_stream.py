"""`fxlathe.stream_text`: `stream`, as text."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.backends.dynamo.capture import checked_root
from fxlathe.generation.entry import stream
from fxlathe.generation.inputs import generation_config
from fxlathe.generation.settings import LOGPROBS, OUTPUTS, Settings, all_given

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD = 128  # Tokens that make no text. All are decoded again for each further one.
_BEFORE = 16


def stream_text(
    model: nn.Module, tokenizer: Any, prompt: Any, max_new_tokens: int | None = None, **rest: Any
) -> Iterator[str]:
    """Yields the text that follows one prompt, in pieces of whole characters.

    `prompt` is a string, or what `stream` takes, as are the other arguments. The text leaves out
    special tokens, and also ends at the tokenizer's end token unless `eos_token_id` is given.
    """
    inputs = tokenizer(prompt, return_tensors="pt") if isinstance(prompt, str) else prompt
    root: Any = checked_root(model, "stream_text")
    if rest.get("eos_token_id") is None:
        config = all_given(generation_config(root), rest)
        # Only if it adds one: a generate such as BLIP's passes its own, and takes no second.
        if (ends := end_tokens(config, tokenizer)) != _stops(config):
            rest["eos_token_id"] = ends
    for name in (*OUTPUTS, *LOGPROBS):
        if rest.get(name):
            raise ValueError(f"stream_text yields only text. For {name}, use stream.")
    rest["return_dict_in_generate"] = False
    tokens = stream(model, inputs, max_new_tokens, tokenizer=tokenizer, **rest)
    ids = torch.as_tensor(inputs.get("input_ids", []) if isinstance(inputs, Mapping) else inputs)
    if ids.dim() > 1 and len(ids) > 1:
        raise ValueError(f"stream_text takes one prompt, not {len(ids)}. For a batch, use stream.")
    follows = not root.config.is_encoder_decoder
    return pieces_of_text(tokenizer, map(_only, tokens), ids.flatten().tolist() if follows else [])


def _only(tokens: Tensor) -> int:
    if len(tokens) > 1:
        raise ValueError(f"stream_text yields one text, not {len(tokens)}. For more, use stream.")
    return int(tokens)


def _stops(config: Mapping[str, Any]) -> list[int]:
    return Settings.of({"eos_token_id": config.get("eos_token_id")}, {}).stops


def end_tokens(config: Mapping[str, Any], tokenizer: Any) -> list[int]:
    """A generation config's, and the tokenizer's, which a tuned model's config often lacks."""
    ends = dict.fromkeys([*_stops(config), tokenizer.eos_token_id])
    return [each for each in ends if each is not None]


class Detokenizer:
    """The text that each token adds to that of `before`, in whole characters.

    A tokenizer drops the space that starts a text, so each piece is decoded after the last one.
    The `DecodeStream` of tokenizers does the same, but not for tokenizers that are written in
    Python, and it never gives up the text in front of a last, incomplete character.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int], special: bool = False) -> None:
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        self._last, self._new, self._held = list(before[-_BEFORE:]), list[int](), ""
        # Half a character would spoil the whole run of byte tokens that it is in.
        while len(before) > _BEFORE and self._decode(self._last).startswith(_INCOMPLETE):
            del self._last[0]
        self._known = len(self._decode(self._last))

    def add(self, token: int) -> str:
        self._new.append(token)
        piece: str = self._decode(self._last + self._new)[self._known :]
        if (not piece or piece.endswith(_INCOMPLETE)) and len(self._new) < _MOST_HELD:
            self._held = piece
            return ""
        self._last, self._new, self._held = self._new, [], ""
        self._known = len(self._decode(self._last))
        return piece

    def rest(self) -> str:
        return self._held.rstrip(_INCOMPLETE)


def pieces_of_text(tokenizer: Any, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
    text = Detokenizer(tokenizer, before)
    yield from filter(None, map(text.add, tokens))
    if rest := text.rest():
        yield rest
