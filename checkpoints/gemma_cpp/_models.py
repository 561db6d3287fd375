"""gemma.cpp's models, and the tensors that each one has."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fxlathe.checkpoints.files import read_json

FAMILIES = ("gemma", "gemma2", "griffin")
SIZE_KEYS = ("L", "V", "D", "F", "H", "K", "Q")
_OPTIONAL_KEYS = ("name", "max_seq_len", "window")
# The test vectors' manifest has these beside a model's sizes, and its entries serve as configs.
_IGNORED_KEYS = ("bin_sha256", "sbs_sha256", "tokens", "seed")
_MOST_LAYERS = 1024

ModelChoice = str | os.PathLike[str] | Mapping[str, Any]
"""A name such as `2b-it`, the path of a JSON config, or that config as a dict."""


class Slot(NamedTuple):
    """One tensor of a model."""

    base: str
    shape: tuple[int, ...]
    kind: Literal["matrix", "norm", "plain"]
    """A matrix takes the weight type, a norm or the embedding at least bf16, and the rest f32."""
    layer: int | None = None

    @property
    def name(self) -> str:
        return self.base if self.layer is None else f"{self.base}_{self.layer}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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

    @property
    def raw_bytes(self) -> int:
        return 4 * sum(slot.size for slot in self.slots())

    def describe(self) -> str:
        sizes = (f"{key}={size}" for key, size in zip(SIZE_KEYS, self.sizes, strict=True))
        return f"{self.family} with {', '.join(sizes)}"

    def slots(self) -> list[Slot]:
        """Every tensor, in the order of the raw .bin."""
        slots = [
            Slot("c_embedding", (self.vocabulary, self.width), "norm"),
            Slot("c_final_norm", (self.width,), "norm"),
        ]
        for layer in range(self.layers):
            slots += [slot._replace(layer=layer) for slot in self._layer_slots(layer)]
        return slots

    def split(self, slot: Slot) -> list[Slot]:
        """What a v2 file may hold in a slot's place: the matrices that gemma.cpp multiplies by."""
        d, queries = self.width, self.heads * self.head_size
        shapes = {
            "qkv_ein": {"qkv1_w": (queries, d), "qkv2_w": (slot.size // d - queries, d)},
            "gating_ein": {"gating1_w": (self.hidden, d), "gating2_w": (self.hidden, d)},
            "att_ein": {"att_w": (d, queries)},
        }.get(slot.base, {slot.base: slot.shape})
        return [slot._replace(base=base, shape=shape) for base, shape in shapes.items()]

    def _layer_slots(self, layer: int) -> Iterable[Slot]:
        d, f, h, q = self.width, self.hidden, self.heads, self.head_size
        attends = self.family != "griffin" or layer % 3 == 2
        if attends:
            yield Slot("att_ein", (h, d, q), "matrix")
            yield Slot("qkv_ein", (h + 2 * self.kv_heads, q, d), "matrix")
        else:
            for part in ("x", "y", "out"):
                yield Slot(f"gr_lin_{part}_w", (d, d), "matrix")
                yield Slot(f"gr_lin_{part}_b", (d,), "plain")
            yield Slot("gr_conv_w", (4, d), "plain")
            yield Slot("gr_conv_b", (d,), "plain")
            yield Slot("gr_gate_w", (2, h, d // h, d // h), "matrix")
            yield Slot("gr_gate_b", (2, d), "plain")
            yield Slot("gr_a", (d,), "plain")
        yield Slot("gating_ein", (2, f, d), "matrix")
        yield Slot("linear_w", (d, f), "matrix")
        for when in ("pre", "post") if self.family == "gemma2" else ("pre",):
            yield Slot(f"{when}_att_ns", (d,), "norm")
            yield Slot(f"{when}_ff_ns", (d,), "norm")
        if self.family == "griffin":
            yield Slot("ffw_gat_b", (2, f), "plain")
            yield Slot("ffw_out_b", (d,), "plain")
            if attends:
                yield Slot("attn_ob", (d,), "plain")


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


def known_as(model: Model) -> str | None:
    """The key of the model in MODELS that has these sizes."""
    same = (k for k, m in MODELS.items() if (m.family, m.sizes) == (model.family, model.sizes))
    return next(same, None)


def resolve(choice: ModelChoice) -> Model:
    """The model that a user's name, config file or dict stands for."""
    if isinstance(choice, Mapping):
        return _from_config(choice)
    if not isinstance(choice, str) or choice.lower().endswith(".json"):
        config = read_json(Path(choice))
        try:
            return _from_config(config)
        except ValueError as error:
            raise ValueError(f"{choice}: {error}") from None
    key, _, tuning = choice.lower().rpartition("-")
    if choice.lower() == "tiny":
        return MODELS["tiny"]
    if key not in MODELS or key == "tiny" or tuning not in ("it", "pt"):
        names = ", ".join(spelled(key).replace(" or", ",") for key in MODELS)
        raise ValueError(f"{choice!r} is not a gemma.cpp model. Choose from {names}.")
    return dataclasses.replace(MODELS[key], instruction_tuned=tuning == "it")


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
    if key := known_as(model):
        model = MODELS[key]
    settings = {key: config[key] for key in ("name", "max_seq_len") if key in config}
    model = dataclasses.replace(model, **settings)
    if "window" in config:
        model = dataclasses.replace(model, windows=_alternating(model, config["window"]))
    return model
