"""Opens the files that users bring, and says what a wrong one is."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SBS = "a gemma.cpp .sbs file, which is compressed already"
GGUF = "a GGUF file"
SAFETENSORS = "a safetensors file"

_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
    b"GGUF": GGUF,
    b"SBS\n": SBS,
    b"\x89HDF\r\n\x1a\n": "an HDF5 file, such as Keras keeps its weights in",
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    (b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08"): "a gzip archive",
    (b"<!DOCTYPE", b"<!doctype"): "a web page",
}


def cache_folder() -> Path:
    """Where fxlathe keeps what only saves time."""
    if chosen := os.environ.get("FXLATHE_CACHE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(caches), "fxlathe")  # noqa: PTH111 - Path's raises with no home.


@contextlib.contextmanager
def errors_as(context: str) -> Iterator[None]:
    """Puts `context`, such as the file's name, before the cause that a ValueError gives."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{context}: {str(error).rstrip('.')}.") from None


def kind_of(path: Path) -> str | None:
    """What the file is, if its first bytes tell."""
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        return "empty"
    if start[4:10] == b'\0\0\0\0{"':
        return SAFETENSORS
    return next((kind for magic, kind in _SIGNATURES.items() if start.startswith(magic)), None)


def is_sbs(path: Path) -> bool:
    """Whether it is a gemma.cpp file. One that is missing goes by its name."""
    return not path.is_dir() if path.suffix == ".sbs" else path.is_file() and kind_of(path) == SBS


def check_file(path: Path, wanted: str, *, own_kind: str | None = None) -> None:
    """Raises if there is no such file, or if it is plainly something other than `wanted`."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}.")
    if not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'no file'}, not {wanted}.")
    if (kind := kind_of(path)) not in (None, own_kind):
        raise ValueError(f"{path} is {kind}, not {wanted}.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file of UTF-8, UTF-16 or UTF-32."""
    check_file(path, "JSON")
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold one JSON object, in braces.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} is given more than once")
    return value


def stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
