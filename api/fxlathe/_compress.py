"""`fxlathe.compress`."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from fxlathe.compression.discover import Weight, find_weights, owned_parameters
from fxlathe.compression.inputs import Batch
from fxlathe.compression.modules import install_all, packed_weights
from fxlathe.compression.nearest import check_weight, default_layout, pack_nearest
from fxlathe.compression.options import Options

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
            the model's own code multiplies by. Calibration finds them too.
        **options: `weights` (int8 by default) or `bits`, `overrides` and `hadamard`.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes an nn.Module, not {type(model).__name__}.")
    chosen = _checked_options(options, calibrated=calibration is not None)
    examples = [] if example_inputs is None else [Batch.of(example_inputs, "example_inputs")]
    chosen.check_overrides(
        [*(name for name, *_ in owned_parameters(model)), *packed_weights(model)]
    )
    found = find_weights(model, examples)
    if not found and packed_weights(model):
        raise ValueError(
            "the model is compressed already, and its dense weights are gone. "
            "Load it again to compress it another way."
        )
    formats = {w: chosen.format_for(w.names, vocabulary=w.vocabulary) for w in found}
    wanted = {weight: format for weight, format in formats.items() if format}
    for weight in wanted:
        check_weight(weight)
    if "int4" in wanted.values():
        _note_coarse_int4()
    packed = {
        weight.name: pack_nearest(weight, default_layout(weight, format, chosen.rotate))
        for weight, format in wanted.items()
    }
    _warn_if_mostly_missed(model, found, looked=bool(examples))
    install_all(model, packed)
    return model


def _checked_options(given: dict[str, Any], *, calibrated: bool) -> Options:
    options = Options.parse(given)
    if "weights" not in given and options.bits is None:
        options = dataclasses.replace(options, weights="int8")
    if options.bits is not None and not calibrated:
        raise ValueError(
            f"bits={options.bits} chooses formats by measuring each layer, which needs inputs. "
            'Pass calibration=batches, or calibration="self" for a causal language model.'
        )
    if options.split is not None or options.hadamard in ("ffn", "prerotated"):
        asked = "split" if options.split is not None else f"hadamard={options.hadamard!r}"
        raise ValueError(
            f"{asked} rewrites the model's graph, and compress changes only its weights. "
            "Pass it to fxlathe.compile."
        )
    return options


@functools.cache
def _note_coarse_int4() -> None:
    warnings.warn(
        'int4 without calibration is coarse. Pass calibration=batches, or calibration="self" '
        "for a causal language model, to stay several times closer to the original.",
        stacklevel=3,
    )


def _warn_if_mostly_missed(model: nn.Module, found: list[Weight], *, looked: bool) -> None:
    known = {id(weight.parameter) for weight in found}
    missed = {name: p.numel() for name, p in model.named_parameters() if id(p) not in known}
    reached = sum(weight.parameter.numel() for weight in found)
    reached += sum(w.layout.rows * w.layout.cols for w in packed_weights(model).values())
    if sum(missed.values()) > reached or not reached:
        largest = f", such as {max(missed, key=missed.__getitem__)}" if missed else ""
        advice = "" if looked else " If its own code multiplies by them, pass example_inputs."
        warnings.warn(
            f"most of the model stays uncompressed: {sum(missed.values()):,} weights belong to no "
            f"linear layer or embedding{largest}.{advice}",
            stacklevel=3,
        )
