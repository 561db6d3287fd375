"""The options of the backend, `compile`, `compress` and the command line, checked in one place."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from fxlathe.formats.table import FORMATS

HADAMARD_CHOICES = ("auto", "ffn", "all", "prerotated", None)
SPLIT_SIZES = ("out_target_split_size", "out_max_splits", "in_target_split_size", "in_max_splits")
_DICTS = {
    "options": "a dict like {'weights': 'int8'}",
    "overrides": "a dict like {'*.down_proj.weight': 'int8'}",
    "split": "a dict like {'out_max_splits': 4}",
    "placements": "'auto' or a dict like {'*.up.weight': [Shard(0)]}",
}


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
        _check_choice("format for weights", self.weights, [*FORMATS, None])
        _check_choice("value of hadamard", self.hadamard, HADAMARD_CHOICES)
        _check_bits(self.bits, self.weights)
        _check_mesh(self.mesh, self.placements)
        # Copies, so that a later edit of the caller's dicts changes nothing.
        vars(self)["overrides"] = _as_dict("overrides", self.overrides)
        if self.split is not None:
            vars(self)["split"] = _as_dict("split", self.split)
        if self.mesh is not None:
            auto = self.placements in (None, "auto")
            vars(self)["placements"] = "auto" if auto else _as_dict("placements", self.placements)
        for glob, format in self.overrides.items():
            _check_choice(f"format for the override {glob!r}", format, [*FORMATS, None])
        for key, size in (self.split or {}).items():
            _check_choice("key of split", key, SPLIT_SIZES)
            if type(size) is not int or size < 1:
                raise ValueError(f"split's {key} must be a whole number above 0, not {size!r}.")

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "Options":
        """Builds options from a user's dict, naming the valid keys if one is unknown."""
        given = _as_dict("options", options)
        for key in given:
            _check_choice("option", key, [field.name for field in dataclasses.fields(cls)])
        return cls(**given)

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


def _check_choice(what: str, given: object, valid: Sequence[str | None]) -> None:
    if given not in valid:
        choices = ", ".join(map(repr, valid))
        raise ValueError(f"{given!r} is not a valid {what}. Choose from {choices}.")


def _as_dict(what: str, given: object) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{what} must be {_DICTS[what]}, not {given!r}.")
    return dict(given)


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


def _check_mesh(mesh: object, placements: object) -> None:
    if mesh is not None:
        from torch.distributed.device_mesh import DeviceMesh  # Slow to import.

        if not isinstance(mesh, DeviceMesh):
            raise TypeError(
                f"mesh must be a DeviceMesh, not {mesh!r}. Start the program with torchrun, and "
                "make one with torch.distributed.device_mesh.init_device_mesh('cpu', (ranks,))."
            )
    elif placements is not None:
        raise ValueError("placements needs the option mesh, a torch.distributed DeviceMesh.")
