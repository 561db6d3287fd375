"""The options of the backend, `compile`, `compress` and the command line, checked in one place."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from fxlathe.formats.table import FORMATS

HADAMARD_CHOICES = ("auto", "ffn", "all", "prerotated", None)
SPLIT_SIZES = ("out_target_split_size", "out_max_splits", "in_target_split_size", "in_max_splits")


@dataclasses.dataclass(frozen=True)
class Options:
    """What to do to a model's linear layers. docs/api.md describes each field."""

    weights: str | None = None
    bits: float | None = None
    overrides: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    hadamard: str | None = "auto"
    split: Mapping[str, int] | None = None
    mesh: Any = None
    placements: Mapping[str, Any] | str | None = None

    def __post_init__(self) -> None:
        _check_format("weights", self.weights)
        _check_bits(self.bits, self.weights)
        if self.hadamard not in HADAMARD_CHOICES:
            raise ValueError(_invalid("value of hadamard", self.hadamard, HADAMARD_CHOICES))
        # Copies, so that a later edit of the caller's dicts changes nothing.
        object.__setattr__(self, "overrides", _checked_overrides(self.overrides))
        object.__setattr__(self, "split", _checked_split(self.split))
        object.__setattr__(self, "placements", _checked_placements(self.mesh, self.placements))

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "Options":
        """Builds options from a user's dict, naming the valid keys if one is unknown."""
        if options is None:
            return cls()
        if not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict like {{'weights': 'int8'}}, not {options!r}.")
        valid = [field.name for field in dataclasses.fields(cls)]
        for key in options:
            if key not in valid:
                raise ValueError(_invalid("option", key, valid))
        return cls(**options)

    @property
    def compresses(self) -> bool:
        """Whether any weight may be packed."""
        return bool(self.weights or self.bits or any(self.overrides.values()))

    @property
    def rotate(self) -> bool:
        """Whether the integer formats use their own Hadamard prefix."""
        return self.hadamard in ("auto", "all")

    def format_for(self, names: Iterable[str], *, vocabulary: bool = False) -> str | None:
        """The format of the weight with these names (several if tied); None keeps it dense.

        The last override that matches decides. `vocabulary` marks an embedding or an output head.
        """
        if (glob := self.override_for(names)) is not None:
            return self.overrides[glob]
        if vocabulary and self.weights and not FORMATS[self.weights].fit_for_vocabulary:
            return "int8"
        return self.weights

    def override_for(self, names: Iterable[str]) -> str | None:
        """The last glob of `overrides` that matches one of a weight's names."""
        names = tuple(names)
        return next((glob for glob in reversed(list(self.overrides)) if _hits(glob, names)), None)

    def check_overrides(self, names: Iterable[str]) -> None:
        """Raises if a glob matches none of a model's parameter names."""
        names = tuple(dict.fromkeys(names))
        for glob in self.overrides:
            if not _hits(glob, names):
                examples = difflib.get_close_matches(glob.strip("*"), names, n=2, cutoff=0)
                raise ValueError(
                    f"the override {glob!r} matches no parameter. Globs match whole names from "
                    f"the root module, such as {' or '.join(map(repr, examples)) or 'fc.weight'}."
                )


def _hits(glob: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names)


def _invalid(what: str, given: object, valid: Iterable[str | None]) -> str:
    return f"{given!r} is not a valid {what}. Choose from {', '.join(map(repr, valid))}."


def _check_format(where: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value in FORMATS):
        raise ValueError(_invalid(f"format for {where}", value, [*FORMATS, None]))


def _check_bits(bits: object, weights: str | None) -> None:
    if bits is None:
        return
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ValueError(f"bits must be a positive number of bits per weight, not {bits!r}.")
    if weights is not None:
        raise ValueError(
            f"bits={bits} chooses each layer's format, so weights={weights!r} cannot go with it. "
            "Give one of them, and pin single layers with overrides."
        )


def _checked_overrides(overrides: object) -> dict[str, str | None]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(glob, str) for glob in overrides):
        raise TypeError(
            f"overrides must be a dict like {{'*.down_proj.weight': 'int8'}}, not {overrides!r}."
        )
    for glob, value in overrides.items():
        _check_format(f"the override {glob!r}", value)
    return dict(overrides)


def _checked_placements(mesh: object, placements: object) -> dict[str, Any] | str | None:
    if mesh is None:
        if placements is not None:
            raise ValueError("placements needs the option mesh, a torch.distributed DeviceMesh.")
        return None
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh must be a DeviceMesh, not {mesh!r}. Start the program with torchrun, and make "
            "one with torch.distributed.device_mesh.init_device_mesh('cpu', (ranks,))."
        )
    if placements is None or placements == "auto":
        return "auto"
    if not isinstance(placements, Mapping) or not all(isinstance(key, str) for key in placements):
        raise TypeError(
            "placements must be 'auto' or a dict like {'*.up.weight': [Shard(0)]}, "
            f"not {placements!r}."
        )
    return dict(placements)


def _checked_split(split: object) -> dict[str, int] | None:
    if split is None:
        return None
    if not isinstance(split, Mapping):
        raise TypeError(f"split must be a dict like {{'out_max_splits': 4}}, not {split!r}.")
    for key, value in split.items():
        if key not in SPLIT_SIZES:
            raise ValueError(_invalid("key of split", key, SPLIT_SIZES))
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"split's {key} must be a whole number of at least 1, not {value!r}.")
    return dict(split)
