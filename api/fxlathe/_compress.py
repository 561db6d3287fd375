"""`fxlathe.compress`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from fxlathe.compression.compress import compress_model
from fxlathe.compression.discover import find_weights
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.workspace import Workspace
from fxlathe.generation import stock
from fxlathe.generation.own_text import sample_text

Model = TypeVar("Model", bound=nn.Module)


def compress(
    model: Model,
    calibration: Iterable[Any] | str | None = None,
    example_inputs: Any = None,
    **options: Any,
) -> Model:
    """Packs the model's linear layers and embeddings in place, and frees their dense weights.

    Args:
        model: Any module. It is left as it was if anything goes wrong.
        calibration: An iterable of the model's inputs, to round the weights by their effect on
            the outputs. For a causal language model, `"self"` samples text from the model; it may
            also be one of the iterable's items.
        example_inputs: One call's inputs (a tensor, a tuple or a dict), to find the weights that
            the model's own code multiplies by. Calibration finds them too, and a causal language
            model needs neither.
        **options: `weights` (int8 by default) or `bits`, `overrides` and `hadamard`.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes an nn.Module, not {type(model).__name__}.")
    with stock.suspended(model):
        compress_model(model, calibration, example_inputs, options, sample_text, Workspace())
    stock.speed_up(model)
    return model


def compress_the_rest(
    model: nn.Module, calibration: Any, options: dict[str, Any], workspace: Workspace | None = None
) -> None:
    """`compress`, for a model in which another quantiser may have left nothing to do.

    Some weights may still be lazy afterwards.
    """
    if not packed_weights(model) or find_weights(model):
        with stock.suspended(model):
            compress_model(model, calibration, None, options, sample_text, workspace or Workspace())
        stock.speed_up(model)
