"""What completions and chats have in common: a head, choices, and chunks of them."""

import functools
import json
import time
from collections.abc import AsyncIterator
from typing import Any, Protocol

from fastapi import Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from fxlathe.generation.scheduling.job import Token
from fxlathe.serving.bodies import Sampling, StreamOptions
from fxlathe.serving.errors import as_refusal
from fxlathe.serving.exchange import Delta, Exchange, new_id, usage_of
from fxlathe.serving.guard import on_a_thread
from fxlathe.serving.language_model import LanguageModel

_IMPOSSIBLE = -9999.0  # JSON has no infinity.

Json = dict[str, Any]


def logprob_of(model: LanguageModel, token: int, logprob: float | None) -> Json:
    """A part of a character is spelt as OpenAI does, so that no two tokens look alike."""
    data = model.bytes_of(token)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    number = None if logprob is None else max(logprob, _IMPOSSIBLE)
    return {"token": text, "logprob": number, "bytes": list(data)}


def logprobs_of(model: LanguageModel, tokens: list[Token]) -> list[Json]:
    """As chats and responses give them: without the end token."""
    return [
        logprob_of(model, id, logprob) | {"top_logprobs": [logprob_of(model, *x) for x in top]}
        for id, logprob, top in tokens
        if id not in model.ends
    ]


def event(data: Json, name: str | None = None) -> bytes:
    return format_sse_event(data_str=json.dumps(data, separators=(",", ":")), event=name)


def stream_of(events: AsyncIterator[bytes]) -> Response:
    # nginx would gather the events otherwise.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(events, headers=headers)


class Choices(Protocol):
    kind: str
    """The type of the reply's object."""

    def opening(self, index: int) -> Json | None:
        """What goes before a choice's first delta."""

    def __call__(self, delta: Delta) -> Json:
        """Writes a delta, or a whole answer."""


async def reply(exchange: Exchange, body: Sampling, name: str, choices: Choices) -> Response:
    id = new_id("chatcmpl-" if choices.kind.startswith("chat") else "cmpl-")
    head = {"id": id, "object": choices.kind, "created": int(time.time()), "model": name}
    if body.stream:
        return stream_of(_chunks(exchange, body.stream_options, head, choices))
    answers, rest = await exchange.whole(), {"usage": usage_of(exchange)}
    # Log-probabilities can take seconds to write.
    return await on_a_thread(
        lambda: JSONResponse(head | {"choices": [*map(choices, answers)]} | rest)
    )


async def _chunks(
    exchange: Exchange, options: StreamOptions, head: Json, choices: Choices
) -> AsyncIterator[bytes]:
    def chunk(choice: Json) -> bytes:
        usage = usage_of(exchange) if options.continuous_usage_stats else None
        return event(
            head | {"choices": [choice]} | ({"usage": usage} if options.include_usage else {})
        )

    def chunks(opening: Json | None, delta: Delta) -> bytes:
        return (chunk(opening) if opening else b"") + chunk(choices(delta))

    begun = set[int]()
    try:
        async for delta in exchange.deltas():
            opening = None if delta.index in begun else choices.opening(delta.index)
            begun.add(delta.index)
            write = functools.partial(chunks, opening, delta)
            yield await on_a_thread(write) if delta.scored else write()
        if options.include_usage:
            yield event(head | {"choices": [], "usage": usage_of(exchange)})
    except Exception as error:
        yield event(as_refusal(error).body)
    yield format_sse_event(data_str="[DONE]")
