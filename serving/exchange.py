"""A request's answers, from their orders to the pieces that every endpoint writes in its way."""

import asyncio
import dataclasses
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jsonschema_rs import Validator

from fxlathe.generation.errors import TooLongError
from fxlathe.generation.scheduling.job import Ended, Event, Scored, Token
from fxlathe.serving.bodies import Sampling
from fxlathe.serving.errors import RefusalError, as_refusal
from fxlathe.serving.guard import on_a_thread
from fxlathe.serving.language_model import Order
from fxlathe.serving.metrics import Metrics
from fxlathe.serving.readers import Call, Read, Reader, StopFilter
from fxlathe.serving.worker import Ticket, Worker

_SIMPLIFY = "Its grammar lets too much through: widen any narrow range of numbers, or simplify it."


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Tools(Protocol):
    several: bool

    def allows(self, call: Call) -> bool: ...

    def for_one_call(self) -> tuple[str, Reader]:
        """A grammar, and the reader of what it lets the model write."""


class Made(NamedTuple):
    """A call of a tool."""

    id: str
    name: str
    arguments: str


@dataclasses.dataclass
class Delta:
    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[Made] = dataclasses.field(default_factory=list)
    tokens: list[Token] = dataclasses.field(default_factory=list)
    """Those chosen since the last delta, with an end token and without reasoning."""
    scored: list[Token] | None = None
    finish: str | None = None

    def add(self, other: "Delta") -> None:
        self.text += other.text
        self.reasoning += other.reasoning
        self.calls += other.calls
        self.tokens += other.tokens
        self.scored = self.scored if other.scored is None else other.scored
        self.finish = other.finish


class Rules(NamedTuple):
    """What a request's answers are read by, and held to."""

    reader: Callable[[Order], Reader]
    tools: Tools | None = None
    format: Validator | None = None


class _Answer:
    def __init__(self, index: int, ticket: Ticket, stops: Sequence[str], rules: Rules) -> None:
        self.ticket, self.first, self.reader = ticket, ticket, rules.reader(ticket.order)
        self._tools, self._format, self._text = rules.tools, rules.format, ""
        self._stop, self._pending = StopFilter(stops), Delta(index)
        self.tokens: list[int] = []
        self.sound = self.reasoned = self._calls = 0
        """The tokens up to the last good call, those of reasoning, and the number of calls."""
        self.has_bad_call = self.is_finished = False

    def take(self, event: Event) -> Delta | None:
        delta, settings = self._pending, self.ticket.order.settings
        if isinstance(event, Scored):
            delta.scored = event.tokens
        elif isinstance(event, Token):
            self.tokens.append(event.id)
            reasoned = self.reader.reasoned
            if event.id in settings["eos_token_id"]:
                self._end("stop")
            else:
                self._add(self.reader.add(event.id))
            if self.reader.reasoned > reasoned:
                self.reasoned += 1
            else:
                delta.tokens.append(event)
        else:
            is_cut = len(self.tokens) >= self.first.order.settings["max_new_tokens"]
            self._end("length" if is_cut else "stop")
        if not (delta.text or delta.reasoning or delta.calls or delta.finish or delta.scored):
            return None
        self._pending, self.is_finished = Delta(delta.index), delta.finish is not None
        return delta

    def _add(self, read: Read) -> None:
        delta = self._pending
        delta.text += self._stop.add(read.text)
        delta.reasoning += read.reasoning
        self._text += read.text if self._format else ""
        if self._stop.has_stopped:
            return self._finish("stop")
        for call in read.calls if self._tools else ():
            assert self._tools is not None
            if not self._tools.allows(call):
                return self._reject()
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            delta.calls.append(Made(new_id("call_")[:29], call.name, arguments))
            self._calls, self.sound = self._calls + 1, len(self.tokens)
            if not self._tools.several:
                return self._finish("stop")

    def _reject(self) -> None:
        if len(self.tokens) >= self.first.order.settings["max_new_tokens"]:
            return self._finish("length")
        if self.ticket is not self.first:
            raise RefusalError(f"a call broke its schema twice. {_SIMPLIFY}", "tools")
        self.has_bad_call = True

    def _end(self, reason: str) -> None:
        self._add(self.reader.end(is_cut=reason == "length"))
        if self._pending.finish or self.has_bad_call:
            return
        is_judged = reason == "stop" and not self._calls
        if is_judged and self._format and not _fits(self._text, self._format):
            raise RefusalError(f"the answer broke its schema. {_SIMPLIFY}", "response_format")
        self._finish(reason)

    def _finish(self, reason: str) -> None:
        self._pending.text += self._stop.held
        self._pending.finish = "tool_calls" if reason == "stop" and self._calls else reason


def _fits(text: str, format: Validator) -> bool:
    try:
        return format.is_valid(json.loads(text))
    except ValueError:  # Such as a number with thousands of digits.
        return False


class Usage(NamedTuple):
    prompt: int
    cached: int
    new: int
    reasoning: int


class Exchange:
    """Build it on a thread, since grammars take time. `close` frees what it holds at any time."""

    def __init__(
        self,
        worker: Worker,
        metrics: Metrics,
        body: Sampling,
        orders: Sequence[Order],
        rules: Rules,
        copies: int = 1,
    ) -> None:
        """Each prompt has `copies` orders in turn."""
        self._worker, self._metrics = worker, metrics
        self._tools, self._copies = rules.tools, copies
        self._events = asyncio.Queue[tuple[int, Event]]()
        self._running: dict[int, _Answer] = {}
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self.orders = orders
        self._answers = [
            _Answer(index, worker.prepare(order, self._events), stops, rules)
            for index, order in enumerate(orders)
        ]

    def start(self, arrived: float) -> None:
        self._worker.submit([answer.ticket for answer in self._answers])
        self._running = {answer.ticket.number: answer for answer in self._answers}
        self._arrived: float | None = arrived

    def close(self) -> None:
        while self._running:
            self._worker.drop(self._running.popitem()[1].ticket)

    @property
    def usage(self) -> Usage:
        firsts = [answer.first for answer in self._answers[:: self._copies]]
        return Usage(
            sum(len(each.order.prompt) for each in firsts),
            sum(each.job.reused or 0 for each in firsts),
            sum(len(answer.tokens) for answer in self._answers),
            sum(answer.reasoned for answer in self._answers),
        )

    async def deltas(self) -> AsyncIterator[Delta]:
        while self._running:
            number, event = await self._events.get()
            if (answer := self._running.get(number)) is None:
                continue
            if isinstance(event, Ended) and event.error is not None:
                raise _refusal(event.error)
            if self._arrived is not None:
                self._metrics.first_token.observe(time.monotonic() - self._arrived)
                self._arrived = None
            delta = answer.take(event)
            if answer.is_finished or answer.has_bad_call:
                self._worker.drop(self._running.pop(number).ticket)
            if answer.has_bad_call:
                await on_a_thread(lambda: self._call_again(answer))
                self._worker.submit([answer.ticket])
                self._running[answer.ticket.number] = answer
            if delta is not None:
                yield delta

    def _call_again(self, answer: _Answer) -> None:
        """A call that is malformed, or not allowed, is written once more under a grammar."""
        assert self._tools is not None
        order, kept = answer.ticket.order, answer.tokens[: max(answer.sound, answer.reader.settled)]
        grammar, answer.reader = self._tools.for_one_call()
        left = order.settings["max_new_tokens"] - len(answer.tokens)
        answer.ticket = self._worker.prepare(order.continued(kept, left, grammar), self._events)
        answer.has_bad_call = False

    async def whole(self) -> list[Delta]:
        answers = [Delta(index) for index in range(len(self._answers))]
        async for delta in self.deltas():
            answers[delta.index].add(delta)
        return answers


def _refusal(error: Exception) -> RefusalError:
    if isinstance(error, TooLongError):
        return RefusalError(str(error), code="context_length_exceeded")
    return as_refusal(error)


def usage_of(exchange: Exchange) -> dict[str, Any]:
    """As completions and chats give it."""
    prompt, cached, new, reasoning = exchange.usage
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
