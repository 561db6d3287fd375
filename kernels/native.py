"""Loads the native kernels and picks the instruction set that they run on.

This folder has no `__init__.py`, or from the root it would hide transformers' `kernels` package.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

# After torch, so that the extension shares its OpenMP runtime and obeys `torch.set_num_threads`.
import fxlathe.kernels._native as _native
from fxlathe.kernels.quota import cpu_quota

DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})  # Of activations.
LIBRARY = Path(_native.__file__)
OPERATIONS: dict[str, int] = _native.OPERATIONS  # With which a `Plan` computes sizes.
Plan = _native.Plan
DictWalk = _native.DictWalk
Arguments = dict[str, Any]
available_isas: Callable[[], list[str]] = _native.available_isas  # On this CPU, slowest first.
release_threads = _native.release_threads  # Ends the calling thread's idle workers.
# Windows cannot fork.
register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)

# A child has none of its parent's threads, and GNU OpenMP would wait for them for ever.
register_at_fork(before=release_threads)

# A thread that the system holds back for overrunning a quota holds up its whole team.
_LARGEST_TEAM: int = min(_native.cpus(), cpu_quota() or _native.cpus())
_native.set_largest_team(_LARGEST_TEAM)

_forced: str | None = None
_kernel = functools.cache(_native.Kernel)


def threads() -> int:
    """The threads that share a kernel: torch's, up to the CPUs and the CPU quota of the process."""
    return min(torch.get_num_threads(), _LARGEST_TEAM)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """Keeps torch's ops from waking others, which on a busy machine they would wait for.

    Unlike `torch.set_num_threads`, it is quick and changes nothing for other callers.
    """
    before = torch.get_num_threads()
    try:
        _native.set_own_threads(1)
        yield
    finally:
        _native.set_own_threads(before)


def _checked(name: str, source: str) -> str:
    if name not in available_isas():
        raise ValueError(
            f"{source} asks for the instruction set {name!r}, which this CPU cannot run. "
            f"Choose one of {', '.join(available_isas())}."
        )
    return name


@functools.cache
def _default_isa() -> str:
    return _checked(os.environ.get("FXLATHE_ISA") or available_isas()[-1], "FXLATHE_ISA")


def isa() -> str:
    """The instruction set in use: the fastest one, unless `FXLATHE_ISA` names another."""
    return _forced or _default_isa()


@contextlib.contextmanager
def forced_isa(name: str) -> Iterator[None]:
    """Runs every thread's kernels on one instruction set, for tests and benchmarks."""
    global _forced
    previous, _forced = _forced, _checked(name, "forced_isa")
    try:
        yield
    finally:
        _forced = previous


# What a kernel declares: the `names` and `kinds` of its words, and how to `flatten` a call.
signature = functools.partial(_kernel, available_isas()[0])


def run(kernel: str, /, **arguments: Any) -> None:
    """Runs `csrc/*/<kernel>.cpp`. Tensors pass as bare addresses, so check them first.

    Give every field: a struct as a dict, an enum by its name or as a dtype, and zeros as None.
    """
    launch(kernel, signature(kernel).flatten(arguments))


def launch(kernel: str, words: list[Any]) -> None:
    """`run`, for arguments that are flat already."""
    torch.get_num_threads()  # Applies `torch.set_num_threads` to a thread that has run no op yet.
    _kernel(isa(), kernel)(words)
