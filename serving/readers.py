"""Turns an answer's tokens into its text, its reasoning and its calls of tools."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from transformers.utils.chat_parsing import ResponseParser

from fxlathe.generation.text_stream import Detokenizer

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Call(NamedTuple):
    name: Any
    arguments: Any
    """As the model wrote them. Both are None if that could not be parsed."""


@dataclasses.dataclass
class Read:
    """What a token adds."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)


class Reader(Protocol):
    settled: int
    """How many tokens there were before the call that is being read."""
    reasoned: int

    def add(self, token: int) -> Read: ...

    def end(self, is_cut: bool) -> Read: ...


class PlainReader:
    settled = reasoned = 0

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self._text = Detokenizer(tokenizer, before)

    def add(self, token: int) -> Read:
        return Read(self._text.add(token))

    def end(self, is_cut: bool) -> Read:
        return Read(self._text.rest())


class _Trimmed:
    """Text without the blank lines before it and the white space after, which part the fields."""

    def __init__(self) -> None:
        self._held, self._has_begun = "", False

    def add(self, piece: str) -> str:
        text = self._held + piece
        kept = text.rstrip()
        self._held = text[len(kept) :]
        if kept and not self._has_begun:
            kept, self._has_begun = re.sub(r"\A\s*\n", "", kept), True
        return kept


class ParsedReader:
    """By a response template of transformers."""

    def __init__(
        self, tokenizer: Any, template: Mapping[str, Any], before: str | list[int], tools: Any
    ) -> None:
        self._parser = ResponseParser(dict(template), before, tools=tools, tokenizer=tokenizer)
        self._text, self._reasoning = _Trimmed(), _Trimmed()
        self._count = self.settled = self.reasoned = 0
        last = (self._parser.initial_events or [{"type": "region_close"}])[-1]
        self._field: str | None = None if last["type"] == "region_close" else last["field"]

    def add(self, token: int) -> Read:
        self._count += 1
        was_reasoning = self._field in REASONING_FIELDS
        try:
            read = self._read(self._parser.feed([token]))
        except Exception:  # Which one depends on the template, the text and the tools' schemas.
            return Read(calls=[Call(None, None)])
        self.reasoned += was_reasoning or self._field in REASONING_FIELDS
        return read

    def end(self, is_cut: bool) -> Read:
        if is_cut and self._field == "tool_calls":  # A part of a call may parse too.
            return Read()
        try:
            read = self._read(self._parser.finalize()[1])
        except Exception:
            return Read(calls=[Call(None, None)] if self._field == "tool_calls" else [])
        return dataclasses.replace(read, text=read.text.rstrip("\N{REPLACEMENT CHARACTER}"))

    def _read(self, events: list[dict[str, Any]]) -> Read:
        read = Read()
        for event in events:
            field, text = event["field"], event.get("text", "")
            self._field = None if event["type"] == "region_close" else field
            if field == "tool_calls":
                read.calls += _calls(event["value"]) if "value" in event else ()
                continue
            if field == "content":
                read.text += self._text.add(text)
            elif field in REASONING_FIELDS:
                read.reasoning += self._reasoning.add(text)
            if text or field != "content":
                self.settled = self._count
        return read


def _calls(value: Any) -> Iterator[Call]:
    for each in value if isinstance(value, list) else [value]:
        function = each.get("function", each) if isinstance(each, dict) else None
        function = function if isinstance(function, dict) else {}
        yield Call(function.get("name"), function.get("arguments", function.get("parameters", {})))


class StopFilter:
    """Ends a text before its first stop string, and holds back what may turn out to start one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.has_stopped = list(filter(None, stops)), "", False

    def add(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if found := [(at + len(x), at) for x in self._stops if (at := text.find(x)) >= 0]:
            self.has_stopped = True
            return text[: min(found)[1]]  # The first to be complete, however the text was cut.
        tails = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        starts = (at for at in tails if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]
