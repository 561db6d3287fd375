"""A backend that lowers as the real one does, and notes what became of each layer."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from fxlathe._explain.blocks import Block, boxes_of, left_to_torch, repeated_block
from fxlathe._explain.layers import Layer, Names, ffn_roles, read_layers, weights_of
from fxlathe._explain.report import Note
from fxlathe.backends import pipeline
from fxlathe.backends.devices import native_graph
from fxlathe.backends.dynamo.entry import CompiledGraph
from fxlathe.backends.fold import evaluate
from fxlathe.backends.plan.segment import Segment
from fxlathe.compression.options import Options
from fxlathe.passes.graphs import history

_UNREAD = "no graph read it: it is unused for these inputs, or ran outside Dynamo"
_LOOKED_UP = "a lookup reads few rows, so only fxlathe.compress packs its table"


class RecordingBackend:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options, self._weights = model, options, weights_of(model)
        self._layers: dict[str, Layer] = {}
        self.graphs = self.plans = 0
        self.torch_ops = collections.Counter[str]()
        self.blocks: list[Block] = []
        self.not_fused: list[Note] = []

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        graph = CompiledGraph(gm, example_inputs, self._options, weakref.ref(self._model))
        runs: dict[tuple[int, ...], Callable[..., Any]] = {}

        def run(*inputs: Any) -> Any:
            # After a graph break, one graph serves several layers.
            key = tuple(id(each) for each in inputs if id(each) in self._weights)
            if key not in runs:
                runs[key] = self._lower(graph, inputs)
            return runs[key](*inputs)

        return run

    def _lower(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Callable[..., Any]:
        call, seen = graph.describe(inputs), dict[str, Any]()

        def observe(stage: str, gm: fx.GraphModule) -> None:
            names = seen["names"] = Names(gm.graph, inputs, self._weights)
            if stage == "normalised":
                seen.update(roles=ffn_roles(gm), block=repeated_block(gm))
            else:
                seen["layers"] = read_layers(gm, names, seen["roles"])
            seen[stage] = boxes_of(gm.graph, seen["block"], names)

        lowered = pipeline.lower(graph.gm, self._options, call.treatments, observe=observe)
        module = seen["names"].module
        self.blocks.append(Block(module(seen["block"]), seen["normalised"], seen["packed"]))
        planned = native_graph(lowered.graph, gradients=False) or lowered.graph
        self.plans += sum(isinstance(node.target, Segment) for node in planned.graph.nodes)
        self.torch_ops.update(left_to_torch(planned.graph))
        for decline in history(planned).declines if planned is not lowered.graph else ():
            where = module(decline.module) or "the model"
            self.not_fused.append(Note(where, f"{decline.rule}: {decline.reason}"))
        for node, layer in seen["layers"]:
            layer.fused = planned.meta.get("fused", {}).get(node, ())
            # A weight may be met in several graphs: as a table, and then as the head.
            if self._layers.get(layer.name, Layer("")).kind in ("unmatched", "embedding"):
                self._layers[layer.name] = layer
        # Past the store, so that no packed copy outlives the report; unplanned, so that the FLOP
        # counter sees each op.
        folded = [evaluate(recipe, *call.operands(recipe)) for recipe in lowered.recipes]
        return lambda *inputs: lowered.graph.forward(*inputs, *folded)

    def layers(self) -> list[Layer]:
        """The layers in the order in which they ran, and then the weights that no graph read."""
        for weight in self._weights.values():
            if layer := self._layers.get(weight.names[0]):
                layer.reason = layer.reason or self._why_dense(layer, weight.names)
            elif weight.value.dim() > 1:
                layer = self._layers[weight.names[0]] = weight.layer()
                layer.kernel = weight.layout.spec.kernel if weight.layout else "torch"
                layer.reason = _UNREAD
        return list(self._layers.values())

    def _why_dense(self, layer: Layer, names: list[str]) -> str | None:
        if layer.on_kernels:
            return None
        if (glob := self._options.override_for(names)) and self._options.overrides[glob] is None:
            return f"the override {glob!r} keeps it dense"
        return _LOOKED_UP if layer.kind == "embedding" and self._options.format_for(names) else None
