"""Traces one step of a Hugging Face model, for any batch, any tokens and any past."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import masking_utils

from fxlathe.backends import pipeline
from fxlathe.backends.parameters import Roots
from fxlathe.compression.grouping import drop_loops
from fxlathe.compression.language_models import context_of
from fxlathe.compression.options import Options
from fxlathe.compression.twin import twin_of
from fxlathe.generation import branches, probe
from fxlathe.generation.errors import NeedsValuesError, UntraceableError
from fxlathe.generation.learnt_call import LearntCall
from fxlathe.generation.plans import ROOT
from fxlathe.generation.recurrence import Recurrence, find_recurrence
from fxlathe.generation.rehearsal import Call, rehearse
from fxlathe.generation.sources import Recorder
from fxlathe.generation.speculation.planning import planned_for_drafts, tried
from fxlathe.generation.stand_ins import layers_of, stand_in
from fxlathe.generation.state import Form, State
from fxlathe.generation.step_plan import StepPlan
from fxlathe.generation.symbols import LONGEST, NarrowedError, Symbols
from fxlathe.generation.tracer import trace
from fxlathe.kernels.carry import carry_in
from fxlathe.kernels.torch_private import (
    as_if_compiling,
    compile_lock,
    shapes_only,
    tree_leaves,
    tree_map_only,
)

_WINDOWED_MASKS = (masking_utils.sliding_window_overlay, masking_utils.chunked_overlay)
_ROOM, _PAST = 11, 4


class _StepModule(nn.Module):
    def __init__(
        self, model: nn.Module, call: Call | LearntCall, cache: Any, recurrence: Recurrence
    ) -> None:
        super().__init__()
        self.model, self.call, self.cache, self.recurrence = model, call, cache, recurrence
        self.windows: list[int] = []
        self.keeps_several = False

    def forward(
        self, ids: Tensor, positions: Tensor, mask: Tensor, recent: Tensor, kept: Tensor, state: Any
    ) -> Tensor:
        layers, carried, given = state
        lengths = [(recent if window else mask).shape[1] for window in self.windows]
        cache = stand_in(self.cache, ids.shape[1], mask.shape[1], layers, lengths)
        several = {"kept": kept.shape[0]} if self.keeps_several else {}
        with self.recurrence.carrying(self.model, cache, carried, *ids.shape):
            # As an op's result, not a view, they leave the plan in float32 and need no slicing.
            return self.call(self.model, ids, positions, mask, cache, given, **several) * 1.0


def _example(form: Form, call: Call | LearntCall, rows: int) -> Any:
    """Each tensor in memory of its own, or the trace would take them for views of one another."""
    state = State.empty(form, rows, _ROOM, _ROOM + 2)
    layers, carried = tree_map_only(Tensor, torch.zeros_like, (state.layers, state.carried))
    return layers, carried, call.examples(rows)


def _on_example(
    step: Callable[..., Tensor], form: Form, call: Call | LearntCall
) -> Callable[..., Tensor]:
    """A learnt call never starts a text, so its trace need not hold there."""
    state, past = _example(form, call, 1), 2 if isinstance(call, LearntCall) else 0

    def run(ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        mask = nn.functional.pad(mask, (past, 0), value=1)
        return step(ids, positions + past, mask, mask, ids[0, -1:], state)

    return run


def _graph(
    step: _StepModule, model: nn.Module, form: Form, limit: int | None, one_token: bool = False
) -> tuple[fx.GraphModule, int | None]:
    """The graph, and the longest text that it holds for. It serves sizes of 1 too."""
    # Masks ask if the text is longer than the windows' part, which to a trace is at least 2.
    shortest = 3 if any(form.windows) else 2
    ranges = dict.fromkeys(("tokens", "held", "kept"), (2, limit))
    symbols = Symbols(ranges | {"length": (shortest, limit)})
    rows, batch = (1, {}) if step.call.one_row else (2, {0: "batch"})
    layers, carried, _ = state = _example(form, step.call, rows)
    new = batch if one_token else batch | {1: "tokens"}
    sizes = [new, new, batch | {1: "length"}, batch | {1: "held"}]
    sizes.append({0: "kept"} if step.keeps_several else {})
    for layer, window in zip(layers, form.windows, strict=True):
        sizes += [batch | {2: "recent" if window else "whole"} for _ in tree_leaves(layer)]
    sizes += [batch for _ in carried]
    for each in step.call.sizes:
        named = ((axis, size) for axis, size in enumerate(each) if isinstance(size, str))
        sizes.append({axis: size for axis, size in named if batch or size != "batch"})
    text = probe.inputs(rows, _PAST, 1 if one_token else 3, form.device)
    gm = trace(step, (*text, text[2][:, 1:], text[0][0, -2:], state), sizes, symbols, model)
    # One token is the last resort, so conditions that torch cannot prove are tried instead.
    symbols.check(but="length" if one_token else None)
    return gm, symbols.longest("length", {"whole": LONGEST + 1}) if one_token else limit


def _graph_within(
    step: _StepModule, model: nn.Module, form: Form, context: int | None
) -> tuple[fx.GraphModule, int | None]:
    """The graph, and the longest text that it holds for."""
    # A model that slices a table by position traces only up to that table's end. If it slices from
    # the end, torch takes the whole table for a case of its own.
    *limits, last = (None,) if context is None else (None, context, context - 1)
    for limit in limits:
        with contextlib.suppress(NarrowedError):
            return _graph(step, model, form, limit)
    return _graph(step, model, form, last)


def _graph_for_drafts(
    step: _StepModule, model: nn.Module, form: Form, context: int | None
) -> tuple[fx.GraphModule, int | None] | None:
    """With logits for any number of the last tokens, if the model's code allows that."""
    step.keeps_several = True
    with contextlib.suppress(Exception):
        return _graph_within(step, model, form, context)
    step.keeps_several = False
    return None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _trace(
    model: nn.Module,
    kv_dtype: torch.dtype,
    recorder: Recorder,
    learnt: LearntCall | None,
    drafts: bool,
    sharded: bool,
) -> tuple[_StepModule, fx.GraphModule, dict[str, Any]]:
    with recorder.recording():
        twin, call, reach = (twin_of(model), learnt, None) if learnt else rehearse(model)
        drop_loops(twin)
    steady, device = None, probe.device_of(model)
    if not sharded:
        with as_if_compiling(), recorder.recording():
            steady = branches.straighten(
                twin,
                lambda trial: call(
                    trial, *probe.inputs(1, 0, 2, device), copy.deepcopy(call.empty)
                ),
            )
    writes, context = probe.Writes(twin), context_of(twin)
    # A rank may not run the whole model: that would read all of a mapped checkpoint.
    mode = shapes_only() if sharded else as_if_compiling()
    with mode, writes, recorder.recording(), probe.looking_ahead(twin) as ahead:
        cache, recurrence = find_recurrence(twin, call, call.empty, not sharded, call.one_token)
        slots, windows = layers_of(cache)
        if any(windows) and not any(map(recorder.ran, _WINDOWED_MASKS)):
            window = min(filter(None, windows))  # Only its own cache keeps it.
            is_alike = all(w == window for w, layer in zip(windows, slots, strict=True) if layer)
            if learnt and is_alike and learnt.feeds.get("position_ids") and not recurrence.carried:
                recurrence.one_token = "only its cache keeps its window"
                call = dataclasses.replace(learnt, window=window, one_token=recurrence.one_token)
            else:
                reach, windows = min(reach or window, window - 1), [0] * len(windows)
        form = Form(slots, kv_dtype, windows, recurrence.carried, device)
        step, one_token = _StepModule(twin, call, cache, recurrence), recurrence.one_token
        step.windows, steps = (
            windows,
            probe.two_steps(1 if form.carried or one_token else 3, device),
        )
        expected = probe.stateless_steps(_on_example(step, form, call), steps, [*twin.modules()])
    drafts = drafts and not (one_token or learnt)
    traced = _graph_for_drafts(step, model, form, context) if drafts else None
    try:
        traced = traced or (None if one_token else _graph_within(step, model, form, context))
    except Exception as error:
        if sharded or not (form.carried or learnt):
            raise
        traced, one_token = None, f"it exports only for one token ({_cause(error)})"
    gm, limit = traced or _graph(step, model, form, None, one_token=True)
    if one_token:
        # Its conditions leave out the shortest texts, so each of those is compared.
        steps = [probe.inputs(1, past, 1, device) for past in range(_PAST + 1)]
        theirs = _on_example(step, form, call)
        with as_if_compiling():
            expected = [theirs(*each) for each in steps]
    if not sharded:
        ours = _on_example(lambda *inputs: gm.forward(*tree_leaves(inputs))[0], form, call)
        probe.check_same(ours, steps, expected)
    facts = form._asdict() | {"limit": limit, "context": context, "one_token": one_token}
    if limit is not None and limit != context:  # The model's own loop takes the last position.
        reach = min(reach or limit, limit)
    facts |= {"steady": steady, "reread": call.reread}
    # A later turn may not be read token by token if the model would read it otherwise.
    otherwise = learnt is not None and recurrence.one_token != learnt.one_token
    whole = writes.to_buffers or bool(ahead) or otherwise
    return step, gm, facts | {"reach": reach, "whole": whole}


def trace_step(
    model: nn.Module,
    options: Options,
    kv_dtype: torch.dtype,
    recorder: Recorder,
    learnt: LearntCall | None = None,
) -> StepPlan:
    """The step is the `learnt` call, or else what a rehearsal finds for text."""
    kind = probe.device_of(model).type
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
        try:
            # A trace changes what Dynamo would see of torch and builtins.
            with compile_lock(), probe.no_draws_if_refused():
                sharded = options.mesh is not None
                trace_it = functools.partial(
                    _trace, model, kv_dtype, recorder, learnt, not sharded and kind == "cpu"
                )
                try:
                    step, gm, facts = trace_it(sharded)
                except NeedsValuesError:  # Then each rank reads all weights, this once.
                    step, gm, facts = trace_it(False)
        except UntraceableError:
            raise
        except Exception as error:  # Model code and fake tensors raise all kinds.
            raise UntraceableError(f"it does not export ({_cause(error)})") from error
        if options.mesh is not None:
            from fxlathe.generation import ranks

            ranks.describe_inputs(gm, step.model, options)
        treatments = Roots([step.model]).treatments(step.model, options, ROOT)
        lowered = pipeline.lower(gm, options, treatments, recompile=False)
        if lowered.sharded is not None:
            facts |= ranks.facts_of(lowered.graph, lowered.sharded, options.mesh, facts["slots"])
        if lowered.graph.graph.find_nodes(op="call_function", target=carry_in):
            facts["one_token"] = facts["one_token"] or "its recurrence is not one that a scan runs"
        planned, drafts = planned_for_drafts(lowered.graph, _undrafted(facts, step), kind)
    logits = planned.graph.output_node().all_input_nodes[0]
    facts |= drafts | {"sources": recorder.sources(model)}
    return tried(StepPlan.of(planned, logits, lowered, step, **facts), model)


def _undrafted(facts: dict[str, Any], step: _StepModule) -> str | None:
    reasons = {
        "a GPU's kernels round by the batch": facts["device"].type != "cpu",
        "the ranks of a mesh add up their parts by the batch": "ranks" in facts,
        "its keys depend on later tokens": facts["whole"],
        "its own generate hosts the call": isinstance(step.call, LearntCall),
        "it gives the logits of only one token a step": not step.keeps_several,
    }
    return facts["one_token"] or next((why for why, holds in reasons.items() if holds), None)
