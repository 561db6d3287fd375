"""Traces one step of a Hugging Face causal model, for any batch, any tokens and any past."""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import masking_utils
from transformers.cache_utils import Cache, DynamicLayer

from fxlathe.backends import pipeline
from fxlathe.backends.parameters import Roots, Treatment, why_live
from fxlathe.backends.plan.planner import plan
from fxlathe.compression.language_models import context_of
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.options import Options
from fxlathe.generation import probe
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.fingerprint import tensors_of
from fxlathe.generation.rehearsal import OTHER_STATE, Call, rehearse
from fxlathe.generation.sequence import Slots, State
from fxlathe.generation.sources import Recorder
from fxlathe.generation.step_plan import ROOT, StepPlan
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.torch_private import as_if_compiling, compile_lock, shapes_only, tree_map_only
from fxlathe.passes.effects import SHAPE_CHECK
from fxlathe.passes.graphs import attribute
from fxlathe.passes.program import Program

_WINDOWED_MASKS = (masking_utils.sliding_window_overlay, masking_utils.chunked_overlay)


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


class _StepModule(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor, caches: Any) -> Tensor:
        cache = _cache(caches, mask.shape[1] - ids.shape[1])
        # As the result of an op, not a view, they leave the plan in float32 and need no slicing.
        return self.call(self.model, ids, positions, mask, cache) * 1.0


def _cache(caches: Any, past: Any) -> Cache:
    return Cache(layers=[_Layer(tensors, past) for tensors in caches])


def _caches(*form: Any) -> Any:
    """Each in memory of its own, or the trace would take them for views of one another."""
    return tree_map_only(Tensor, torch.clone, State(*form).layers)


def _slots_of(step: _StepModule) -> Slots:
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    step.call(step.model, *probe.inputs(1, 0, 1), cache)
    states = [(layer.keys, layer.values) for layer in cache.layers]  # type: ignore[union-attr]
    if not states or any(x is None or x.dim() != 4 for pair in states for x in pair):
        raise UntraceableError(OTHER_STATE)
    return [[[x.shape[1], x.shape[3]] for x in pair if x is not None] for pair in states]


def _export(step: _StepModule, caches: Any, limit: int | None) -> fx.GraphModule:
    batch, capacity = (torch.export.Dim(name, min=1) for name in ("batch", "capacity"))
    tokens, length = (torch.export.Dim(name, min=1, max=limit) for name in ("tokens", "length"))
    cache_sizes = [[[{0: batch, 2: capacity} for _ in side] for side in pair] for pair in caches]
    sizes = ({0: batch, 1: tokens}, {0: batch, 1: tokens}, {0: batch, 1: length}, cache_sizes)
    exported = torch.export.export(step, (*probe.inputs(2, 4, 3), caches), dynamic_shapes=sizes)
    gm: fx.GraphModule = exported.module()
    for node in gm.graph.find_nodes(op="call_module", target=SHAPE_CHECK):
        gm.graph.erase_node(node)  # It refuses sizes of 1, for which the graph holds too.
    gm.recompile()
    return gm


def _name_reads(gm: fx.GraphModule, model: nn.Module, twin: nn.Module) -> None:
    """Points a tensor that a closure reached in the model itself at the twin's, by its name.

    The graph would hold it as a constant, and so would a plan that serves other weights too.
    """

    def place(x: Any) -> Any:
        return isinstance(x, Tensor) and (
            x.untyped_storage(),
            x.storage_offset(),
            x.stride(),
            x.shape,
            x.dtype,
        )

    names, own = {place(x): name for name, x in tensors_of(model).items()}, tensors_of(twin)
    for node in gm.graph.find_nodes(op="get_attr"):
        name = names.get(place(attribute(gm, node.target)))
        if name is not None and node.target.removeprefix(ROOT) not in own:
            node.target = f"{ROOT}{name}"
    gm.recompile()


def _treatments(model: nn.Module, options: Options) -> dict[str, Treatment]:
    roots = Roots([model])
    # What a split or a mesh cuts out of a compressed module's buffers is computed once too.
    packed = {f"{ROOT}{name}_packed": Treatment() for name in packed_weights(model)}
    return packed | {
        f"{ROOT}{name}": Treatment(
            roots.format_of(tensor, options), why_live(tensor, with_gradients=False)
        )
        for name, tensor in model.named_parameters(remove_duplicate=False)
    }


def _trace(
    model: nn.Module, kv_dtype: torch.dtype, sharded: bool, recorder: Recorder
) -> tuple[_StepModule, fx.GraphModule, dict[str, Any]]:
    with recorder.recording():
        twin, call, reach = rehearse(model)
    step, writes = _StepModule(twin, call), probe.Writes(twin)
    # A rank may not run the whole model: that would read all of a mapped checkpoint.
    mode = shapes_only() if sharded else as_if_compiling()
    with mode, writes, recorder.recording(), probe.looking_ahead(twin) as ahead:
        slots, limit, context = _slots_of(step), None, context_of(twin)
        cache = _cache(_caches(slots, kv_dtype, 1, 4), 0)
        run = functools.partial(call, twin, cache=cache)
        expected = probe.stateless_steps(run, [*twin.modules(), cache])
    try:
        gm = _export(step, _caches(slots, kv_dtype, 2, 11), limit)
    except Exception as error:
        # A model that slices a table by position traces only up to that table's end.
        limit = context
        if limit is None or "Constraints violated" not in str(error):
            raise
        gm = _export(step, _caches(slots, kv_dtype, 2, 11), limit)
    _name_reads(gm, model, twin)
    if not sharded:
        caches = _caches(slots, kv_dtype, 1, 4)
        probe.check_same(lambda *inputs: gm.forward(*inputs, caches), expected)
    if call.window is not None and not any(map(recorder.ran, _WINDOWED_MASKS)):
        reach = min(reach or call.window, call.window - 1)  # Only its own cache keeps the window.
    facts = {"slots": slots, "limit": limit, "context": context, "kv_dtype": kv_dtype}
    return step, gm, facts | {"reach": reach, "whole": writes.to_buffers or bool(ahead)}


def trace_step(
    model: nn.Module, options: Options, kv_dtype: torch.dtype, recorder: Recorder
) -> StepPlan:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            with compile_lock():  # Dynamo fails on the `nn.Module` that an export has patched.
                step, gm, facts = _trace(model, kv_dtype, options.mesh is not None, recorder)
        except UntraceableError:
            raise
        except Exception as error:  # Model code and torch.export raise all kinds.
            cause = str(error).strip().partition("\n")[0]
            raise UntraceableError(
                f"it does not export ({type(error).__name__}: {cause})"
            ) from error
        if options.mesh is not None:
            from fxlathe.generation import ranks

            ranks.describe_inputs(gm, step.model, options)
        lowered = pipeline.lower(gm, options, _treatments(step.model, options))
        if lowered.sharded is not None:
            facts |= ranks.facts_of(lowered.graph, lowered.sharded, options.mesh, facts["slots"])
        planned = plan(lowered.graph)
    inputs, reads = (planned.graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
    held = [(node.target, attribute(planned, node.target)) for node in reads]
    if not all(isinstance(value, Tensor) for _, value in held):
        raise UntraceableError("its graph has control flow")
    nodes = dict.fromkeys([*inputs, *reads, *planned.graph.nodes])
    saved = step.state_dict().keys()
    return StepPlan(
        Program.of(nodes, planned.graph.output_node().all_input_nodes[0]),
        list(lowered.recipes),
        [name for name, _ in held],
        {name: value.detach() for name, value in held if name not in saved},
        sources=recorder.sources(model),
        **facts,
    )
