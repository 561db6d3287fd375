"""Why a text cannot start, or go on, on a plan."""

from typing import NoReturn


class UntraceableError(Exception):
    """Its message says, of the model, why no one graph serves all steps."""


class NeedsValuesError(UntraceableError):
    """A trace on shapes alone cannot check this model."""


class CacheOverflowError(ArithmeticError):
    """A key or a value is too large for a float16 cache."""


class TooLongError(ValueError, IndexError):
    """An IndexError too, which is what a model raises past the end of its table of positions."""

    def __str__(self) -> str:
        return (
            f"this model takes at most {self.args[0]} positions, and the text has reached "
            f"{self.args[1]}. Shorten the prompt, or ask for fewer new tokens."
        )


def too_long_past(context: int | None, length: int, error: Exception) -> NoReturn:
    """Raises a model's `error`, as a `TooLongError` if the text is past the model's context."""
    if context is None or length <= context:
        raise error
    raise TooLongError(context, length) from error
