"""A backend that lowers as the real one does, and notes what became of each layer."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxlathe._explain.blocks import BlockSketch, left_to_torch
from fxlathe._explain.facts import Block, Layer
from fxlathe._explain.reading import Names, dense_layer, ffn_roles, packed_layer, read_layers
from fxlathe.backends import pipeline
from fxlathe.backends.devices import native_graph
from fxlathe.backends.dynamo.entry import CompiledGraph
from fxlathe.backends.fold import evaluate
from fxlathe.backends.plan.segment import Segment
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.options import Options
from fxlathe.compression.packed import PackedWeight
from fxlathe.formats.linear import kernel_name


class Survey:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self.graphs = self.plans = 0
        self.torch_ops = collections.Counter[str]()
        self._sketches: list[BlockSketch] = []
        self._layers: dict[str, Layer] = {}
        self._aliases: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(parameter), []).append(name)
        for name, weight in packed_weights(model).items():
            self._aliases.setdefault(id(weight.data), []).append(name)

    @property
    def block(self) -> Block | None:
        best = max(self._sketches, key=lambda sketch: sketch.weight, default=None)
        return None if best is None else best.block()

    def backend(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        graph = CompiledGraph(gm, example_inputs, self.options, weakref.ref(self.model))
        runs: dict[tuple[int, ...], Callable[..., Any]] = {}

        def run(*inputs: Any) -> Any:
            # After a graph break, one graph serves several layers.
            key = tuple(id(each) for each in inputs if id(each) in self._aliases)
            if key not in runs:
                runs[key] = self._lower(graph, inputs)
            return runs[key](*inputs)

        return run

    def _lower(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Callable[..., Any]:
        call, sketch, roles = graph.describe(inputs), BlockSketch(), dict[str, str]()
        layers: list[tuple[str | None, Layer]] = []

        def observe(stage: str, gm: fx.GraphModule) -> None:
            names = Names(gm.graph, inputs, self._aliases)
            sketch.add(gm, names)
            if stage == "normalised":
                roles.update(ffn_roles(gm))
            else:
                layers.extend(read_layers(gm, names, roles))

        lowered = pipeline.lower(graph.gm, self.options, call.treatments, observe=observe)
        self._sketches.append(sketch)
        planned = native_graph(lowered.graph, gradients=False) or lowered.graph
        self.plans += sum(isinstance(node.target, Segment) for node in planned.graph.nodes)
        self.torch_ops.update(left_to_torch(planned.graph))
        for node, layer in layers:
            self._note(
                dataclasses.replace(layer, fused=planned.meta.get("fused", {}).get(node, ()))
            )
        # Past the store, so that no packed copy outlives the report; unplanned, so that the FLOP
        # counter sees each op.
        folded = [evaluate(recipe, *call.operands(recipe)) for recipe in lowered.recipes]
        return lambda *inputs: lowered.graph.forward(*inputs, *folded)

    def _note(self, layer: Layer) -> None:
        earlier = self._layers.get(layer.name)
        # A weight may be met in several graphs: as a table, and then as the head.
        if earlier is None or earlier.kind in ("unmatched", "embedding"):
            self._layers[layer.name] = layer

    def layers(self) -> list[Layer]:
        """The layers in the order in which they ran, and then the weights that no graph read."""
        found = [self._with_reason(layer) for layer in self._layers.values()]
        weights: dict[str, Any] = {**dict(self.model.named_parameters())}
        weights.update(packed_weights(self.model))
        for name, *_ in self._aliases.values():
            if name not in self._layers and len(weights[name].shape) > 1:
                found.append(_outside_graphs(name, weights[name]))
        return found

    def _with_reason(self, layer: Layer) -> Layer:
        if layer.reason or layer.on_kernels or not layer.dense_bytes:
            return layer
        names = next((names for names in self._aliases.values() if layer.name in names), ())
        if (glob := self.options.override_for(names)) and self.options.overrides[glob] is None:
            return dataclasses.replace(layer, reason=f"the override {glob!r} keeps it dense")
        if layer.kind == "embedding" and self.options.format_for(names):
            reason = "a lookup reads few rows, so only fxlathe.compress packs its table"
            return dataclasses.replace(layer, reason=reason)
        return layer


def _outside_graphs(name: str, weight: Tensor | PackedWeight) -> Layer:
    reason = "no graph read it: it is unused for these inputs, or ran outside Dynamo"
    if isinstance(weight, Tensor):
        return dataclasses.replace(dense_layer(name, weight), reason=reason)
    layouts = [weight.layout] * (weight.data.numel() // weight.layout.nbytes)
    layer = packed_layer(dense_layer(name, weight.data), layouts, torch.float32)
    kernel = kernel_name(weight.layout)
    return dataclasses.replace(layer, shape=weight.shape, kernel=kernel, reason=reason)
