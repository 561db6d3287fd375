"""Packs the experts that a Python loop picks. Dynamo leaves such a loop out of every graph.

There the stack gets the stand-in that `compress` uses, which reads a packed copy from the store.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxlathe.backends import store
from fxlathe.backends.parameters import Roots, why_live
from fxlathe.compression.options import Options
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.proxy import WeightProxy
from fxlathe.compression.sources import Source, Tap, View, Weight
from fxlathe.formats.layout import Layout
from fxlathe.formats.pack import pack
from fxlathe.kernels import torch_private
from fxlathe.passes.program import OpCall, Program, Ref


def pack_loops(model: nn.Module, options_of: Callable[[nn.Module], Options]) -> None:
    """For a model that is compiled in place. `options_of` tells its options at each call."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def mode(module: nn.Module) -> Any:
        compiled = torch_private.compiled_modules()
        if not compiled or not (options := options_of(model)).compresses:
            return contextlib.nullcontext()
        return _Picks(model, options, _stacks_of(module))

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with mode(module):
            return uncompiled(module, *args, **kwargs)

    uncompiled = torch.compiler.disable(torch_private.call_uncompiled, recursive=False)
    for module in filter(_stacks_of, model.modules()) if options_of(model).compresses else ():
        earlier = getattr(module, torch_private.COMPILED_CALL)
        if earlier is None or getattr(earlier, "__module__", None) == __name__:
            # Wherever Dynamo traces a submodule whole, it passes over this.
            setattr(module, torch_private.COMPILED_CALL, types.MethodType(call, module))


def release_looped(stack: Tensor) -> Layout | None:
    """Frees the copy of a stack that was packed for a loop, if one was, and gives its layout."""
    for source in store.bindings.values([stack]):
        if isinstance(source, PackedWeight):
            store.forget([stack])
            return source.layout
    return None


def _stacks_of(module: nn.Module) -> list[nn.Parameter]:
    own = (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
    return [each for each in own if each.dim() == 3 and each.is_floating_point() and each.numel()]


@dataclasses.dataclass(eq=False)
class _Picks(TorchFunctionMode):
    """Outside of graphs, makes `stack[expert]` a stand-in."""

    model: nn.Module
    options: Options
    stacks: list[nn.Parameter]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and func is Tensor.__getitem__ and self._takes(*args):
            stack, expert = args
            tap = Tap(Weight([], stack), self._linear)
            return WeightProxy("experts", tap, stack.shape, stack.dtype, stack.device)[int(expert)]
        return func(*args, **(kwargs or {}))

    def _takes(self, stack: Tensor, index: object) -> bool:
        if not any(stack is own for own in self.stacks) or why_live(stack, torch.is_grad_enabled()):
            return False
        return type(index.item() if isinstance(index, Tensor) and not index.dim() else index) is int

    def _linear(self, weight: Weight, x: Tensor, view: View, bias: Tensor | None) -> Tensor:
        weight.note_product(view)
        make = functools.partial(self._source, weight)
        source: Source = store.bindings.get(weight.form, [weight.parameter], make, self.options)
        return (source or weight).linear(x, view, bias)

    def _source(self, weight: Weight) -> Source | None:
        roots, stack, transposed = Roots([self.model]), weight.parameter, weight.form.transposed
        if (format := roots.format_of(stack, self.options)) is None:
            return None
        layout = weight.layout(format, self.options.rotate)
        # As in a graph, so that both share one copy.
        calls = [OpCall(torch.ops.aten.transpose.int, (Ref(0), 1, 2), {})] * transposed
        calls.append(OpCall(pack, (Ref(len(calls)), str(layout)), {}))
        program = Program((roots.names[id(stack)][0],), tuple(calls), Ref(len(calls)))
        data = store.fetch(program, [stack], None, store.profiles_for([program], [self.model]))
        return PackedWeight(layout, data, transposed)


torch_private.never_compiled(_Picks.__torch_function__)
