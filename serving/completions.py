"""`/v1/completions`."""

import codecs
import itertools
import math
from typing import Annotated, Any, Literal

from pydantic import Field

from fxlathe.generation.scheduling.job import Token
from fxlathe.generation.text_stream import Detokenizer
from fxlathe.serving.bodies import MOST_CHOICES, Count, ResponseFormat, Sampling, TopCount, some
from fxlathe.serving.errors import RefusalError
from fxlathe.serving.exchange import Delta
from fxlathe.serving.language_model import LanguageModel, Order, choices_of
from fxlathe.serving.prompts import Prompts
from fxlathe.serving.readers import PlainReader, Reader
from fxlathe.serving.replies import Json, logprob_of

_Tokens = Annotated[list[Count], some(1)]
_MOST_LISTED = 1 << 19


class Completion(Sampling):
    prompt: (
        str
        | _Tokens
        | Annotated[list[str], some(1, MOST_CHOICES)]
        | Annotated[list[_Tokens], some(1, MOST_CHOICES)]
    )
    max_tokens: Count = 16
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    suffix: Literal[""] = ""
    response_format: ResponseFormat = ResponseFormat()


class Completions:
    """Those of one request. Build it on a thread."""

    kind = "text_completion"

    def __init__(self, model: LanguageModel, prompts: Prompts, body: Completion) -> None:
        self._model, self._body = model, body
        is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        given: list[Any] = [body.prompt] if is_one else list(body.prompt)
        self._check(len(given))
        grammar, self.format = None, None
        if (schema := body.response_format.enforced) is not None:
            body.check_can_end()
            grammars = model.grammars("response_format")
            self.format, grammar = grammars.checked(schema, "response_format"), grammars.of(schema)
        self.orders: list[Order] = []
        self._echoes: list[tuple[str, list[int]]] = []
        """Each prompt's text, and where its tokens start in that."""
        listed, most = 0, _MOST_LISTED if body.echo else math.inf
        for prompt in given:
            ids = prompts.of_text(prompt) if isinstance(prompt, str) else prompt
            if (listed := listed + len(ids) * body.n * ((body.logprobs or 0) + 1)) > most:
                raise RefusalError(f"echo would list over {most} tokens. Ask for fewer.", "echo")
            self.orders += choices_of(self._order(ids, grammar), body.n)
            self._echoes.append(self._spelt(prompt, ids))
        self._offsets: dict[int, tuple[int, codecs.IncrementalDecoder]] = {}

    def _check(self, prompts: int) -> None:
        body = self._body
        if not self._model.takes_text:
            raise RefusalError(
                "this model takes a picture or a sound. Send it in a chat.", "prompt"
            )
        if prompts * body.n > MOST_CHOICES:
            raise RefusalError(f"n times the prompts may be at most {MOST_CHOICES}.", "n")
        if body.best_of not in (None, body.n):
            raise RefusalError("best_of is not supported. Use n, and choose.", "best_of")

    def _order(self, ids: list[int], grammar: str | None) -> Order:
        model, body = self._model, self._body
        if not ids:
            raise RefusalError("prompt is empty.", "prompt")
        model.check_tokens(ids, "prompt")
        room = model.room(len(ids), body.max_tokens, "prompt")
        scores = body.echo and body.logprobs is not None
        if scores and (model.runner is None or len(ids) > model.runner.plan.longest_drafted):
            raise RefusalError("this model gives no logprobs for this prompt. Omit echo.", "echo")
        if not room and model.runner is None:
            raise RefusalError("max_tokens must be at least 1 for this model.", "max_tokens")
        settings = model.settings(body, body.logprobs) | {"max_new_tokens": room}
        return Order(ids, settings, grammar, scores)

    def _spelt(self, prompt: str | list[int], ids: list[int]) -> tuple[str, list[int]]:
        if not self._body.echo and self._body.logprobs is None:
            return "", []
        text = Detokenizer(self._model.tokenizer, (), special=True)
        pieces = list(map(text.add, ids))
        whole = "".join(pieces) + text.rest()
        shown = prompt if isinstance(prompt, str) else whole
        added = max(whole.find(shown), 0)  # Such as a start token.
        ends = itertools.accumulate(map(len, pieces[:-1]), initial=-added)
        return shown, [min(max(end, 0), len(shown)) for end in ends]

    def reader(self, order: Order) -> Reader:
        return PlainReader(self._model.tokenizer, [] if self._model.crosses else order.prompt)

    def opening(self, index: int) -> Json | None:
        return None

    def __call__(self, delta: Delta) -> Json:
        body, text, tokens, offsets = self._body, delta.text, list[Token](), list[int]()
        if delta.index not in self._offsets:
            prompt, starts = self._echoes[delta.index // body.n]
            self._offsets[delta.index] = (
                len(prompt),
                codecs.getincrementaldecoder("utf-8")("replace"),
            )
            if body.echo:
                first = Token(self.orders[delta.index].prompt[0])
                text, tokens, offsets = prompt + text, [first, *(delta.scored or ())], starts.copy()
        logprobs = None
        if body.logprobs is not None:
            offset, decoder = self._offsets[delta.index]
            for token in delta.tokens:
                offsets.append(offset)
                offset += len(decoder.decode(self._model.bytes_of(token.id)))
            self._offsets[delta.index] = offset, decoder
            logprobs = self._logprobs(tokens + delta.tokens) | {"text_offset": offsets}
        return {
            "index": delta.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }

    def _logprobs(self, tokens: list[Token]) -> Json:
        def likeliest(token: Token) -> dict[str, float] | None:
            """With the token itself. Of two that are spelt alike, the likelier counts."""
            if token.logprob is None:
                return None
            top: dict[str, float] = {}
            for each in (logprob_of(self._model, *x) for x in (*token.top, token[:2])):
                top.setdefault(each["token"], each["logprob"])
            return top

        chosen = [logprob_of(self._model, token.id, token.logprob) for token in tokens]
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": list(map(likeliest, tokens)),
        }
