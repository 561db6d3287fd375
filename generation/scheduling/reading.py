"""One job on the plan: what it feeds next, and what the logits give."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from fxlathe.generation.errors import CacheOverflowError
from fxlathe.generation.loop import REWRITTEN
from fxlathe.generation.outputs import Choice, with_logprobs
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.scheduling.footprint import SNAPSHOTS
from fxlathe.generation.scheduling.job import Job, Scored, Token, tokens_of
from fxlathe.generation.sequence import Sequence
from fxlathe.generation.speculation.drafter import MOST_CHECKED
from fxlathe.generation.speculation.verifier import Verifier
from fxlathe.generation.step_plan import StepPlan

_GRID = 64


def grain_of(plan: StepPlan) -> int:
    """Prompts are cut only at multiples of this, so that a token's bits follow from its text.

    A plan that can check drafts gives a token the same bits in a step of any length. On a GPU
    no cuts would.
    """
    return _GRID if plan.undrafted and plan.device.type == "cpu" else 1


@dataclasses.dataclass(eq=False)
class Text:
    """A sequence, with what another request has to know to go on from a part of it."""

    sequence: Sequence
    prompt: int
    """The length of the last prompt."""
    reusable: int
    """How many of its first positions are as any request would have read them."""
    scores: list[Token] = dataclasses.field(default_factory=list)
    """Of the tokens after the first, if they were asked for."""
    top: int | None = None
    """How many of the likeliest tokens each of those lists."""


def top_count(job: Job) -> int | None:
    return job.settings.get("top_logprobs", 0) if job.scores_prompt else None


class Reading:
    def __init__(self, job: Job, request: Request, text: Text, runner: Runner) -> None:
        self.job, self.request, self.text, self.sequence = job, request, text, text.sequence
        self._grain, self._forgets = grain_of(runner.plan), runner.plan.form.forgets
        self._verifier = Verifier.of(request, runner)
        self._most_scored = 1 if runner.plan.undrafted else MOST_CHECKED
        self._marks = set[int]()
        self.mark(text.prompt - REWRITTEN)
        self.apart_until = 0
        """It has been in a step that failed. Up to this position, it gets steps of its own."""

    @property
    def unread(self) -> int:
        return int(self.request.ids.shape[1]) - len(self.sequence)

    @property
    def decodes(self) -> bool:
        return self.unread == 1 and len(self.sequence) >= self.text.prompt

    @property
    def needed(self) -> int:
        """The positions that its state needs room for, with any draft."""
        drafts = min(max(self.request.left - 1, 0), MOST_CHECKED)
        return int(self.request.ids.shape[1]) + drafts

    @property
    def is_scoring(self) -> bool:
        return self.job.scores_prompt and len(self.text.scores) < self.text.prompt - 1

    @property
    def is_done(self) -> bool:
        return not (self.request.left or self.is_scoring)

    def mark(self, position: int) -> None:
        """Lets others go on from here, even once the state has moved past."""
        if self._forgets:
            self._marks.add(position - position % self._grain)

    def piece(self, most: int) -> int:
        """How many tokens it would read in a step that has room for `most`."""
        sequence, start, prompt = self.sequence, len(self.sequence), self.text.prompt
        if self._grain > 1:
            is_alone = self.job.scores_prompt or start >= prompt
            return 1 if is_alone else min(self._grain - start % self._grain, prompt - start)
        if self.is_scoring:  # As a draft that is all right, since that gives each token's logits.
            most = min(most, self._most_scored, sequence.longest_unslid - start, prompt - 1 - start)
        return max(min(most, self.unread, *(at - start for at in self._marks if at > start)), 1)

    def feed(self, count: int) -> Feed:
        sequence, request, start = self.sequence, self.request, len(self.sequence)
        if start in self._marks:
            sequence.snapshot()
            kept = sequence.snapshots  # The first may be of a prefix that many texts share.
            sequence.snapshots = kept[:1] + kept[1:][1 - SNAPSHOTS :]
        ids, mask = request.ids[:, : start + count], request.mask[:, : start + count]
        if self.is_scoring:
            return Feed(sequence, start, ids, mask, count - 1)
        feed = Feed(sequence, start, ids, mask)
        return self._verifier.extended(feed) if self._verifier else feed

    def recover(self) -> bool:
        """After a step has failed: whether a draft may be to blame. Then none follows."""
        if self.sequence.spoiled:
            self.sequence.rewind(len(self.sequence))
        return bool(self._verifier and self._verifier.gives_up())

    def advance(self, feed: Feed, logits: Tensor) -> Iterable[Token]:
        request, verifier = self.request, self._verifier
        if self.is_scoring:
            self._score(feed, logits)
        elif verifier and verifier.has_drafted:
            yield from map(self._token, verifier.tokens(logits))
        elif not self.unread:
            if verifier:
                verifier.after_plain_step(logits)
            yield self._token(request.advance(logits))

    def tell_scores(self) -> None:
        """Once, when they are complete."""
        if self.job.scores_prompt and not (self.is_scoring or self.job.is_scored):
            self.job.is_scored = True
            self.job.hear(Scored(self.text.scores.copy()))

    def _token(self, tokens: Tensor) -> Token:
        return tokens_of(self.request.choices.pop() if self.request.choices else tokens)[0]

    def _score(self, feed: Feed, logits: Tensor) -> None:
        sequence, start, ids, mask, drafted = feed
        if drafted:
            if sequence.state.overflowed(start, ids.shape[1]):
                raise CacheOverflowError
            sequence.accept(ids, mask)
        actual = torch.from_numpy(self.request.ids[0, start + 1 : ids.shape[1] + 1])
        actual = actual.to(logits.device)
        none = torch.zeros_like(actual, dtype=torch.bool)
        scored = with_logprobs(Choice(actual), logits, none, self.text.top or 0)
        if scored.logprobs is None or scored.logprobs.isnan().any():
            raise FloatingPointError("the model's logits are not finite.")
        self.text.scores[start:] = tokens_of(scored)
