"""What completions and chats have in common: a head, choices, and chunks of them."""

import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from fxlathe.generation.scheduling.job import Token
from fxlathe.serving.bodies import Sampling
from fxlathe.serving.errors import as_refusal
from fxlathe.serving.exchange import Delta, Exchange, new_id, usage_of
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


async def reply(
    exchange: Exchange, body: Sampling, name: str, kind: str, choice: Callable[[Delta], Json]
) -> Response:
    """`kind` is the type of the object, and `choice` writes a delta, or a whole answer."""
    prefix = "chatcmpl-" if kind.startswith("chat") else "cmpl-"
    head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": name}
    if body.stream:
        return stream_of(_chunks(exchange, body, head, choice))
    choices = list(map(choice, await exchange.whole()))
    return JSONResponse(head | {"choices": choices, "usage": usage_of(exchange)})


async def _chunks(
    exchange: Exchange, body: Sampling, head: Json, choice: Callable[[Delta], Json]
) -> AsyncIterator[bytes]:
    options = body.stream_options
    try:
        async for delta in exchange.deltas():
            chunk = head | {"choices": [choice(delta)]}
            if options.include_usage:
                chunk["usage"] = usage_of(exchange) if options.continuous_usage_stats else None
            yield event(chunk)
        if options.include_usage:
            yield event(head | {"choices": [], "usage": usage_of(exchange)})
    except Exception as error:
        yield event(as_refusal(error).body)
    yield format_sse_event(data_str="[DONE]")
