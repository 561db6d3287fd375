"""A backend that lowers as the real one does, and notes what became of each layer."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from fxlathe._explain.drawing import left_to_torch, repeated_block, steps_of
from fxlathe._explain.layers import Layer, Names, ffn_roles, layers_of, read_layers
from fxlathe._explain.report import Note, Report
from fxlathe.backends import pipeline
from fxlathe.backends.devices import native_graph
from fxlathe.backends.dynamo.entry import CompiledGraph
from fxlathe.backends.fold import evaluate
from fxlathe.backends.loops import release_looped
from fxlathe.backends.parameters import Roots
from fxlathe.backends.plan.segment import Segment
from fxlathe.formats.table import FORMATS, GRIDS
from fxlathe.passes.graphs import attribute, history

_UNREAD = "no graph read it: it is unused for these inputs, or ran outside Dynamo"
_LOOKED_UP = "a lookup reads few rows, so only fxlathe.compress packs its table"


class RecordingBackend:
    def __init__(self, model: nn.Module, report: Report) -> None:
        self._model, self._report, self._roots = model, report, Roots([model])
        self._layers: dict[str, Layer] = {}
        self._linears_drawn = -1

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self._report.graphs += 1
        graph = CompiledGraph(gm, example_inputs, self._report.options, weakref.ref(self._model))
        runs: dict[tuple[int, ...], Callable[..., Any]] = {}

        def run(*inputs: Any) -> Any:
            # After a graph break, one graph serves several layers.
            key = tuple(id(each) for each in inputs if id(each) in self._roots.names)
            if key not in runs:
                runs[key] = self._lower(graph, graph.named(inputs))
            return runs[key](*inputs)

        return run

    def _lower(self, graph: CompiledGraph, named: dict[str, Any]) -> Callable[..., Any]:
        report, names, seen = self._report, Names(named, self._roots.names), dict[str, Any]()

        def observe(stage: str, gm: fx.GraphModule) -> None:
            if stage == "normalised":
                seen.update(roles=ffn_roles(gm), block=repeated_block(gm))
            else:
                seen["layers"] = read_layers(gm, self._model, names, seen["roles"])
            seen[stage] = steps_of(gm.graph, seen["block"], names)

        treatments = graph.treatments(self._roots, named)
        lowered = pipeline.lower(graph.gm, report.options, treatments, observe=observe)
        linears = sum(step.title.endswith("linear") for step in seen["normalised"])
        if seen["normalised"] and linears > self._linears_drawn:
            self._linears_drawn, report.block = linears, names.module(seen["block"])
            report.drawings = {"Before": seen["normalised"], "After": seen["packed"]}
        planned = native_graph(lowered.graph, gradients=False) or lowered.graph
        report.native_plans += sum(isinstance(node.target, Segment) for node in planned.graph.nodes)
        report.torch_ops.update(left_to_torch(planned.graph))
        for decline in history(planned).declines if planned is not lowered.graph else ():
            where = names.module(decline.module) or "the model"
            if (note := Note(where, f"{decline.rule}: {decline.reason}")) not in report.not_fused:
                report.not_fused.append(note)
        for node, layer in seen["layers"]:
            layer.fused = planned.meta.get("fused", {}).get(node, ())
            # A weight may be met in several graphs: as a table, and then as the head.
            if self._layers.get(layer.name, Layer("")).kind in ("unmatched", "embedding"):
                self._layers[layer.name] = layer
        # Past the store, so that no packed copy outlives the report; unplanned, so that the FLOP
        # counter sees each op.
        folded = [evaluate(each, *self._roots.operands(each, named)) for each in lowered.recipes]
        return lambda *inputs: lowered.graph.forward(*inputs, *folded)

    def layers(self) -> list[Layer]:
        """The layers in the order in which they ran, and then the weights that no graph read."""
        blanks = layers_of(self._model)
        for names in self._roots.names.values():
            if layer := self._layers.get(names[0]):
                layer.reason = layer.reason or self._why_dense(layer, names)
            elif (layer := blanks.get(names[0])) and len(layer.shape or ()) > 1:
                self._layers[layer.name], layer.reason = layer, _UNREAD
                weight = attribute(self._model, layer.name)
                if self._report.options.compresses and (layout := release_looped(weight)):
                    layer.store_as([layout] * len(weight))
                    layer.kind, layer.reason = "experts", None
                format = (FORMATS | GRIDS).get(layer.format or "")
                layer.kernel = format.kernel if format else "torch"
        return list(self._layers.values())

    def _why_dense(self, layer: Layer, names: list[str]) -> str | None:
        options = self._report.options
        if layer.on_kernels:
            return None
        if (glob := options.override_for(names)) and options.overrides[glob] is None:
            return f"the override {glob!r} keeps it dense"
        return _LOOKED_UP if layer.kind == "embedding" and options.format_for(names) else None
