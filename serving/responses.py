"""`/v1/responses`: an answer as items, and the events that build them up."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from fastapi import Response
from fastapi.responses import JSONResponse

from fxlathe.serving.errors import as_refusal
from fxlathe.serving.exchange import Delta, Exchange, Made, new_id
from fxlathe.serving.language_model import LanguageModel
from fxlathe.serving.replies import Json, event, logprobs_of, stream_of
from fxlathe.serving.response_body import ResponseBody

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "text", "tool_choice"}
_ECHOED |= {"tools", "top_logprobs", "truncation", "background"}


class Responder:
    def __init__(self, model: LanguageModel, body: ResponseBody, name: str, exchange: Exchange):
        self._model, self._body, self._exchange = model, body, exchange
        settings = exchange.orders[0].settings
        self._items: list[Json] = []
        self._open: Json | None = None
        """The item whose text is being written."""
        self._response: Json = body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "output": self._items,
            "temperature": settings["temperature"],
            "top_p": settings["top_p"],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def reply(self) -> Response:
        if self._body.stream:
            return stream_of(self._stream())
        async for _ in self._events():
            pass
        return JSONResponse(self._response)

    async def _stream(self) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def numbered(kind: str, fields: Json) -> bytes:
            name = f"response.{kind}"
            return event({"type": name, "sequence_number": next(numbers), **fields}, name)

        try:
            async for kind, fields in self._events():
                yield numbered(kind, fields)
        except Exception as error:
            failure = {"code": "server_error", "message": str(as_refusal(error))}
            failed = self._response | {"status": "failed", "error": failure}
            yield numbered("failed", {"response": failed})

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        """Each has to be written before the next is asked for, which may change its objects."""
        response = self._response
        yield "created", {"response": response}
        yield "in_progress", {"response": response}
        async for delta in self._exchange.deltas():
            for each in self._of(delta):
                yield each
        prompt, cached, new, reasoning = self._exchange.usage
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + new,
        }
        yield response["status"], {"response": response}

    def _of(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning, [])
        if delta.text or (delta.finish and not (self._items or delta.calls)):
            asked = self._exchange.orders[0].settings.get("logprobs")
            logprobs = logprobs_of(self._model, delta.tokens) if asked else []
            yield from self._write("message", delta.text, logprobs)
        for call in delta.calls:
            yield from self._close("completed")
            yield from self._call(call)
        if delta.finish:
            self._response["status"] = "incomplete" if delta.finish == "length" else "completed"
            if delta.finish == "length":
                self._response["incomplete_details"] = {"reason": "max_output_tokens"}
            yield from self._close(self._response["status"])

    def _add(self, item: Json) -> tuple[str, Json]:
        self._items.append(item)
        return "output_item.added", {"output_index": len(self._items) - 1, "item": item}

    def _done(self, status: str) -> tuple[str, Json]:
        self._items[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    @property
    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[tuple[str, Json]]:
        is_message = kind == "message"
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            item: Json = {"role": "assistant"} if is_message else {"summary": []}
            item |= {"id": new_id("msg_" if is_message else "rs_"), "type": kind, "content": []}
            self._open = item | {"status": "in_progress"}
            yield self._add(self._open)
            part: Json = {"type": "output_text" if is_message else "reasoning_text", "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._open["content"].append(part)
            yield "content_part.added", self._place | {"content_index": 0, "part": part}
        part, added = self._open["content"][0], {"content_index": 0, "delta": text}
        part["text"] += text
        if is_message:
            part["logprobs"] += logprobs
            added["logprobs"] = logprobs
        yield f"{part['type']}.delta", self._place | added

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._open is None:
            return
        [part], self._open, place = self._open["content"], None, self._place | {"content_index": 0}
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield f"{part['type']}.done", place | whole
        yield "content_part.done", place | {"part": part}
        yield self._done(status)

    def _call(self, call: Made) -> Iterator[tuple[str, Json]]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
        item |= {"arguments": "", "status": "in_progress"}
        yield self._add(item)
        yield "function_call_arguments.delta", self._place | {"delta": call.arguments}
        item["arguments"] = call.arguments
        whole = {"name": call.name, "arguments": call.arguments}
        yield "function_call_arguments.done", self._place | whole
        yield self._done("completed")
