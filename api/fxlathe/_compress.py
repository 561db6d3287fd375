"""`fxlathe.compress`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Container, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fxlathe.compression.calibration.budget import Budget
from fxlathe.compression.calibration.calibrate import calibrate
from fxlathe.compression.calibration.recipe import Recipe
from fxlathe.compression.calibration.sampling import TOKENS, check_can_sample, sample_text
from fxlathe.compression.discover import Weight, find_weights, owned_parameters
from fxlathe.compression.inputs import Batch, items_of
from fxlathe.compression.language_models import first_token, is_causal
from fxlathe.compression.modules import install_all, packed_weights
from fxlathe.compression.nearest import check_weight, chosen_layouts, pack_nearest
from fxlathe.compression.options import Options
from fxlathe.compression.profiles import measure_profiles
from fxlathe.formats.layout import Layout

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
    chosen = checked_options(options, calibrated=calibration is not None)
    names = [name for name, *_ in owned_parameters(model)]
    chosen.check_overrides([*names, *packed_weights(model)])
    batches, sampled = _read_calibration(calibration, model)
    examples = [] if example_inputs is None else [Batch.of(example_inputs, "example_inputs")]
    examples += batches[:1] or ([first_token()] if sampled else [])
    found = find_weights(model, examples) if examples else _find_without_examples(model)
    if not found and packed_weights(model):
        raise ValueError(
            "the model is compressed already, and its dense weights are gone. "
            "Load it again to compress it another way."
        )
    layouts, budget = _plan(model, found, chosen)
    calibrated = {w: layout for w, layout in layouts.items() if layout.is_integer}
    packed, profiles = {}, {}
    if calibration is not None and (calibrated or budget):
        if sampled:
            weights = [*calibrated, *(budget.weights if budget else ())]
            batches += sample_text(model, weights, TOKENS // 2 if batches else TOKENS)
        packed = calibrate(model, batches, calibrated, budget, Recipe())
    elif calibration is not None and layouts:
        warnings.warn(
            "calibration applies to int8, int6, int5 and int4, and these options use none of "
            "them, so it changes nothing. Leave it out, or choose one of those formats.",
            stacklevel=2,
        )
    elif calibrated:
        profiles = measure_profiles(model)
        if not profiles and any(layout.format == "int4" for layout in layouts.values()):
            _note_coarse_int4()
    for weight, layout in layouts.items():
        if weight.name not in packed:
            packed[weight.name] = pack_nearest(weight, layout, profiles.get(id(weight.parameter)))
    _warn_if_mostly_missed(model, found, looked=bool(examples))
    _warn_if_adapters_freeze(model, found, packed.keys())
    install_all(model, packed)
    return model


def _find_without_examples(model: nn.Module) -> list[Weight]:
    if is_causal(model) and all(parameter.is_cpu for parameter in model.parameters()):
        # The input is a guess. If much is missed without it, a warning asks for a real one.
        with contextlib.suppress(Exception):
            return find_weights(model, [first_token()])
    return find_weights(model)


def _read_calibration(calibration: object, model: nn.Module) -> tuple[list[Batch], bool]:
    """The batches given, and whether the model is to write more."""
    if calibration is None:
        return [], False
    if isinstance(calibration, str) and calibration == "self":
        calibration = [calibration]
    items = items_of(calibration, "calibration")
    given = [item for item in items if not (isinstance(item, str) and item == "self")]
    if len(given) < len(items):
        check_can_sample(model)
    if (device := next(model.parameters(), torch.empty(0)).device).type not in ("cpu", "meta"):
        raise ValueError(
            f"calibration runs on the CPU, and the model is on {device}. Move it first."
        )
    return [Batch.of(item, "each item of calibration") for item in given], len(given) < len(items)


def _plan(
    model: nn.Module, found: list[Weight], options: Options
) -> tuple[dict[Weight, Layout], Budget | None]:
    """The layouts that the options settle, and the budget for the rest."""
    layouts = chosen_layouts(found, options)
    free = [w for w in found if options.bits and options.override_for(w.names) is None]
    for weight in (*layouts, *free):
        check_weight(weight)
    if options.bits is None:
        return layouts, None
    return layouts, Budget.of(model, options.bits, free, layouts, options.rotate)


def checked_options(given: dict[str, Any], *, calibrated: bool) -> Options:
    options = Options.parse(given)
    if options.mesh is not None:
        raise ValueError(
            "compress works on a whole model. Compress without a mesh, and then shard the result "
            "with fxlathe.compile(model, mesh=mesh)."
        )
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
        "int4 without calibration is coarse for a model that takes no tokens. Pass "
        "calibration=batches to stay several times closer to the original.",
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


def _warn_if_adapters_freeze(model: nn.Module, found: list[Weight], packed: Container[str]) -> None:
    """A few trainable matrices among frozen ones are there to be trained, as LoRA's are."""
    layers = [weight for weight in found if weight.multiplied]
    trained = [w for w in layers if w.parameter.requires_grad and w.name in packed]
    frozen = sum(w.parameter.numel() for w in layers if not w.parameter.requires_grad)
    frozen += sum(w.layout.rows * w.layout.cols for w in packed_weights(model).values())
    if 0 < sum(weight.parameter.numel() for weight in trained) < frozen:
        warnings.warn(
            "compress also packs, and so freezes, this mostly frozen model's trainable weights, "
            f"such as {trained[0].name}. To go on training, compress before adding an adapter, or "
            "set those weights to None in overrides.",
            stacklevel=3,
        )
