"""A checkpoint's `fxlathe.json`: what each tensor is, and a checksum for each file."""

import dataclasses
import hashlib
import json
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import torch

from fxlathe.checkpoints.files import errors_as, read_json
from fxlathe.formats.layout import Layout

MANIFEST = "fxlathe.json"
TENSORS = "fxlathe.safetensors"
VERSION = 2

ROLES = ("packed", "parameter", "buffer", "derived")
FLOAT_TYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One stored tensor. It is kept under the first of its names; the others are tied to it."""

    names: tuple[str, ...]
    role: str
    """`derived` is what a state dict leaves out: a non-persistent buffer or a plain attribute."""
    layout: Layout | None = None
    transposed: bool = False
    dtype: torch.dtype | None = None
    """The float type that a packed weight stands in for."""

    def to_json(self) -> dict[str, Any]:
        described: dict[str, Any] = {"names": list(self.names), "role": self.role}
        if self.layout is not None:
            dtype = str(self.dtype).removeprefix("torch.")
            described |= {"layout": str(self.layout), "transposed": self.transposed, "dtype": dtype}
        return described


class FileRecord(NamedTuple):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclasses.dataclass(frozen=True)
class Manifest:
    model: dict[str, Any]
    """The model's `class`, and the `library` that can build it from the folder, if one can."""
    tensors: list[Entry]
    extra_state: dict[str, Any]
    files: dict[str, FileRecord]

    @property
    def outline(self) -> dict[str, str]:
        """The saved model's outline; for a library's model, only the settings that it changed."""
        flags = {name: repr(flag) for name, flag in self.model.get("flags", {}).items()}
        return flags | dict(self.model.get("outline", {}))

    def to_text(self) -> str:
        # A reader of version 1 would build the library's model without the changes.
        is_changed = self.model["library"] and self.outline
        document = {
            "format": "fxlathe",
            "version": 2 if is_changed else 1,
            "written_by": f"fxlathe {version('fxlathe')}",
            "model": self.model,
            "files": {name: record._asdict() for name, record in self.files.items()},
            "tensors": [entry.to_json() for entry in self.tensors],
            "extra_state": self.extra_state,
        }
        return json.dumps(document | {"sha256": checksum(document)}, indent=1) + "\n"


def checksum(document: dict[str, Any]) -> str:
    """Of the manifest's values, so that another indentation or line ending changes nothing."""
    rest = {key: value for key, value in document.items() if key != "sha256"}
    canonical = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder claims to be one."""
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    document = read_json(folder / MANIFEST)
    with errors_as(f"cannot read {folder / MANIFEST}"):
        return _parse(document)


def _parse(document: dict[str, Any]) -> Manifest:
    if document.get("format") != "fxlathe":
        raise ValueError("it is not the manifest of a checkpoint")
    if (found := _field(document, "version", int)) > VERSION:
        raise ValueError(
            f"it has version {found}, and this fxlathe reads up to {VERSION}. Upgrade fxlathe"
        )
    if found < 1 or document.get("sha256") != checksum(document):
        raise ValueError("it is corrupt or was edited: its own checksum does not match")
    model = _field(document, "model", dict)
    _field(model, "class", str)
    for key, kind in (("flags", bool), ("outline", str)):
        for name in _field(model, key, dict) if key in model else ():
            _field(model[key], name, kind)
    tensors = [_entry(described) for described in _field(document, "tensors", list)]
    names = [name for entry in tensors for name in entry.names]
    files = {name: _file(name, record) for name, record in _field(document, "files", dict).items()}
    if len(set(names)) < len(names) or TENSORS not in files:
        raise ValueError(f"it is corrupt: it names a tensor twice, or does not list {TENSORS}")
    return Manifest(model, tensors, _field(document, "extra_state", dict), files)


def _field(holder: object, key: str, kind: type[T]) -> T:
    value = holder.get(key) if isinstance(holder, dict) else None
    if type(value) is not kind:
        raise ValueError(f"it is corrupt: a field {key!r} is missing or is no {kind.__name__}")
    return value


def _file(name: str, record: object) -> FileRecord:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise ValueError(f"it is corrupt: the file {name!r} is not inside the folder")
    return FileRecord(_field(record, "bytes", int), _field(record, "sha256", str))


def _entry(described: object) -> Entry:
    names, role = tuple(_field(described, "names", list)), _field(described, "role", str)
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ValueError("it is corrupt: a tensor has no proper name")
    if role not in ROLES:
        raise ValueError(f"it is corrupt: {names[0]} has the unknown role {role!r}")
    if role != "packed":
        return Entry(names, role)
    text, dtype = _field(described, "layout", str), _field(described, "dtype", str)
    with errors_as(f"{names[0]} is corrupt, or needs a newer fxlathe"):
        layout = Layout.parse(text)
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"it is corrupt: {names[0]} has the unknown type {dtype!r}")
    return Entry(names, role, layout, _field(described, "transposed", bool), FLOAT_TYPES[dtype])
