"""The `torch.compile` entry.

One Dynamo graph serves every instance of a class, and parameters arrive as its inputs. So nothing
here holds a parameter: each call looks up the folded weights of those that it is given.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxlathe.backends import pipeline, store
from fxlathe.backends.devices import runnable
from fxlathe.backends.dynamo.guards import flatten_guards
from fxlathe.backends.dynamo.left_dense import TRAINABLE, warn_if_most, warn_once
from fxlathe.backends.dynamo.repairs import fix_floats, zero_padding
from fxlathe.backends.parameters import (
    NEEDS_GRADIENT,
    Roots,
    Treatment,
    may_need_gradients,
    read_with_gradients,
    why_live,
)
from fxlathe.compression.options import Options
from fxlathe.kernels import torch_private
from fxlathe.passes.graphs import dotted
from fxlathe.passes.program import Program

Runnable = Callable[..., Any]

_LOOKUPS = (torch.nn.functional.embedding, torch.embedding, torch.ops.aten.embedding.default)


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Runnable:
    """`torch.compile(backend="fxlathe")`. Inductor's modes are accepted, and change nothing."""
    return compile_graph(gm, example_inputs, backend_options(options))


def backend_options(given: Mapping[str, Any] | None) -> Options:
    options = Options.parse(given)
    if options.bits is not None:
        raise ValueError(
            "bits needs calibration data, which torch.compile cannot take. Call "
            "fxlathe.compress(model, bits=..., calibration=...), and then compile with no options."
        )
    return options


def compiled_options(model: nn.Module) -> Options:
    """The options that fxlathe compiled `model` with, if it did."""
    function, given = torch_private.compiled_backend(model)
    if getattr(function, "func", None) is compile_graph:
        options: Options = function.keywords["options"]
        return options
    return backend_options(given if function is backend else None)


def compile_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    root: weakref.ref[nn.Module] | None = None,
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
    compiled = CompiledGraph(gm, example_inputs, options, root)
    # Now, while Dynamo still collects guards, and so that a bad override fails here.
    variant = compiled.variant(compiled.describe(example_inputs).treatments)
    flatten_guards()
    return compiled if options.compresses or variant.recipes else variant.run


class CallParameters(NamedTuple):
    """The parameters of one call, each under its `meta["source"]` in the graph."""

    roots: Roots
    tensors: dict[str, Tensor]
    treatments: dict[str, Treatment]

    def name(self, source: str) -> str:
        """The user's name for a parameter."""
        return self.roots.names.get(id(self.tensors[source]), [source])[0]

    def operands(self, program: Program) -> tuple[list[Tensor], str]:
        """The tensors that a folded weight is computed from, and the name of the first."""
        return [self.tensors[source] for source in program.inputs], self.name(program.inputs[0])


class _Variant(NamedTuple):
    run: Runnable
    recipes: tuple[Program, ...]


class CompiledGraph:
    """A Dynamo graph, lowered once for each way in which the options treat its parameters.

    There are several if, after a graph break, layers with different overrides share the graph.
    """

    def __init__(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Options,
        root: weakref.ref[nn.Module] | None,
    ) -> None:
        self.gm, self.options, self._root = gm, options, root
        self._variants: dict[tuple[Treatment, ...], _Variant] = {}
        self._positions: dict[str, int] = {}
        self._live: dict[str, str | None] = {}
        self._looked_up: set[str] = set()
        with_gradients = read_with_gradients(gm.graph)
        self._gradients = may_need_gradients(gm.graph, with_gradients)
        if options.mesh is not None:
            from fxlathe.backends.mesh.call import prepare  # Slow to import.

            prepare(gm, example_inputs, options, self._modules(), gradients=self._gradients)
        cuts = options.split or options.mesh is not None
        for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
            example, source = example_inputs[position], dotted(torch_private.source_of(node))
            # Only a cut computes anything from a compressed module's buffers.
            if isinstance(example, nn.Parameter) or (cuts and source.endswith("_packed")):
                source = source if source and source not in self._positions else node.name
                node.meta.update(source=source, is_parameter=True)
                self._positions[source] = position
                self._live[source] = why_live(example, node in with_gradients)
                if any(user.target in _LOOKUPS for user in node.users):
                    self._looked_up.add(source)
        self._watched = [at for name, at in self._positions.items() if self._live[name] is None]
        self._folded: list[int] = []
        """The inputs of which a variant takes a copy."""

    def __call__(self, *inputs: Any) -> Any:
        watched = [inputs[position] for position in self._watched]
        read = [inputs[position] for position in self._folded]
        run, folded = store.bindings.get(self, watched, lambda: self._bind(inputs), read=read)
        return run(*inputs, *folded)

    def _modules(self) -> list[nn.Module]:
        root = None if self._root is None else self._root()
        return torch_private.compiled_modules() if root is None else [root]

    def describe(self, inputs: Sequence[Any]) -> CallParameters:
        """Finds the parameters among `inputs`, and picks a format for each."""
        options, roots = self.options, Roots(self._modules())
        tensors = {source: inputs[position] for source, position in self._positions.items()}
        call = CallParameters(roots, tensors, {})
        if options.overrides and (roots.modules or tensors):
            options.check_overrides([*roots.all_names(), *map(call.name, tensors)])
        for source, tensor in tensors.items():
            format = roots.format_of(tensor, options, source, looked_up=source in self._looked_up)
            call.treatments[source] = Treatment(format, self._live[source])
        return call

    def variant(self, treatments: dict[str, Treatment]) -> _Variant:
        key = tuple(treatments.values())
        if key not in self._variants:
            lowered = pipeline.lower(self.gm, self.options, treatments)
            run = runnable(lowered.graph, gradients=self._gradients)
            if lowered.sharded is not None:
                from fxlathe.backends.mesh.call import ShardedCall

                run = ShardedCall(run, lowered.sharded, self.gm.graph, self.options.mesh)
            self._variants[key] = _Variant(run, lowered.recipes)
            read = (self._positions[name] for each in lowered.recipes for name in each.inputs)
            self._folded = sorted({*self._folded, *read})
        return self._variants[key]

    def _bind(self, inputs: Sequence[Any]) -> tuple[Runnable, list[Tensor]]:
        call = self.describe(inputs)
        variant = self.variant(call.treatments)
        self._warn_if_dense(call, variant)
        profiles = store.profiles_for(variant.recipes, call.roots.modules)
        folded = [store.fetch(each, *call.operands(each), profiles) for each in variant.recipes]
        return variant.run, folded

    def _warn_if_dense(self, call: CallParameters, variant: _Variant) -> None:
        owner = call.roots.modules[0] if call.roots.modules else self
        packed = {source for recipe in variant.recipes for source in recipe.inputs}
        dense = []
        for source, treatment in call.treatments.items():
            if treatment.format is None or call.tensors[source].dim() < 2 or source in packed:
                continue
            if treatment.live == NEEDS_GRADIENT:
                warn_once(owner, TRAINABLE)
            elif source not in self._looked_up:
                dense.append(call.tensors[source])
        if dense:
            warn_if_most(owner, dense, call.roots.matrices(), call.tensors.values())
