"""Names a value inside a model or its cache by the keys, indices and attributes that lead to it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

Path = tuple[str | int, ...]


def _members(value: Any) -> Any:
    return value if isinstance(value, dict | list | tuple) else vars(value)


def value_at(root: Any, path: Path) -> Any:
    for key in path:
        root = _members(root)[key]
    return root


def set_at(root: Any, path: Path, value: Any) -> None:
    _members(value_at(root, path[:-1]))[path[-1]] = value


def tensors_in(value: Any, enters: tuple[type, ...], path: Path) -> Iterator[tuple[Path, Tensor]]:
    """Those in dicts, in lists, and in the attributes of the classes that it `enters`."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, (dict, list, *enters)):
        members = _members(value)
        for key, item in members.items() if isinstance(members, dict) else enumerate(members):
            yield from tensors_in(item, enters, (*path, key))
