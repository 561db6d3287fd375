"""Which Python code a trace ran and which names it read, to tell later whether any has changed."""

import contextlib
import dis
import gc
import hashlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints.files import stamp
from fxlathe.generation import fingerprint

Sources = dict[str, Any]
"""Plain data: the names read in each module, the classes met, and a digest for each of these."""


def _is_machinery(module: str) -> bool:
    """Code that runs for the trace's sake, or that the plan's key covers."""
    package = module.partition(".")[0]
    torchs = package == "torch" and not module.startswith("torch.nn.")
    return torchs or package in ("fxlathe", "triton") or package in sys.stdlib_module_names


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Recorder:
    def __init__(self) -> None:
        # By id, since code is slow to hash, and equal code may have other globals.
        self._ran: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        self._imported = set(sys.modules)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Notes the functions that this thread calls."""
        before = sys.gettrace()

        def note(frame: types.FrameType, event: Any, argument: Any) -> Any:
            self._ran[id(frame.f_code)] = frame.f_code, frame.f_globals
            return before and before(frame, event, argument)  # A debugger's, or coverage's.

        # A collection would run the finalisers of unrelated objects, as if the model called them.
        with no_collections():
            sys.settrace(note)
            try:
                yield
            finally:
                sys.settrace(before)

    def ran(self, function: Any) -> bool:
        return id(function.__code__) in self._ran

    def sources(self, model: nn.Module) -> Sources:
        configs = (vars(module).get("config") for module in model.modules())
        kinds = {torch.Tensor, *map(type, model.modules()), *map(type, configs)}
        words, read = set[str](), dict[str, set[str]]()

        def follow(scope: Mapping[str, Any], names: Iterable[str], attributes: set[str]) -> None:
            known = read.setdefault(scope["__name__"], set())
            for name in scope.keys() & names:
                value = scope[name]
                if not isinstance(value, types.ModuleType):
                    known.add(name)
                    kinds.add(value if isinstance(value, type) else type(value))
                elif name in attributes and not _is_standard(value):
                    follow(vars(value), attributes - {name}, attributes - {name})

        for code, scope in self._ran.values():
            name = str(scope.get("__name__"))
            # A function from elsewhere is digested whole, with the name by which it was reached.
            if not _is_machinery(name) and _scope_of(name) is scope:
                words.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
                own, attributes = code.co_qualname.partition(".")[0], set(code.co_names)
                follow(scope, [own, *fingerprint.globals_read(code)], attributes)
                for module in _imports(code, scope.get("__package__")):
                    follow(vars(module), attributes, attributes)
        paths = {f"{k.__module__}:{k.__qualname__}" for kind in kinds for k in kind.__mro__}
        classes = sorted(path for path in paths if _is_watched(path))
        names = {module: sorted(each) for module, each in read.items() if each}
        found = {"names": names, "classes": classes}
        found["words"] = sorted(filter(str.isidentifier, words | {"forward", "generate"}))
        found |= {"digests": _digests(found, fingerprint.parts_of(model)), "unpatched": {}}
        return with_unpatched(found, self._imported)


def _imports(code: types.CodeType, package: str | None) -> Iterator[types.ModuleType]:
    """The modules that a function has imported in its body."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:  # Taking code apart is slow.
        return
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            if name in sys.modules and not _is_standard(sys.modules[name]):
                yield sys.modules[name]


def stamps(files: Iterable[str]) -> dict[str, Any]:
    return {file: stamp(Path(file)) for file in files if Path(file).is_file()}


def with_unpatched(sources: Sources, imported: Collection[str]) -> Sources:
    """Vouches for the modules that were not among those `imported` before fxlathe needed them.

    Nobody can have patched these, so in a process that lacks them their files speak for them.
    """
    late = {place.partition(":")[0] for place in sources["digests"]}.difference(imported)
    files = {name: stamps([str(_scope_of(name).get("__file__"))]) for name in late}
    return sources | {"unpatched": sources["unpatched"] | {n: x for n, x in files.items() if x}}


def _is_standard(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] in sys.stdlib_module_names


def _scope_of(module: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _class_at(path: str) -> Any:
    module, _, qualified = path.partition(":")
    first, *rest = qualified.split(".")
    found = _scope_of(module).get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def _is_watched(path: str) -> bool:
    standard = path.replace(":", ".").partition(".")[0] in sys.stdlib_module_names
    return not standard and inspect.isclass(_class_at(path))


def _read(module: str, name: str) -> Any:
    value = _scope_of(module).get(name)
    if isinstance(value, dict | set) and fingerprint.is_library(module):
        # A library's table of functions counts. Its others are memos, which grow as it is used.
        entries = value.items() if isinstance(value, dict) else ()
        return {key: item for key, item in entries if inspect.isfunction(item)}
    return value


def _digests(sources: Sources, seen: dict[int, int], without: Any = ()) -> dict[str, str]:
    words = frozenset(sources["words"])
    values: dict[str, Any] = {
        module: {name: _read(module, name) for name in names}
        for module, names in sources["names"].items()
        if module not in without
    }
    values |= {
        path: fingerprint.members(_class_at(path) or object, words)
        for path in sources["classes"]
        if path.partition(":")[0] not in without
    }
    texts = {place: repr(fingerprint.setting(value, seen)) for place, value in values.items()}
    return {place: hashlib.sha256(text.encode()).hexdigest()[:16] for place, text in texts.items()}


def unchanged(sources: Sources, seen: dict[int, int]) -> bool:
    """Whether all is as it was for the trace. `seen` is `fingerprint.parts_of` the model."""
    absent = {name: x for name, x in sources["unpatched"].items() if name not in sys.modules}
    same = _digests(sources, seen, absent).items() <= dict(sources["digests"]).items()
    return same and all(stamps(files) == files for files in absent.values())
