"""Adds drafts to a request's steps, and hands on the logits that plain steps would have given."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.request import Request
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.speculation.drafter import MOST_CHECKED, Drafter
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels.torch_private import address_of


class Verifier:
    """The request picks each token as ever, and never sees logits that follow a wrong guess."""

    def __init__(self, request: Request, plan: StepPlan, drafter: Drafter) -> None:
        self._request, self._drafter, self.attended = request, drafter, drafter.attended
        self._longest = plan.longest_drafted
        self._vocabulary = 0  # Known once the prompt has been read.
        self._asked: Feed | None = None

    @classmethod
    def of(cls, request: Request, runner: Runner) -> "Verifier | None":
        plan, (rows, length) = runner.plan, request.ids.shape
        why_not = plan.undrafted
        if 2 * rows > MOST_CHECKED:
            why_not = f"a step checks drafts for at most {MOST_CHECKED // 2} rows"
        elif plan.is_whole(length):
            why_not = "its keys depend on later tokens"
        if why_not:
            request.cannot_draft(why_not)
            return None
        drafter = request.drafter(runner)
        return None if drafter is None else cls(request, plan, drafter)

    def extended(self, feed: Feed) -> Feed:
        """The feed of a plain step, with a draft if that pays."""
        sequence, start, ids, mask, _ = feed
        rows, length = ids.shape
        room = MOST_CHECKED // (rows + sequence.company) - 1
        # When a window slides decides how later tokens round, so only a plain step may slide it.
        longest = min(self._longest, sequence.longest_unslid)
        most = min(room, self._request.left - 1, longest - length)
        if most < 1 or not self._vocabulary or start != length - 1:
            return feed
        draft = self._drafter.draft(ids, mask, most)
        if draft is not None:
            draft = np.minimum(np.maximum(draft, 0), self._vocabulary - 1)
            if padded := self._request.padded:
                draft[list(padded)] = self._request.settings.pad
            ids = np.concatenate([ids, draft], 1)
            mask = np.concatenate([mask, np.ones_like(draft)], 1)
            feed = Feed(sequence, start, ids, mask, draft.shape[1])
        self._asked = feed
        return feed

    def gives_up(self) -> bool:
        """After a step has gone wrong: whether a draft may be to blame. Then none follows."""
        feed, self._asked, self._longest = self._asked, None, 0
        return feed is not None and feed.drafted > 0

    @property
    def has_drafted(self) -> bool:
        """Whether the step that is running holds a draft."""
        return self._asked is not None and self._asked.drafted > 0

    def after_plain_step(self, logits: Tensor) -> None:
        feed, self._asked, self._vocabulary = self._asked, None, logits.shape[1]
        if feed is not None:
            self._drafter.note(0, 0, feed.sequence.seconds)

    def tokens(self, logits: Tensor) -> Iterator[Tensor]:
        """Those that the request picks from a step with a draft. All but the last were drafted."""
        assert self._asked is not None
        request, (sequence, start, ids, mask, drafted) = self._request, self._asked
        values = logits.numpy().reshape(len(ids), drafted + 1, -1)
        if sequence.state.overflowed(start, ids.shape[1]):  # Plain steps tell if the text does too.
            self.gives_up()
            return
        self._asked, guesses = None, ids[:, start + 1 :].T.tolist()
        for at, guess in enumerate([*guesses, None]):
            sequence.accept(ids[:, : start + at + 1], mask[:, : start + at + 1])
            tokens = request.advance(_as_new(values[:, at]))
            if not request.left or request.ids[:, -1].tolist() != guess:
                break
            yield tokens
        self._drafter.note(drafted, at, sequence.seconds)
        yield tokens


def _as_new(values: np.ndarray) -> Tensor:
    """Dense and aligned, like a plain step's logits. The order of torch's sums may depend on it."""
    logits = torch.from_numpy(values)
    if address_of(logits) % 64 or len(values) > 1:
        logits = logits.new_empty(values.shape)
        np.copyto(logits.numpy(), values)
    return logits
