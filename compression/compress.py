"""`compress` from end to end: find the weights, choose their layouts, round them, install them."""

import dataclasses
import functools
import warnings
from collections.abc import Container
from typing import Any

from torch import nn

from fxlathe.compression.calibration.budget import Budget
from fxlathe.compression.calibration.calibrate import SampleText, calibrate
from fxlathe.compression.discover import find_weights
from fxlathe.compression.inputs import Batch, items_of
from fxlathe.compression.language_models import first_token, is_causal, with_answer
from fxlathe.compression.lazy import LazyWriteError, read_all
from fxlathe.compression.modules import install_all, packed_weights, weight_names
from fxlathe.compression.options import Options
from fxlathe.compression.packed import PackedWeight, check_finite, pack_weight
from fxlathe.compression.profiles import measure_profiles
from fxlathe.compression.selection import choose_layouts
from fxlathe.compression.sources import Weight
from fxlathe.compression.spill import Spill
from fxlathe.compression.workspace import Workspace
from fxlathe.formats.table import INTEGER_FORMATS

_USER = 4  # The stack level of the user's call, from a function that `compress_model` calls.


def compress_model(
    model: nn.Module,
    calibration: object,
    example_inputs: object,
    given: dict[str, Any],
    sample_text: SampleText,
    workspace: Workspace,
) -> None:
    """The work of `fxlathe.compress`, whose options are `given`."""
    options = checked_options(given, calibrated=calibration is not None)
    options.check_overrides(weight_names(model))
    batches, sampled = _read_calibration(calibration, model)
    read_all(model, parameters=False)
    examples = [] if example_inputs is None else [Batch.of(example_inputs, "example_inputs")]
    batches = [with_answer(model, batch.beside(model)) for batch in batches]
    examples = [with_answer(model, batch) for batch in examples]
    firsts = {batch.kind: batch for batch in reversed(batches)}
    examples += firsts.values() or ([first_token().beside(model)] if sampled else [])
    found = find_weights(model, examples) if examples else _find_without_examples(model)
    if not found and packed_weights(model):
        raise ValueError(
            "the model is compressed already, and its dense weights are gone. "
            "Load it again to compress it another way."
        )
    layouts = choose_layouts(found, options)
    free = [w for w in found if options.bits and options.override_for(w.names) is None]
    for weight in (*layouts, *free):
        check_finite(weight.parameter, weight.name)
    budget = Budget(model, options.bits, free, layouts, options.rotate) if options.bits else None
    integer = {weight: layout for weight, layout in layouts.items() if layout.is_integer}
    packed: dict[str, PackedWeight] = {}
    profiles = {}
    if calibration is not None and (integer or budget):
        sampler = sample_text if sampled else None
        packed, unreached = calibrate(model, batches, sampler, integer, budget, workspace)
        layouts |= unreached
        profiles = measure_profiles(model) if unreached else {}
    elif calibration is not None and layouts:
        warnings.warn(
            f"calibration applies to {', '.join(INTEGER_FORMATS)}, and these options use none of "
            "them, so it changes nothing. Leave it out, or choose one of those formats.",
            stacklevel=_USER - 1,
        )
    elif integer:
        profiles = measure_profiles(model)
        narrowest = min(integer.values(), key=lambda layout: layout.spec.bits)
        if not profiles and narrowest.spec.bits <= 4:
            _note_coarse(narrowest.format)
    spill = Spill(workspace.folder)
    for weight, layout in layouts.items():
        if weight.name not in packed:
            profile = profiles.get(id(weight.parameter))
            values = profile.values if profile and profile.form == weight.form else None
            packed[weight.name] = pack_weight(weight, layout, values).kept_in(spill)
    _warn_of_coverage(model, found, packed.keys(), looked=bool(examples))
    install_all(model, packed)
    if workspace.folder is None:
        read_all(model)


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


def _is_self(item: object) -> bool:
    return isinstance(item, str) and item == "self"


def _read_calibration(calibration: object, model: nn.Module) -> tuple[list[Batch], bool]:
    """The batches given, and whether the model is to write more."""
    if calibration is None:
        return [], False
    items = [calibration] if _is_self(calibration) else items_of(calibration, "calibration")
    if (sampled := any(map(_is_self, items))) and not is_causal(model):
        raise ValueError(
            'calibration="self" samples text from a causal language model of transformers, which '
            f"{type(model).__name__} is not. Pass an iterable of its inputs."
        )
    if len(devices := {str(p.device) for p in model.parameters() if not p.is_meta}) > 1:
        raise ValueError(
            f"calibration runs on one device, and the model is on {' and '.join(sorted(devices))}. "
            "Move it to one first."
        )
    return [Batch.of(x, "each item of calibration") for x in items if not _is_self(x)], sampled


def _find_without_examples(model: nn.Module) -> list[Weight]:
    if is_causal(model) and not any(parameter.is_meta for parameter in model.parameters()):
        try:
            return find_weights(model, [first_token().beside(model)])
        except LazyWriteError:
            raise
        except Exception:  # The input is a guess. If much is missed, a warning asks for a real one.
            pass
    return find_weights(model)


@functools.cache
def _note_coarse(format: str) -> None:
    warnings.warn(
        f"{format} without calibration is coarse for a model that takes no tokens. Pass "
        "calibration=batches to stay several times closer to the original.",
        stacklevel=_USER,
    )


def _warn_of_coverage(
    model: nn.Module, found: list[Weight], packed: Container[str], *, looked: bool
) -> None:
    """Warns if most weights were missed, or if some were packed that are there to be trained."""
    earlier = sum(w.layout.rows * w.layout.cols for w in packed_weights(model).values())
    known = {id(weight.parameter) for weight in found}
    missed = {name: p.numel() for name, p in model.named_parameters() if id(p) not in known}
    reached = earlier + sum(weight.parameter.numel() for weight in found)
    if sum(missed.values()) > reached or not reached:
        largest = f", such as {max(missed, key=missed.__getitem__)}" if missed else ""
        advice = "" if looked else " If its own code multiplies by them, pass example_inputs."
        warnings.warn(
            f"most of the model stays uncompressed: {sum(missed.values()):,} weights belong to no "
            f"linear layer or embedding{largest}.{advice}",
            stacklevel=_USER,
        )
    layers = [weight for weight in found if weight.multiplied]
    trained = [w for w in layers if w.parameter.requires_grad and w.name in packed]
    frozen = earlier + sum(w.parameter.numel() for w in layers if not w.parameter.requires_grad)
    if 0 < sum(weight.parameter.numel() for weight in trained) < frozen:  # As with LoRA.
        warnings.warn(
            "compress also packs, and so freezes, this mostly frozen model's trainable weights, "
            f"such as {trained[0].name}. To go on training, compress before adding an adapter, or "
            "set those weights to None in overrides.",
            stacklevel=_USER,
        )
