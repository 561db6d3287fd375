"""`/v1/chat/completions`."""

from fxlathe.serving.exchange import Delta
from fxlathe.serving.language_model import LanguageModel
from fxlathe.serving.messages import Chat
from fxlathe.serving.replies import Json, logprobs_of


class ChatChoices:
    def __init__(self, model: LanguageModel, body: Chat) -> None:
        self._model, self._body = model, body
        self._calls: dict[int, int] = {}
        """How many each choice has made, once it has begun."""
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"

    def __call__(self, delta: Delta) -> Json:
        streams, made = self._body.stream, self._calls.get(delta.index)
        self._calls[delta.index] = (made or 0) + len(delta.calls)
        message: Json = {}
        if made is None:
            message = {"role": "assistant", "content": None if delta.calls else "", "refusal": None}
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                | ({"index": at} if streams else {})
                for at, (id, name, arguments) in enumerate(delta.calls, made or 0)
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
