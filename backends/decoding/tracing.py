"""Traces one step of a Hugging Face causal model, for any batch, any tokens and any past."""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers.cache_utils import Cache, DynamicLayer

from fxlathe.backends import pipeline
from fxlathe.backends.capture import uncompiled
from fxlathe.backends.decoding.cache import Slots, allocate
from fxlathe.backends.decoding.decoder import forward
from fxlathe.backends.decoding.program import Program
from fxlathe.backends.parameters import Roots, why_live
from fxlathe.backends.plan.planner import plan
from fxlathe.compression.language_models import context_of
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.options import Options
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.torch_private import shapes_only
from fxlathe.passes.effects import SHAPE_CHECK
from fxlathe.passes.graphs import attribute

# Rounding activations to int8 turns a last-bit difference into about a hundredth.
_MOST_PROBE_ERROR = 0.1
_OTHER_STATE = "its state is not one key and value cache per layer"


class UntraceableError(Exception):
    """Its message says, of the model, why no one graph serves all steps."""


class _Layer(DynamicLayer):
    """Stands for a layer's cache. It never slides: the model's own mask keeps the window."""

    def __init__(self, tensors: list[list[Tensor]], past: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors, self.length = tensors, past

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.length = self.length + key_states.shape[2]
        return self._extend(0, key_states), self._extend(1, value_states)

    def _extend(self, side: int, new: Tensor) -> Any:
        cache, *scales = self.tensors[side]
        return extend_cache(cache, scales[0] if scales else None, new, self.length, side == 0)

    def get_seq_length(self) -> Any:
        return self.length


class _Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor, caches: Any) -> Tensor:
        past = mask.shape[1] - ids.shape[1]
        cache = Cache(layers=[_Layer(tensors, past) for tensors in caches])
        logits = forward(self.model, ids, positions, mask, cache)[0]
        # As the result of an op, not a view, they leave the plan in float32 and need no slicing.
        return logits * 1.0


def _slots_of(model: nn.Module) -> Slots:
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    try:
        forward(model, *_inputs(1, 0, 1), cache)
    except (AttributeError, LookupError, TypeError) as error:  # It looks for a state of its own.
        raise UntraceableError(_OTHER_STATE) from error
    states = [(layer.keys, layer.values) for layer in cache.layers]  # type: ignore[union-attr]
    if not states or any(x is None or x.dim() != 4 for pair in states for x in pair):
        raise UntraceableError(_OTHER_STATE)
    return [[[x.shape[1], x.shape[3]] for x in pair if x is not None] for pair in states]


def _inputs(batch: int, past: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.arange(past, past + tokens).repeat(batch, 1)
    return positions + 1, positions, torch.ones(batch, past + tokens, dtype=torch.long)


def _export(step: _Step, caches: Any, limit: int | None) -> fx.GraphModule:
    batch, capacity = (torch.export.Dim(name, min=1) for name in ("batch", "capacity"))
    tokens, length = (torch.export.Dim(name, min=1, max=limit) for name in ("tokens", "length"))
    cache_sizes = [[[{0: batch, 2: capacity} for _ in side] for side in pair] for pair in caches]
    sizes = ({0: batch, 1: tokens}, {0: batch, 1: tokens}, {0: batch, 1: length}, cache_sizes)
    exported = torch.export.export(step, (*_inputs(2, 4, 3), caches), dynamic_shapes=sizes)
    gm: fx.GraphModule = exported.module()
    for node in gm.graph.find_nodes(op="call_module", target=SHAPE_CHECK):
        gm.graph.erase_node(node)  # It refuses sizes of 1, for which the graph holds too.
    gm.recompile()
    return gm


def _probe(gm: fx.GraphModule, model: nn.Module, caches: Any) -> None:
    """Catches state that a model keeps outside its cache, which a trace would freeze or drop."""
    gm.forward(*_inputs(1, 0, 3), caches)
    traced = gm.forward(*_inputs(1, 3, 1), caches).log_softmax(1)
    state = forward(model, *_inputs(1, 0, 3), None)[1]
    eager = forward(model, *_inputs(1, 3, 1), state)[0].log_softmax(1)
    if not (traced - eager).std() <= _MOST_PROBE_ERROR * eager.std():
        raise UntraceableError("it keeps state that a trace does not capture")


def _treatments(model: nn.Module, options: Options) -> dict[str, pipeline.Treatment]:
    roots = Roots([model])
    vocabularies = roots.vocabularies()
    # What a split or a mesh cuts out of a compressed module's buffers is computed once too.
    packed = {f"model.{name}_packed": pipeline.Treatment() for name in packed_weights(model)}
    return packed | {
        f"model.{name}": pipeline.Treatment(
            options.format_for(roots.names[id(tensor)], vocabulary=id(tensor) in vocabularies),
            why_live(tensor, with_gradients=False),
        )
        for name, tensor in model.named_parameters(remove_duplicate=False)
    }


def _trace(
    step: _Step, kv_dtype: torch.dtype, sharded: bool
) -> tuple[fx.GraphModule, dict[str, Any]]:
    # A rank may not run the whole model: that would read all of a mapped checkpoint.
    with shapes_only() if sharded else contextlib.nullcontext():
        slots, limit, context = _slots_of(step.model), None, context_of(step.model)
    try:
        gm = _export(step, allocate(slots, 2, 11, kv_dtype), limit)
    except Exception as error:
        # A model that slices a table by position traces only up to that table's end.
        limit = context
        if limit is None or "Constraints violated" not in str(error):
            raise
        gm = _export(step, allocate(slots, 2, 11, kv_dtype), limit)
    if not sharded:
        _probe(gm, step.model, allocate(slots, 1, 4, kv_dtype))
    return gm, {"slots": slots, "limit": limit, "context": context, "kv_dtype": kv_dtype}


def trace_step(model: nn.Module, options: Options, kv_dtype: torch.dtype) -> Program:
    """A program of (ids, positions, mask, caches...) that returns the last position's logits."""
    step = _Step(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            with uncompiled(model):
                gm, facts = _trace(step, kv_dtype, options.mesh is not None)
        except UntraceableError:
            raise
        except Exception as error:  # Model code and torch.export raise all kinds.
            cause = str(error).strip().partition("\n")[0]
            raise UntraceableError(
                f"it does not export ({type(error).__name__}: {cause})"
            ) from error
        if options.mesh is not None:
            from fxlathe.backends.decoding import peers  # Slow to import.

            peers.describe_inputs(gm, model, options)
        lowered = pipeline.lower(gm, options, _treatments(model, options))
        if lowered.sharded is not None:
            facts = peers.facts_of(lowered.graph, lowered.sharded, options, facts)
        planned = plan(lowered.graph)
    held = (attribute(planned, node.target) for node in planned.graph.find_nodes(op="get_attr"))
    if not all(isinstance(value, Tensor) for value in held):
        raise UntraceableError("its graph has control flow")
    return Program.of(planned, lowered.recipes, step, facts)
