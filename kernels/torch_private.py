"""Everything that fxlathe takes from torch's private modules, so that an upgrade has one stop."""

import inspect
import sys
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "tree_leaves",
    "tree_map_only",
]


def original_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside what `torch.compile(module)` returns; any other module as it is."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    while eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def compiled_modules() -> list[torch.nn.Module]:
    """The module whose compiled call is running, or else those that the compiled function sees."""
    frame = inspect.currentframe()
    while frame is not None and not (
        frame.f_code.co_name == "compile_wrapper"
        and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"
    ):
        frame = frame.f_back
    if frame is None:
        return []
    called = frame.f_locals
    function = inspect.unwrap(called["fn"], stop=lambda each: hasattr(each, "__self__"))
    candidates: list[Any] = [getattr(function, "__self__", function)]
    if inspect.isfunction(function):
        scope = inspect.getclosurevars(function)
        for values in (called["kwargs"], scope.nonlocals, scope.globals):
            candidates += values.values()
        candidates += called["args"]
    modules = (each for each in candidates if isinstance(each, torch.nn.Module))
    return list({id(module): module for module in map(original_module, modules)}.values())


def compiled_backend(module: torch.nn.Module) -> tuple[Any, Any]:
    """The backend and the options that `module` was compiled with, or two Nones."""
    call = module.forward if "_orig_mod" in module._modules else module._compiled_call_impl
    while hasattr(call, "compiled"):  # Behind `after_first_call` or `accept_dtensors`.
        call = call.compiled  # type: ignore[union-attr]
    scope = inspect.getclosurevars(call).nonlocals if inspect.isfunction(call) else {}
    wrapper = getattr(scope.get("self"), "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(wrapper, "compiler_fn", None), getattr(wrapper, "kwargs", {}).get("options")


def has_global_forward_hooks() -> bool:
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def graph_break_log() -> list[Any]:
    """The list to which Dynamo adds each graph break, with its `reason` and `user_stack`."""
    from torch._dynamo.utils import graph_break_reasons

    return graph_break_reasons


def graph_break_after(gm: torch.fx.GraphModule) -> str | None:
    """The reason for the graph break that ends one of Dynamo's graphs, if one does."""
    ending: Any = getattr(gm, "compile_subgraph_reason", None)
    return str(ending.reason).strip().partition("\n")[0] if ending and ending.graph_break else None
