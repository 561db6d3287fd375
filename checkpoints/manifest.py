"""A checkpoint's `fxlathe.json`: what each tensor is, and a checksum for each file."""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from fxlathe.checkpoints.files import errors_as, read_json
from fxlathe.formats.layout import Layout

MANIFEST = "fxlathe.json"
TENSORS = "fxlathe.safetensors"
INDEX = "fxlathe.safetensors.index.json"
"""What `from_pretrained` looks for. It fetches no other file, so this one repeats the manifest."""
CARD = "README.md"
VERSION = 3
_TENSOR_FILE = re.compile(r"fxlathe(-\d{5}-of-\d{5})?\.safetensors")

ROLES = ("packed", "parameter", "buffer", "derived")
FLOAT_TYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


class Entry(NamedTuple):
    """One stored tensor. It is kept under the first of its names; the others are tied to it."""

    names: tuple[str, ...]
    role: str
    """`derived` is what a state dict leaves out: a non-persistent buffer or a plain attribute."""
    layout: Layout | None = None
    transposed: bool = False
    dtype: torch.dtype | None = None
    """The float type that a packed weight stands in for."""

    def fits(self, data: torch.Tensor) -> bool:
        is_bytes = data.dtype == torch.uint8 and data.dim() in (1, 2)
        return self.layout is None or (is_bytes and data.shape[-1] == self.layout.nbytes)

    def to_json(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        packed = {"layout": str(self.layout), "transposed": self.transposed, "dtype": dtype}
        return {"names": self.names, "role": self.role} | (packed if self.layout else {})


class Manifest(NamedTuple):
    model: dict[str, Any]
    """The model's `class`, and the `library` that can build it from the folder, if one can."""
    files: dict[str, dict[str, Any]]
    """The `bytes` and the `sha256` of each."""
    entries: dict[str, Entry]
    """Each under all of its names."""
    extra_state: dict[str, Any]

    @property
    def outline(self) -> dict[str, str]:
        """The saved model's outline; for a library's model, only the settings that it changed."""
        flags = {name: repr(flag) for name, flag in self.model.get("flags", {}).items()}
        return flags | dict(self.model.get("outline", {}))

    @property
    def tensor_files(self) -> list[str]:
        return sorted(filter(_TENSOR_FILE.fullmatch, self.files))

    def to_json(self) -> dict[str, Any]:
        # A reader of version 1 would build the library's model without the changes.
        oldest_reader = 2 if self.model["library"] and self.outline else 1
        document = {
            "format": "fxlathe",
            "version": oldest_reader if TENSORS in self.files else 3,
            "written_by": f"fxlathe {version('fxlathe')}",
            "model": self.model,
            "files": self.files,
            "tensors": [entry.to_json() for entry in dict.fromkeys(self.entries.values())],
            "extra_state": self.extra_state,
        }
        return document | {"sha256": checksum(document)}


def tensor_file_names(count: int) -> list[str]:
    several = [f"fxlathe-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    return several if count > 1 else [TENSORS]


def checksum(document: dict[str, Any]) -> str:
    """Of the manifest's values, so that another indentation or line ending changes nothing."""
    rest = {key: value for key, value in document.items() if key != "sha256"}
    canonical = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder claims to be one. In a cache that transformers filled, the index does."""
    return (folder / MANIFEST).is_file() or (folder / INDEX).is_file()


def read_manifest(folder: Path) -> Manifest:
    if (folder / MANIFEST).exists() or not (folder / INDEX).exists():
        return _parsed(read_json(folder / MANIFEST), folder / MANIFEST)
    metadata = read_json(folder / INDEX).get("metadata")
    with errors_as(f"{folder / INDEX} is corrupt or was edited"):
        document = _field(metadata, "fxlathe", dict)
    return _parsed(document, folder / INDEX)


def _parsed(document: dict[str, Any], path: Path) -> Manifest:
    if document.get("format") != "fxlathe" or type(found := document.get("version")) is not int:
        raise ValueError(f"{path} is not the manifest of a checkpoint.")
    if found > VERSION:
        raise ValueError(f"{path} has version {found}, newer than {VERSION}. Upgrade fxlathe.")
    with errors_as(f"{path} is corrupt or was edited"):
        if found < 1 or document.get("sha256") != checksum(document):
            raise ValueError("its own checksum does not match")
        model, files = _field(document, "model", dict), _field(document, "files", dict)
        _field(model, "class", str)
        for key, kind in (("flags", bool), ("outline", str)):
            for name in _field(model, key, dict) if key in model else ():
                _field(model[key], name, kind)
        for name, record in files.items():
            _check_file(name, record)
        listed = list(map(_entry, _field(document, "tensors", list)))
        entries = {name: entry for entry in listed for name in entry.names}
        manifest = Manifest(model, files, entries, _field(document, "extra_state", dict))
        if len(entries) < sum(len(entry.names) for entry in listed) or not manifest.tensor_files:
            raise ValueError(f"it names a tensor twice, or does not list {TENSORS}")
        return manifest


def _field(holder: object, key: str, kind: type) -> Any:
    if not isinstance(holder, dict) or type(holder.get(key)) is not kind:
        raise ValueError(f"a field {key!r} is missing or is no {kind.__name__}")
    return holder[key]


def _check_file(name: str, record: object) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise ValueError(f"the file {name!r} is not inside the folder")
    _field(record, "bytes", int)
    _field(record, "sha256", str)


def _entry(described: object) -> Entry:
    names, role = tuple(_field(described, "names", list)), _field(described, "role", str)
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ValueError("a tensor has no proper name")
    if role not in ROLES:
        raise ValueError(f"{names[0]} has the unknown role {role!r}")
    if role != "packed":
        return Entry(names, role)
    text, dtype = _field(described, "layout", str), _field(described, "dtype", str)
    with errors_as(f"{names[0]} is wrong, or needs a newer fxlathe"):
        layout = Layout.parse(text)
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"{names[0]} has the unknown type {dtype!r}")
    return Entry(names, role, layout, _field(described, "transposed", bool), FLOAT_TYPES[dtype])
