"""The thread that runs the scheduler. On a mesh, every rank runs one on the first's orders."""

import asyncio
import collections
import functools
import itertools
import json
import queue
from collections.abc import Callable
from typing import Any, NamedTuple

from fxlathe.generation.scheduling.job import Ended, Event, Job
from fxlathe.generation.scheduling.scheduler import Scheduler
from fxlathe.serving.errors import RefusalError
from fxlathe.serving.language_model import LanguageModel, Order


class Ticket(NamedTuple):
    number: int
    order: Order
    job: Job


def _failed() -> RefusalError:
    return RefusalError("the model has failed, and the server is stopping.", status=503)


def from_first_rank(mesh: Any, value: Any) -> Any:
    """Plain data. The other ranks wait for it for as long as the first lives."""
    from fxlathe.backends.mesh.checks import broadcast  # Slow to import.
    from fxlathe.backends.mesh.shard import rank_in

    return json.loads(broadcast(rank_in(mesh).groups, json.dumps(value).encode(), patient=True))


class Worker:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self._mesh = model, model.opened.mesh
        self._inbox = queue.SimpleQueue[list[Ticket] | int | str]()
        """New jobs, the number of one to drop, "wake" or "stop"."""
        self._outbox = collections.deque[Callable[[], None]]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._numbers, self._jobs = itertools.count(), dict[int, Job]()
        self.scheduler = Scheduler(model.opened, model.limits, lambda: self._inbox.put("wake"))
        self.failure: Exception | None = None

    def prepare(self, order: Order, events: asyncio.Queue[tuple[int, Event]]) -> Ticket:
        """On any thread. Each of the events will have the ticket's number."""
        number = next(self._numbers)

        def post(event: Event) -> None:
            self._outbox.append(functools.partial(events.put_nowait, (number, event)))

        return Ticket(number, order, self._model.job(order, post))

    def submit(self, tickets: list[Ticket]) -> None:
        """On the event loop. Each has to be dropped in the end."""
        self._loop = asyncio.get_running_loop()
        if self.failure is not None:
            raise _failed()
        self._inbox.put(tickets)

    def drop(self, ticket: Ticket) -> None:
        self._inbox.put(ticket.number)

    def stop(self) -> None:
        self._inbox.put("stop")

    def run(self) -> None:
        """Until `stop`, or a failure that is no single job's, as when a rank has died."""
        try:
            busy = False
            while self._take(self._shared(self._received(wait=not busy))):
                busy = self.scheduler.step()
                self._deliver()
        except Exception as error:
            self.failure = error
            # After any `submit` that has not seen the failure.
            self._outbox.append(self._end_all)
            self._deliver()
        finally:
            self.scheduler.close()

    def _end_all(self) -> None:
        late = (each for each in self._received(wait=False) if isinstance(each, list))
        for job in (*self._jobs.values(), *(ticket.job for each in late for ticket in each)):
            job.hear(Ended(_failed()))
        self._deliver()

    def _received(self, wait: bool) -> list[Any]:
        leads = self._mesh is None or self._mesh.get_rank() == 0
        first = [self._inbox.get()] if wait and leads else []
        return first + [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _shared(self, messages: list[Any]) -> list[Any]:
        if self._mesh is None:
            return messages
        for tickets in (each for each in messages if isinstance(each, list)):
            self._jobs |= {number: job for number, _, job in tickets}  # In case the mesh fails.
        plain = [
            [[x.number, vars(x.order)] for x in each] if type(each) is list else each
            for each in messages
        ]
        heard = from_first_rank(self._mesh, plain)
        if self._mesh.get_rank() == 0:
            return messages
        return [[self._follow(*x) for x in each] if type(each) is list else each for each in heard]

    def _follow(self, number: int, fields: dict[str, Any]) -> Ticket:
        order = Order(**fields)
        return Ticket(number, order, self._model.job(order, lambda _: None))

    def _take(self, messages: list[Any]) -> bool:
        """Returns whether to go on."""
        for message in messages:
            if isinstance(message, list):
                for number, _, job in message:
                    self._jobs[number], job.group = job, message[0].number
                    self.scheduler.add(job)
            elif isinstance(message, int) and message in self._jobs:
                self.scheduler.drop(self._jobs.pop(message))
        return "stop" not in messages

    def _deliver(self) -> None:
        """All of a step's events at once: the event loop would take the GIL for each."""
        calls = [self._outbox.popleft() for _ in range(len(self._outbox))]
        if calls and self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: [call() for call in calls])
