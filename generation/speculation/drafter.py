"""What the loop asks of whoever guesses a request's next tokens."""

from typing import Protocol

from fxlathe.generation.sequence import Array

MOST_CHECKED = 16
"""The most tokens of one step, over its rows, that get logits: a row's last token and its draft."""


class Drafter(Protocol):
    """It serves one request. Nothing that it does or measures can change the text."""

    attended: bool
    """Whether it has to run on the caller's thread, outside the engine's lock, as a model does."""

    def draft(self, ids: Array, mask: Array, most: int) -> Array | None:
        """Guesses `[rows, 1 to most]` tokens to follow `ids`, or None for a plain step.

        `ids` is all of the text so far, and only grows. Rows advance together, so a draft is kept
        as far as it is right in all that have not finished.
        """

    def note(self, drafted: int, accepted: int, seconds: float | None) -> None:
        """Follows each `draft`, also one of None, unless its step fails or ends the request.

        `seconds` is what the step of `1 + drafted` tokens a row took, without the drafting or the
        choice of tokens. It is None for a step that was shared with another request.
        """
