"""gemma.cpp's models: their sizes and settings, and how a user names one."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxlathe.checkpoints.files import errors_as, read_json

FAMILIES = ("gemma", "gemma2", "griffin")
SIZE_KEYS = ("L", "V", "D", "F", "H", "K", "Q")
_OPTIONAL_KEYS = ("name", "max_seq_len", "window")
# The test vectors' manifest has these beside a model's sizes, and its entries serve as configs.
_IGNORED_KEYS = ("bin_sha256", "sbs_sha256", "tokens", "seed")
_MOST_LAYERS = 1024

ModelChoice = str | os.PathLike[str] | Mapping[str, Any]
"""A name such as `2b-it`, the path of a JSON config, or that config as a dict."""


@dataclasses.dataclass(frozen=True)
class Model:
    """A model's sizes, in the order of SIZE_KEYS, and the settings that a v2 file records."""

    family: str
    layers: int
    vocabulary: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    name: str = "custom"
    instruction_tuned: bool = True
    max_seq_len: int = 8192
    windows: tuple[int, ...] = ()
    """Each layer's attention window in Gemma 2. Empty for the usual ones."""
    attention_cap: float = 50.0
    final_cap: float = 30.0
    queries_scaled_by_width: bool = False
    """Whether queries are divided by the root of width / heads, and not of the head size."""
    eos_ids: tuple[int, ...] = (1, 107)
    """The tokens that end an answer. A v2 file has room for two."""

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"family must be one of {', '.join(FAMILIES)}, not {self.family!r}.")
        for key, size in zip(SIZE_KEYS, self.sizes, strict=True):
            _check_count(key, size, _MOST_LAYERS if key == "L" else 1 << 24)
        if self.heads % self.kv_heads:
            raise ValueError(f"K = {self.kv_heads} must divide H = {self.heads}.")
        if self.family == "griffin" and self.width % self.heads:
            raise ValueError(f"in Griffin, H = {self.heads} must divide D = {self.width}.")
        for length in (self.max_seq_len, *self.windows):
            _check_count("a sequence length or window", length, 1 << 31)
        if not isinstance(self.name, str) or not self.name.isascii() or len(self.name) > 256:
            raise ValueError(f"name must be at most 256 ASCII characters, not {self.name!r}.")

    @property
    def sizes(self) -> tuple[int, ...]:
        attention = (self.heads, self.kv_heads, self.head_size)
        return self.layers, self.vocabulary, self.width, self.hidden, *attention

    @property
    def attention_windows(self) -> tuple[int, ...]:
        return self.windows or _alternating(self, min(4096, self.max_seq_len))

    def describe(self) -> str:
        sizes = (f"{key}={size}" for key, size in zip(SIZE_KEYS, self.sizes, strict=True))
        return f"{self.family} with {', '.join(sizes)}"


def _check_count(key: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{key} must be a whole number from 1 to {most}, not {value!r}.")


def _alternating(model: Model, window: int) -> tuple[int, ...]:
    return tuple(model.max_seq_len if layer % 2 else window for layer in range(model.layers))


MODELS = {
    "2b": Model("gemma", 18, 256000, 2048, 16384, 8, 1, 256, "Gemma2B"),
    "7b": Model("gemma", 28, 256000, 3072, 24576, 16, 16, 256, "Gemma7B"),
    "gr2b": Model("griffin", 26, 256000, 2560, 7680, 10, 1, 256, "Griffin2B"),
    "gemma2-2b": Model("gemma2", 26, 256000, 2304, 9216, 8, 4, 256, "Gemma2_2B"),
    "9b": Model("gemma2", 42, 256000, 3584, 14336, 16, 8, 256, "Gemma2_9B"),
    "27b": Model(
        "gemma2", 46, 256000, 4608, 36864, 32, 16, 128, "Gemma2_27B", queries_scaled_by_width=True
    ),
    "tiny": Model("gemma", 3, 64, 128, 256, 4, 1, 16, "Tiny"),
}


def spelled(key: str) -> str:
    """The values of `--model` for a key of MODELS."""
    return key if key == "tiny" else f"{key}-it or {key}-pt"


def known_as(model: Model) -> str:
    """The key of the model in MODELS that has these sizes. Empty if there is none."""
    same = (k for k, m in MODELS.items() if (m.family, m.sizes) == (model.family, model.sizes))
    return next(same, "")


def resolve(choice: ModelChoice) -> Model:
    """The model that a user's name, config file or dict stands for."""
    if isinstance(choice, Mapping):
        return _from_config(choice)
    if not isinstance(choice, str) or choice.lower().endswith(".json"):
        config = read_json(Path(choice))
        with errors_as(str(choice)):
            return _from_config(config)
    keys = {name: key for key in MODELS for name in spelled(key).split(" or ")}
    if (name := choice.lower()) not in keys:
        raise ValueError(f"{choice!r} is not a gemma.cpp model. Choose from {', '.join(keys)}.")
    return dataclasses.replace(MODELS[keys[name]], instruction_tuned=not name.endswith("-pt"))


def _tidied(key: str, value: Any) -> Any:
    if key == "family" and isinstance(value, str):
        return value.strip().lower()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_config(config: Mapping[str, Any]) -> Model:
    needed = ("family", *SIZE_KEYS)
    rule = f"A config has {', '.join(needed)}, and may have {', '.join(_OPTIONAL_KEYS)}."
    if unknown := [key for key in config if key not in (*needed, *_OPTIONAL_KEYS, *_IGNORED_KEYS)]:
        raise ValueError(f"the key {unknown[0]!r} is unknown. {rule}")
    if missing := [key for key in needed if key not in config]:
        raise ValueError(f"the key {missing[0]!r} is missing. {rule}")
    config = {key: _tidied(key, value) for key, value in config.items()}
    model = Model(*(config[key] for key in needed))
    settings = {key: config[key] for key in ("name", "max_seq_len") if key in config}
    model = dataclasses.replace(MODELS.get(known_as(model), model), **settings)
    if "window" in config:
        model = dataclasses.replace(model, windows=_alternating(model, config["window"]))
    return model
