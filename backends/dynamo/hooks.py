"""Steps in while Dynamo traces a frame for this backend, which is before Dynamo calls it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxlathe.backends.dynamo.entry import backend, compile_graph
from fxlathe.backends.dynamo.growth import Growth
from fxlathe.backends.dynamo.repeats.tracing import Repeats
from fxlathe.kernels.torch_private import backend_of, dynamo, dynamo_logs


def knows_tracer() -> bool:
    """The hooks use the tracer's own objects, so any other release of torch goes without them."""
    return torch.__version__.startswith("2.13.")


@functools.cache
def watch_frames() -> None:
    """Frames for any other backend are traced as before."""
    kind = dynamo().symbolic_convert.InstructionTranslator
    original = kind.run

    def run(translator: Any) -> Any:
        function = backend_of(translator.output.compiler_fn)[0]
        is_ours = function is backend or getattr(function, "func", None) is compile_graph
        if not is_ours or dynamo().config.nested_graph_breaks:
            return original(translator)
        with _without_logs(), _hooks(translator):
            return original(translator)

    if knows_tracer():
        kind.run = run


@contextlib.contextmanager
def _hooks(translator: Any) -> Iterator[None]:
    """Dynamo's lock keeps other threads from compiling meanwhile."""
    repeats, tracer = Repeats(translator), dynamo().symbolic_convert.InstructionTranslatorBase
    builder, effects = dynamo().variables.builder.VariableBuilder, dynamo().side_effects.SideEffects
    with (
        _around(tracer, "call_function", repeats.call_function),
        _around(tracer, "step", repeats.step),
        _around(effects, "mutation", repeats.mutation),
        _around(effects, "store_attr", repeats.store_attr),
        _around(effects, "load_attr", repeats.load_attr),
        _around(ShapeEnv, "create_symbol", repeats.create_symbol),
        _around(builder, "__call__", repeats.input),
        _around(builder, "__call__", Growth(translator).input),
    ):
        yield


@contextlib.contextmanager
def _around(kind: type, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    original = getattr(kind, name)
    setattr(kind, name, lambda *args, **kwargs: hook(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(kind, name, original)


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Dynamo words these messages, a tenth of a trace's time, even if nobody reads them."""
    if dynamo_logs() or dynamo().config.side_effect_replay_policy != "info":
        yield
        return
    tracer = dynamo().symbolic_convert.InstructionTranslatorBase
    with (
        dynamo().config.patch(side_effect_replay_policy="silent"),
        _around(tracer, "get_line_of_code_header", lambda *_, **__: ""),
    ):
        yield
