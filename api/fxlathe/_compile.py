"""`fxlathe.compile` and `fxlathe.refresh`."""

import functools
import weakref
from typing import Any, TypeVar

from torch import nn

from fxlathe.backends import store
from fxlathe.backends.dynamo.capture import after_first_call, checked_root, compile_in_place
from fxlathe.backends.dynamo.entry import backend_options, compile_graph, compiled_options
from fxlathe.backends.dynamo.left_dense import check_model
from fxlathe.backends.loops import pack_loops
from fxlathe.compression.grouping import drop_loops
from fxlathe.compression.modules import packed_weights

Model = TypeVar("Model", bound=nn.Module)

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile(
    model: Model,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **options: Any,
) -> Model:
    """Compiles `model` in place with the fxlathe backend, and returns it.

    Unlike `model.compile(backend="fxlathe")`, this captures torch's own modules such as
    `nn.Sequential`, and shares no limit on recompiles with other models. `dynamic`, `fullgraph`
    and `mode` are those of `torch.compile`.
    """
    from fxlathe.backends.dynamo.hooks import watch_frames  # It imports Dynamo.

    root = checked_root(model, "compile")
    parsed = backend_options(options, root)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}.")
    refresh(root)  # Frees what earlier options packed.
    backend = functools.partial(compile_graph, options=parsed, root=weakref.ref(root), mode=mode)
    # Code that Dynamo skips, after a break or too many recompiles, would get no transform.
    fullgraph = fullgraph or parsed.hadamard == "prerotated"
    if parsed.compresses or packed_weights(root):
        drop_loops(root)
    watch_frames()
    compile_in_place(root, backend, dynamic=dynamic, fullgraph=fullgraph)
    pack_loops(root, compiled_options)
    if parsed.mesh is not None:
        from fxlathe.backends.mesh.call import accept_dtensors  # Slow to import.

        accept_dtensors(root)
    after_first_call(root, functools.partial(check_model, options=parsed))
    return model


def refresh(model: nn.Module) -> None:
    """Frees `model`'s packed copies, so that the next call packs its weights again."""
    root = checked_root(model, "refresh")
    store.forget([*root.parameters(), *root.buffers()])
