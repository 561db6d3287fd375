"""Imports all of fxlathe, and saves and loads a model, with Windows' share of Python's library.

Other packages keep the real modules, since they go by the real platform.
"""

import builtins
import ctypes
import fcntl
import importlib
import os
import re
import stat
import tomllib
import types
import warnings
from pathlib import Path

import torch

MISSING_MODULES = {"fcntl", "resource", "posix", "pwd", "grp", "termios", "pty", "tty"}
MISSING_NAMES = {
    "os": r"p(read|write)v?|readv|writev|sysconf.*|.*fork.*|sched_.*|posix_.*|uname|get.*[ug]id"
    r"|f?statvfs|fdatasync|f?chown|mkfifo|nice|killpg|setsid|O_(DIRECT.*|CLOEXEC|NO.*)",
    "mmap": r"(MADV|MAP|PROT)_.*",
    "signal": r"SIG(KILL|HUP|PIPE|ALRM|USR.|QUIT|CHLD|STOP)|alarm|setitimer|pthread_.*",
    "socket": r"AF_UNIX|SO_REUSEPORT|TCP_USER_TIMEOUT",
    "time": r"clock_.*|CLOCK_.*",
}


def fsync(descriptor):
    assert stat.S_ISREG(os.fstat(descriptor).st_mode), "only a file can be flushed"
    assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE, "it must be open for writing"


def named_library(name):
    assert name is not None, "the process is no library"
    return ctypes.CDLL(name)


CHANGED = {"os": {"fsync": fsync}, "sys": {"platform": "win32"}, "ctypes": {"CDLL": named_library}}


class AsOnWindows(types.ModuleType):
    def __getattr__(self, name):
        if re.fullmatch(MISSING_NAMES.get(self.__name__, ""), name):
            raise AttributeError(f"Windows has no {self.__name__}.{name}")
        real = getattr(importlib.import_module(self.__name__), name)
        return CHANGED.get(self.__name__, {}).get(name, real)


def import_as_on_windows(name, globals=None, *rest, real_import=builtins.__import__, **keywords):
    if (globals or {}).get("__name__", "").startswith("fxlathe"):
        if name in MISSING_MODULES:
            raise ModuleNotFoundError(f"Windows has no {name}")
        if name in MISSING_NAMES | CHANGED:
            return AsOnWindows(name)
    return real_import(name, globals, *rest, **keywords)


def modules():
    root = Path(__file__).parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    for package, folder in project["tool"]["scikit-build"]["wheel"]["packages"].items():
        for path in sorted((root / folder).rglob("*.py")):
            inside = path.relative_to(root / folder).with_suffix("").parts
            if inside != ("__main__",) and inside[0] != "triton":  # Which is only for Linux.
                yield ".".join([*package.split("/"), *inside]).removesuffix(".__init__")


builtins.__import__ = import_as_on_windows
for module in modules():
    importlib.import_module(module)
fxlathe = importlib.import_module("fxlathe")
assert isinstance(fxlathe.checkpoints.atomic.os, AsOnWindows)
warnings.filterwarnings("error", category=EncodingWarning, module="fxlathe")

x = torch.randn(3, 64)
for _ in range(2):  # The second takes the first one's place.
    model = fxlathe.compress(torch.nn.Sequential(torch.nn.Linear(64, 64)), weights="int8")
    fxlathe.save(model, "checkpoint")
    loaded = fxlathe.load("checkpoint", torch.nn.Sequential(torch.nn.Linear(64, 64)))
    assert torch.equal(loaded(x), model(x))
assert [path.name for path in Path().iterdir()] == ["checkpoint"]
assert fxlathe.kernels.quota.memory_limit() > 0
