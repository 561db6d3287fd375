"""`/v1/chat/completions`."""

import collections

from fxlathe.serving.exchange import Delta
from fxlathe.serving.language_model import LanguageModel
from fxlathe.serving.messages import Chat
from fxlathe.serving.replies import Json, logprobs_of

_EMPTY: Json = {"role": "assistant", "content": "", "refusal": None}


class ChatChoices:
    def __init__(self, model: LanguageModel, body: Chat) -> None:
        self._model, self._body = model, body
        self._calls = collections.Counter[int]()
        """How many each choice has made."""
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"

    def opening(self, index: int) -> Json | None:
        """Clients take a choice's first chunk for its start, and would count any more twice."""
        return {"index": index, "delta": _EMPTY, "logprobs": None, "finish_reason": None}

    def __call__(self, delta: Delta) -> Json:
        streams, made = self._body.stream, self._calls[delta.index]
        self._calls[delta.index] += len(delta.calls)
        message: Json = {} if streams else _EMPTY | ({"content": None} if delta.calls else {})
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                | ({"index": at} if streams else {})
                for at, (id, name, arguments) in enumerate(delta.calls, made)
            ]
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": logprobs_of(self._model, delta.tokens), "refusal": None}
        return {
            "index": delta.index,
            "delta" if streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
