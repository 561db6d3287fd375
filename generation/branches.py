"""Makes arithmetic of a module that looks at its positions before it encodes them.

Dynamic RoPE and LongRoPE pick their frequencies by the largest position, and keep them in a buffer.
A trace holds neither a branch on a tensor nor such a state. So each call runs every path, each on a
copy of the module that is then dropped, and `torch.where` picks among their results.
"""

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxlathe.compression.twin import twin_of
from fxlathe.generation import probe
from fxlathe.generation.errors import UntraceableError
from fxlathe.kernels.torch_private import tree_leaves, tree_map, tree_map_only

_MOST_BRANCHES, _LONGEST = 4, 2**30


class _Path(TorchFunctionMode):
    """Answers each test of a tensor's truth: as it is told, and after that with False."""

    def __init__(self, answers: tuple[bool, ...]) -> None:
        super().__init__()
        self._answers, self.tests = iter(answers), list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        self.tests.append(args[0].reshape(()).bool())
        if len(self.tests) > _MOST_BRANCHES:
            raise UntraceableError("it branches on too many tensors")
        return next(self._answers, False)


def _all_paths(run: Callable[[], Any], answers: tuple[bool, ...] = ()) -> Any:
    with _Path(answers) as path:
        result = run()
    for at in reversed(range(len(answers), len(path.tests))):
        taken = _all_paths(run, (*answers, *[False] * (at - len(answers)), True))
        result = tree_map(functools.partial(torch.where, path.tests[at]), taken, result)
    return result


@dataclasses.dataclass(eq=False)
class _Stateless:
    """A forward for `module` that always starts from the state that a short text leaves."""

    module: nn.Module
    settled: nn.Module
    sources: dict[str, str]
    """For each buffer of `settled`, the one of `module` that has its values."""

    def copy(self) -> nn.Module:
        copy = twin_of(self.settled)
        for name, source in self.sources.items():
            setattr(copy, name, getattr(self.module, source).clone())
        return copy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _all_paths(lambda: self.copy().forward(*args, **kwargs))


def _at(forward: Callable[..., Any], call: Any, *positions: int) -> Tensor:
    """The results for other positions, flat. Any that read the call's floats are NaN."""

    def changed(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return torch.full_like(x, math.nan)
        return x.new_tensor(positions).expand(*x.shape[:-1], -1)

    args, kwargs = tree_map_only(Tensor, changed, call)
    return torch.cat([x.flatten() for x in tree_leaves(forward(*args, **kwargs))])


def _steady_length(stateless: _Stateless, call: Any) -> int | None:
    """The longest text in which no position's result depends on a later one. None for any.

    Raises unless the module's state means nothing while a text grows.
    """

    def looks_ahead(last: int) -> bool:
        forward = stateless.copy().forward
        alone, both, later = (_at(forward, call, *x) for x in ((1, 1), (1, last), (last, last)))
        return not ((both == alone) | (both == later)).all()

    steady = bisect.bisect_left(range(_LONGEST), True, 2, key=looks_ahead)
    stateful = stateless.copy().forward
    for position in sorted({1, 2, steady - 1, steady, steady + 1, 2 * steady}):
        if not torch.equal(_at(stateful, call, position), _at(stateless, call, position)):
            raise UntraceableError("its state counts")
    return steady if steady < _LONGEST else None


def _looks_at_positions(module: nn.Module, call: Any) -> bool:
    copy, (args, kwargs) = twin_of(module), call
    with _Path(()) as path, probe.Writes(copy) as writes:
        copy.forward(*args, **kwargs)
    return bool(path.tests or writes.to_buffers)


def _first_calls(modules: Iterable[nn.Module], run: Callable[[], object]) -> dict[nn.Module, Any]:
    """For each module, its distinct calls that have one tensor of integers."""
    calls: dict[nn.Module, dict[str, Any]] = {}

    def note(module: nn.Module, *call: Any) -> None:
        given = tree_leaves(call)
        if sum(isinstance(x, Tensor) and not x.is_floating_point() for x in given) == 1:
            calls.setdefault(module, {})[repr([x for x in given if not torch.is_tensor(x)])] = call

    # The trace's own run reports what fails here.
    with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        run()
    return {module: [*each.values()] for module, each in calls.items()}


def straighten(twin: nn.Module, read: Callable[[nn.Module], object]) -> int | None:
    """Changes the modules of `twin` that need it. `read` gives a model a short text.

    Returns the longest text in which their results for one position depend on no later one.
    """
    trial, lengths = twin_of(twin), list[int | None]()
    # A plan reads buffers by name, from a model in which an earlier long text may have left other
    # frequencies. So each is read under the name that it had before the short text put it back.
    tables = {
        module: (path, dict(module.named_buffers(remove_duplicate=False)))
        for path, module in trial.named_modules()
        if list(module.buffers()) and not [*module.children(), *module.parameters()]
    }
    with probe.Writes(trial):
        calls = _first_calls(tables, lambda: tables and read(trial))
    for settled, made in calls.items():
        path, before = tables[settled]
        after = settled.named_buffers(remove_duplicate=False)
        sources = {new: old for new, x in after for old in before if before[old] is x}
        # A module that fails here stays as it is, and the trace's own checks judge it.
        with contextlib.suppress(Exception):
            if any(_looks_at_positions(settled, call) for call in made):
                stateless = _Stateless(twin.get_submodule(path), settled, sources)
                lengths += [_steady_length(stateless, call) for call in made]
                stateless.module.forward = stateless
    return min(filter(None, lengths), default=None)
