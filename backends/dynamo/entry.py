"""The `torch.compile` entry.

One Dynamo graph serves every instance of a class, and parameters arrive as its inputs. So nothing
here holds a parameter: each call looks up the folded weights of those that it is given.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from fxlathe.backends import pipeline, store
from fxlathe.backends.devices import runnable
from fxlathe.backends.dynamo.guards import flatten_guards
from fxlathe.backends.dynamo.left_dense import check_graph
from fxlathe.backends.dynamo.repairs import fix_floats, zero_padding
from fxlathe.backends.loops import pack_loops
from fxlathe.backends.parameters import Roots, Treatment, find_gradients, why_live
from fxlathe.compression.modules import weight_names
from fxlathe.compression.options import Options
from fxlathe.kernels import torch_private
from fxlathe.passes.graphs import dotted
from fxlathe.passes.program import Program

Runnable = Callable[..., Any]
Variant = tuple[Runnable, tuple[Program, ...]]
Root = weakref.ref[nn.Module]

_LOOKUPS = (torch.nn.functional.embedding, torch.embedding, torch.ops.aten.embedding.default)


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Runnable:
    """`torch.compile(backend="fxlathe")`. `mode` is Inductor's, and changes nothing on the CPU."""
    return compile_graph(gm, example_inputs, backend_options(options), mode=mode)


def backend_options(given: Mapping[str, Any] | None, model: nn.Module | None = None) -> Options:
    options = Options.parse(given)
    if options.bits is not None:
        raise ValueError(
            "bits needs calibration data, which torch.compile cannot take. Call "
            "fxlathe.compress(model, bits=..., calibration=...), and then compile with no options."
        )
    if model is not None:
        options.check_overrides(weight_names(model))
    return options


def compiled_options(model: nn.Module) -> Options:
    """The options that fxlathe compiled `model` with, if it did."""
    function, given = torch_private.compiled_backend(model)
    if getattr(function, "func", None) is compile_graph:
        return cast(Options, function.keywords["options"])
    return backend_options(given if function is backend else None)


def compile_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    root: Root | None = None,
    mode: str | None = None,
) -> Runnable:
    """What Dynamo calls in place of `gm`. Without a `root`, the call stack tells the model."""
    if options.hadamard == "prerotated" and (cause := torch_private.graph_break_after(gm)):
        raise ValueError(
            "hadamard='prerotated' needs the model in one graph, since an FFN that a graph break "
            "cuts would get no transform. Remove the break, or compile each FFN on its own. "
            f"The break: {cause}"
        )
    fix_floats(gm)
    zero_padding(gm)
    compiled = CompiledGraph(gm, example_inputs, options, root, mode)
    # Now, while Dynamo still collects guards, and so that a bad override fails here.
    treatments = compiled.treatments(compiled.roots(), compiled.named(example_inputs))
    run, recipes = compiled.variant(treatments)
    flatten_guards()
    return compiled if options.compresses or recipes else run


class CompiledGraph:
    """A Dynamo graph, lowered once for each way in which the options treat its parameters.

    There are several if, after a graph break, layers with different overrides share the graph.
    """

    def __init__(
        self,
        gm: fx.GraphModule,
        examples: Sequence[Any],
        options: Options,
        root: Root | None,
        mode: str | None = None,
    ) -> None:
        self.gm, self._options, self._root, self._mode = gm, options, root, mode
        self._variants: dict[tuple[Treatment, ...], Variant] = {}
        with_gradients, self._gradients = find_gradients(gm.graph)
        if options.mesh is not None:
            from fxlathe.backends.mesh.call import prepare  # Slow to import.

            prepare(gm, examples, options, self.roots().modules, gradients=self._gradients)
        self._sources: list[str] = []
        self._live: dict[str, str | None] = {}
        cuts = options.split or options.mesh is not None
        for node, example in zip(gm.graph.find_nodes(op="placeholder"), examples, strict=True):
            source = dotted(torch_private.source_of(node))
            node.meta["source"] = node.name if source in ("", *self._sources) else source
            self._sources.append(node.meta["source"])
            # Only a cut computes anything from a compressed module's buffers.
            if isinstance(example, nn.Parameter) or (cuts and source.endswith("_packed")):
                node.meta["is_parameter"] = True
                self._live[node.meta["source"]] = why_live(example, node in with_gradients)
        lookups = (node for node in gm.graph.nodes if node.target in _LOOKUPS)
        self._looked_up = {x.meta.get("source") for node in lookups for x in node.all_input_nodes}
        self._watched = [self._sources.index(x) for x, live in self._live.items() if not live]
        self._folded: list[int] = []
        """The inputs of which a variant takes a copy."""

    def __call__(self, *inputs: Any) -> Any:
        watched = [inputs[position] for position in self._watched]
        read = [inputs[position] for position in self._folded]
        run, folded = store.bindings.get(self, watched, lambda: self._bind(inputs), read=read)
        return run(*inputs, *folded)

    def roots(self) -> Roots:
        root = None if self._root is None else self._root()
        return Roots(torch_private.compiled_modules() if root is None else [root])

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The inputs of a call, each under its `meta["source"]`."""
        return dict(zip(self._sources, inputs, strict=True))

    def treatments(self, roots: Roots, named: Mapping[str, Any]) -> dict[str, Treatment]:
        if roots.modules or self._live:
            unnamed = (source for source in self._live if id(named[source]) not in roots.names)
            self._options.check_overrides(itertools.chain(*roots.names.values(), unnamed))
        return {
            x: Treatment(roots.format_of(named[x], self._options, x, x in self._looked_up), live)
            for x, live in self._live.items()
        }

    def variant(self, treatments: dict[str, Treatment]) -> Variant:
        key = tuple(treatments.values())
        if key not in self._variants:
            lowered = pipeline.lower(self.gm, self._options, treatments)
            run = runnable(lowered.graph, gradients=self._gradients, mode=self._mode)
            if lowered.sharded is not None:
                from fxlathe.backends.mesh.call import ShardedCall

                run = ShardedCall(run, lowered.sharded, self.gm.graph, self._options.mesh)
            self._variants[key] = run, lowered.recipes
            read = (self._sources.index(x) for each in lowered.recipes for x in each.inputs)
            self._folded = sorted({*self._folded, *read})
        return self._variants[key]

    def _bind(self, inputs: Sequence[Any]) -> tuple[Runnable, list[Tensor]]:
        roots, named = self.roots(), self.named(inputs)
        run, recipes = self.variant(treatments := self.treatments(roots, named))
        packed = {source for recipe in recipes for source in recipe.inputs}
        check_graph(self, roots, named, treatments, packed | self._looked_up)
        for model in roots.modules:
            pack_loops(model, compiled_options)
        profiles = store.profiles_for(recipes, roots.modules)
        return run, [store.fetch(each, *roots.operands(each, named), profiles) for each in recipes]
