"""Runs the blocks of a twin's encoders on plans. Equal blocks share one trace.

An encoder as a whole rarely traces: its positions and masks depend on the pictures' sizes. Its
blocks do nearly all the work, and one trace serves any depth.
"""

import contextvars
import dataclasses
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxlathe.backends.parameters import Roots
from fxlathe.compression.options import Options
from fxlathe.compression.twin import twin_of
from fxlathe.generation import fingerprint, plan_cache, sources
from fxlathe.generation.block_plan import BlockPlan, Call, is_plain, tensors_in, with_tensors
from fxlathe.generation.planning import plan_key
from fxlathe.generation.plans import ROOT
from fxlathe.kernels import native, torch_private
from fxlathe.kernels.attention import attention
from fxlathe.kernels.torch_private import COMPILED_CALL, call_uncompiled, hooks_of


class _Unread:
    """Stands for a block's number in its stack. A trace that used it would serve only one block."""

    def __eq__(self, *_: Any) -> NoReturn:
        raise TypeError("it reads its own place in the stack")

    __bool__ = __hash__ = __format__ = __eq__


class _OurAttention(TorchFunctionMode):
    """For attention that no trace holds, as within each of some pictures packed end to end."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention and len(args) == 3:
            given = {name: x for name, x in (kwargs or {}).items() if isinstance(x, Tensor) or x}
            alike = len({(x.dtype, x.shape[:2]) for x in args}) == 1 and args[0].dim() == 4
            if alike and given.keys() == {"scale"}:
                return attention(*args, given["scale"])
        return function(*args, **(kwargs or {}))


def is_stack(module: nn.Module) -> bool:
    members = module if isinstance(module, nn.ModuleList | nn.Sequential) else ()
    kinds = Counter(type(member) for member in members if any(True for _ in member.children()))
    return max(kinds.values(), default=0) > 1


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Has a call of `module` run its hooks around `forward`. Its attributes stay as they are."""
    if torch_private.dynamo_is_loaded():  # It may be running the code that calls the module.
        forward = torch.compiler.disable(forward)
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), forward=forward)
    vars(module)[COMPILED_CALL] = functools.partial(call_uncompiled, shell)


def _numbers(stack: Any) -> set[tuple[int, str]]:
    """The attributes that hold each member's place in the stack, with their modules' ids."""
    found = [
        {
            (path, name): id(module)
            for path, module in member.named_modules()
            for name, value in vars(module).items()
            if type(value) is int and value == index
        }
        for index, member in enumerate(stack)
    ]
    common = set(found[0]).intersection(*found)
    return {(each[path, name], name) for each in found for path, name in common}


def _is_watched(module: nn.Module) -> bool:
    """Whether a hook inside has to run. transformers leaves one on attention, for when asked."""
    hooks = (hook for inner in list(module.modules())[1:] for hook in hooks_of(inner))
    return torch_private.has_global_forward_hooks() or not all(
        inspect.isfunction(hook)
        and hook.__module__.startswith("transformers.")
        and inspect.getclosurevars(hook).nonlocals.get("key") == "attentions"
        for hook in hooks
    )


class Blocks:
    """Those of one twin. It serves one call, in which no code or weight changes."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        # On a mesh each rank runs all of an encoder.
        self.options = dataclasses.replace(options, mesh=None, placements=None)
        self._model, self._roots = model, Roots([model] if options.compresses else [])
        self._numbers: set[tuple[int, str]] = set()
        self._members: set[nn.Module] = set()
        self.plans: dict[str, BlockPlan] = {}
        self.sample: dict[Any, Any] | None = None
        """While this is set, only the first of equal blocks runs, and the rest give its result."""

    def install(self, module: nn.Module, in_stack: bool = False) -> None:
        """Plans the largest parts of `module` that hold no stack, when they are first called.

        Stems, heads and single layers gain only if the options have weights of theirs to pack.
        """
        inner, in_stack = list(module.modules()), in_stack or module in self._members
        if is_stack(module):
            self._numbers |= _numbers(module)
            self._members.update(module.children())
        if any(map(is_stack, inner)) or isinstance(module, nn.ModuleList):
            for child in module.children():
                self.install(child, in_stack)
        elif (in_stack and len(inner) > 1) or (self.options.compresses and _has_matrix(module)):
            replace_forward(module, functools.partial(self._forward, module, {}))

    def _forward(self, module: nn.Module, bound: dict[str, Any], /, *args: Any, **kw: Any) -> Any:
        call, tensors = (args, kw), tensors_in((args, kw))
        if not _can_plan(module, call, tensors):
            return module.forward(*args, **kw)
        form = repr(with_tensors(call, ((x.dtype, [n > 1 for n in x.shape]) for x in tensors)))
        if form not in bound:
            bound[form] = self._bind(module, call, form)
        key, plan, weights = bound[form]
        place = key, *(x.shape for x in tensors)
        if self.sample is not None and place in self.sample:
            return self.sample[place]
        if plan.fits(tensors):
            result = plan.program.run([*map(Tensor.contiguous, tensors), *weights])
        else:
            for child in module.children():
                if COMPILED_CALL not in vars(child):
                    self.install(child, in_stack=True)
            with _OurAttention():
                result = module.forward(*args, **kw)
        if self.sample is not None and module in self._members:
            self.sample[place] = result
        return result

    def _bind(self, module: nn.Module, call: Call, form: str) -> tuple[str, BlockPlan, Any]:
        bare = twin_of(module)
        for ours, theirs in zip(bare.modules(), module.modules(), strict=True):
            own = vars(ours)
            own.update({name: _Unread() for name in own if (id(theirs), name) in self._numbers})
        parts = fingerprint.parts_of(bare)
        treatments = self._roots.treatments(bare, self.options, ROOT)
        key = plan_key((fingerprint.describe(bare, parts), treatments, form), self.options, None)
        if key not in self.plans:
            plan = plan_cache.find(key, BlockPlan)
            if plan is None or not sources.unchanged(plan.sources, parts):
                from fxlathe.generation.block_tracing import trace_block  # Slow to import.

                # In a context of its own, where transformers is collecting no outputs.
                plan = contextvars.Context().run(trace_block, bare, call, self.options, treatments)
                plan_cache.keep(key, plan)
            if plan.declined:
                name, log = type(module).__name__, logging.getLogger("fxlathe")
                log.info("%s runs eagerly, and its parts on plans: %s", name, plan.declined)
            self.plans[key] = plan
        plan = self.plans[key]
        return key, plan, plan.weights(fingerprint.tensors_of(module), self._model)


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def _can_plan(module: nn.Module, call: Call, tensors: list[Tensor]) -> bool:
    modes = module.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    return (
        not (any(modes) or torch.compiler.is_compiling() or call[1].get("output_attentions"))
        and is_plain(call)
        and any(x.dtype in native.DTYPES for x in tensors)
        and all(x.numel() for x in tensors)
        and not _is_watched(module)
    )
