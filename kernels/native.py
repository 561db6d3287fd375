"""Loads the native kernels and picks the instruction set that they run on.

This folder has no `__init__.py`: with one, a program started in the repository's root would find
it in place of the `kernels` package that transformers imports.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# After torch, so that the extension shares its OpenMP runtime and obeys `torch.set_num_threads`.
import fxlathe.kernels._native as _native
from fxlathe.kernels.quota import cpu_quota

DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
"""The types of activations that kernels take."""

Arguments = dict[str, Any]

_forced: str | None = None

release_threads = _native.release_threads
"""Ends the calling thread's idle OpenMP workers."""

# A child has none of its parent's threads, and GNU OpenMP would wait for them for ever.
os.register_at_fork(before=release_threads)

# Not the affinity mask: with OMP_PROC_BIND, OpenMP has already bound this thread to one CPU.
_CPUS: int = ctypes.CDLL(_native.__file__).omp_get_num_procs()
# A thread that the system holds back for overrunning a quota holds up its whole team.
_LARGEST_TEAM = min(_CPUS, cpu_quota() or _CPUS)
_native.set_largest_team(_LARGEST_TEAM)


def threads() -> int:
    """The threads that share a kernel: torch's, up to the CPUs and the CPU quota of the process."""
    return min(torch.get_num_threads(), _LARGEST_TEAM)


def available_isas() -> list[str]:
    """The instruction sets that this CPU can run, slowest first."""
    return list(_native.available_isas())


def _checked(name: str, source: str) -> str:
    if name not in available_isas():
        raise ValueError(
            f"{source} asks for the instruction set {name!r}, which this CPU cannot run. "
            f"Choose one of {', '.join(available_isas())}."
        )
    return name


@functools.cache
def _default_isa() -> str:
    asked = os.environ.get("FXLATHE_ISA")
    return _checked(asked, "FXLATHE_ISA") if asked else available_isas()[-1]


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


Plan = _native.Plan
OPERATIONS: dict[str, int] = _native.OPERATIONS
"""The numbers of the operations with which a `Plan` computes sizes."""
DictWalk = _native.DictWalk
LIBRARY = Path(_native.__file__)

_kernel = functools.cache(_native.Kernel)


@functools.cache
def signature(kernel: str) -> Any:
    """What a kernel declares: the `names` and `kinds` of its words, and how to `flatten` a call."""
    return _kernel(available_isas()[0], kernel)


def run(kernel: str, /, **arguments: Any) -> None:
    """Runs `csrc/*/<kernel>.cpp`. Tensors pass as bare addresses, so check them first.

    A struct is a dict, an array a list or a tuple, and an enum its name or a dtype. Every field has
    to be given, but None stands for zeros at any level.
    """
    launch(kernel, signature(kernel).flatten(arguments))


def launch(kernel: str, words: list[Any]) -> None:
    """`run`, for arguments that are flat already."""
    # Asking also applies `torch.set_num_threads` to a thread that has run no torch op yet.
    torch.get_num_threads()
    _kernel(isa(), kernel)(words)
