"""Continuous batching: jobs join and leave between steps, and prompts are read beside answers.

No decision goes by the clock, so the ranks of a mesh stay in step if they get the same jobs. Nor
does any change a token: see `grain_of`. A job that loses its state just reads its text again.
"""

import collections
import dataclasses
from collections.abc import Callable

from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import CacheOverflowError
from fxlathe.generation.opened import Opened
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.scheduling.apart import Apart, Conversation
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.scheduling.job import Ended, Job
from fxlathe.generation.scheduling.prefixes import Prefixes
from fxlathe.generation.scheduling.reading import Reading
from fxlathe.generation.sequence import capacity_for

_FOR_EACH, _MOST_READ = 64, 256
"""Beside answers, a step reads so many tokens for each unread prompt. That weighs their pauses
against the wait for first tokens."""
_WORTH_WAITING = 16
"""Tokens that another job is about to read."""
_MOST_APART = 4  # Each may be running an encoder.


@dataclasses.dataclass(frozen=True)
class Limits:
    parallel: int
    """The most jobs that run at once."""
    memory: int
    """In bytes, for the state of those and of finished ones."""
    context: int
    """The longest text. Its state has to fit the memory."""
    footprint: Footprint


def shared_runner(opened: Opened) -> Runner | None:
    """The runner whose steps take any tokens of any texts, if the model has one."""
    if not isinstance(opened.engine, Engine):
        return None
    plan = opened.engine.runner.plan
    return None if plan.one_token or plan.whole else opened.engine.runner


class Scheduler:
    """It serves one thread. `wake` is called from others, when `step` has something to do."""

    def __init__(self, opened: Opened, limits: Limits, wake: Callable[[], None]) -> None:
        runner = shared_runner(opened)
        self._opened, self._limits, self._wake = opened, limits, wake
        self._runner = runner and runner.alike()
        self.prefixes = Prefixes(self._runner, limits.footprint)
        self.waiting: list[Job] = []
        self._readings: list[Reading] = []
        """The oldest first."""
        self._apart: list[Apart] = []
        self._unshared = set[Job]()
        """Those that have left the shared plan."""
        self._following: dict[Job, tuple[Reading, int]] = {}
        """Those that wait for another to read up to a position."""
        self._is_traced = False
        """Whether a job apart has taken a step. The first traces, which another would disturb."""
        self.steps = self.preempted = 0

    @property
    def running(self) -> int:
        return len(self._readings) + len(self._apart)

    @property
    def nbytes(self) -> int:
        """Of the running jobs' state."""
        texts = (self.prefixes.size(each.text) for each in self._readings)
        return sum(texts) + sum(each.conversation.nbytes for each in self._apart)

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def drop(self, job: Job) -> None:
        """It may have ended already."""
        self._unshared.discard(job)
        self._following.pop(job, None)
        if job in self.waiting:
            self.waiting.remove(job)
        for reading in [each for each in self._readings if each.job is job]:
            self._readings.remove(reading)
            self.prefixes.keep(reading.text)
        for apart in self._apart:
            apart.is_dropped |= apart.job is job

    def close(self) -> None:
        for apart in self._apart:
            apart.is_dropped = True
        for apart in self._apart:
            apart.thread.join()

    def step(self) -> bool:
        """Returns whether there may be more to do before the next job or `wake`."""
        self._collect()
        self._grow()
        self._admit()
        if not self._readings:
            return False
        pieces, self.steps = self._pieces(), self.steps + 1
        suspects = [each for each in pieces if len(each.sequence) < each.apart_until]
        for reading in suspects:
            self._run({reading: pieces.pop(reading)})
        if pieces:
            self._run(pieces)
        return True

    def _collect(self) -> None:
        self._is_traced |= any(each.tokens > 1 for each in self._apart)
        for apart in [each for each in self._apart if each.is_done]:
            self._apart.remove(apart)
            if len(apart.conversation.cache) and apart.conversation.nbytes and not apart.error:
                self.prefixes.keep(apart.conversation)
            self._end(apart.job, apart.error)
            apart.error = None  # Its traceback leads back here, and to all the state.

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self._unshared.discard(job)
        job.hear(Ended(error))

    def _capacity(self, length: int) -> int:
        return min(capacity_for(length), self._limits.context)

    def _grow(self) -> None:
        """Where memory runs out, the youngest job gives up its state, and waits."""
        for reading in self._readings.copy():
            if reading.needed <= reading.sequence.state.whole.capacity:
                continue
            capacity = self._capacity(reading.needed)
            more = self._limits.footprint(capacity) - self.prefixes.size(reading.text)
            while reading in self._readings and self.nbytes + more > self._limits.memory:
                self.waiting.insert(0, self._readings.pop().job)
                self.preempted += 1
            if reading in self._readings:
                self.prefixes.shrink(self._limits.memory - self.nbytes - more)
                reading.sequence.resize(capacity)

    def _admit(self) -> None:
        """Only a job that waits for something other than memory is passed."""
        ahead = collections.Counter(each.job.group for each in self._readings)
        ahead.update(each.job.group for each in self._apart)

        def turn(job: Job) -> int:
            ahead[job.group] += 1
            return ahead[job.group]

        for job in sorted(self.waiting, key=turn):
            if self.running >= self._limits.parallel:
                return
            try:
                if not (self._start(job) if self._can_share(job) else self._start_apart(job)):
                    return
            except Exception as error:  # Such as an allocation that fails.
                self.drop(job)
                self._end(job, error)

    def _can_share(self, job: Job) -> bool:
        """Past some length, a model's keys may depend on later tokens."""
        if self._runner is None or job.request is None or job in self._unshared:
            return False
        return bool(job.request.ids.shape[1] <= self._runner.plan.longest_drafted)

    def _start(self, job: Job) -> bool:
        """Returns False if memory is short."""
        assert job.request is not None and self._runner is not None
        leader, soon = self._following.get(job, (None, 0))
        if leader in self._readings and len(leader.sequence) < soon:
            return True
        self._following.pop(job, None)
        ids, prefixes = job.request.ids, self.prefixes
        capacity, room = self._capacity(ids.shape[1]), self._limits.memory - self.nbytes
        if self._limits.footprint(capacity) > room:
            return False
        match = prefixes.best(job, ids, (each.text for each in self._readings))
        for other in self._readings:
            soon = prefixes.usable(job, ids, other.text, other.request.ids[:, : other.text.prompt])
            if soon > len(other.sequence) and soon >= match.start + _WORTH_WAITING:
                other.mark(soon)
                self._following[job] = other, soon
                return True
        text = prefixes.resume(job, match, capacity, room)
        reading = Reading(job, job.request, text, self._runner)
        if match.parting >= match.start + _WORTH_WAITING:
            reading.mark(match.parting)
        self.waiting.remove(job)
        self._readings.append(reading)
        if job.reused is None:
            job.reused = match.start
        self._settle(reading)
        return True

    def _start_apart(self, job: Job) -> bool:
        """Nothing can take its state away, so all that it may need is set aside."""
        if len(self._apart) >= (_MOST_APART if self._is_traced else 1):
            return True
        prompt, limits = job.prompt, self._limits
        longest = len(prompt) + job.settings["max_new_tokens"]
        # The model reads the prompt into a cache of its own, in up to 32 bits.
        nbytes = limits.footprint(self._capacity(longest)) + 2 * limits.footprint(len(prompt))
        nbytes = min(nbytes, limits.memory)
        if self.nbytes + nbytes > limits.memory:
            return False
        conversation = Conversation(self.prefixes.conversation(prompt), prompt, nbytes)
        self.prefixes.shrink(limits.memory - self.nbytes - nbytes)
        self._apart.append(Apart(job, self._opened, conversation, self._wake))
        self.waiting.remove(job)
        return True

    def _pieces(self) -> dict[Reading, int]:
        """How many tokens each job reads in this step.

        The oldest prompt and the shortest take turns to go first, so that neither waits for ever.
        """
        pieces = {each: 1 for each in self._readings if each.decodes}
        prompts = [each for each in self._readings if not each.decodes]
        wanted = _FOR_EACH * len(prompts) if pieces or self._apart else _MOST_READ
        room = whole = min(wanted, _MOST_READ)
        if self._runner is not None and self._runner.plan.device.type != "cpu":
            room = whole = self._runner.plan.chunk(1)  # Fewer would take as long to launch.
        for reading in prompts if self.steps % 2 else sorted(prompts, key=lambda x: x.unread):
            count = reading.piece(room)
            if count <= room or room == whole:
                pieces[reading], room = count, room - count
        return pieces

    def _run(self, pieces: dict[Reading, int]) -> None:
        assert self._runner is not None
        feeds: dict[Reading, Feed] = {}
        try:
            feeds.update((each, each.feed(count)) for each, count in pieces.items())
            outputs = self._runner.step(list(feeds.values()))
        except Exception as error:
            for reading, count in pieces.items():
                reading.apart_until = len(reading.sequence) + count
                if not reading.recover() and len(pieces) == 1:
                    self._fail(reading, error)
            return
        for (reading, feed), logits in zip(feeds.items(), outputs, strict=True):
            try:
                for token in reading.advance(feed, logits):
                    reading.job.hear(token)
            except Exception as error:
                self._fail(reading, error)
            else:
                self._settle(reading)

    def _settle(self, reading: Reading) -> None:
        reading.tell_scores()
        if reading.is_done:
            self.drop(reading.job)
            self._end(reading.job)
        elif not self._can_share(reading.job):
            self._unshare(reading)

    def _fail(self, reading: Reading, error: Exception) -> None:
        if isinstance(error, CacheOverflowError):
            self._unshare(reading)  # For a wider cache.
        else:
            self._readings.remove(reading)
            self._end(reading.job, error)

    def _unshare(self, reading: Reading) -> None:
        self._readings.remove(reading)
        if self._opened.mesh is None and not reading.is_scoring:
            self._unshared.add(reading.job)
            self.waiting.insert(0, reading.job)
        else:
            message = "this text's keys overflow float16. Serve with --kv-dtype f32."
            self._end(reading.job, ValueError(message))
