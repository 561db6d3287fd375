"""The `toc` and `config` blobs: records of 32-bit words.

A record is described once, by a dict of its fields in order. Each value gives the field's type, and
its default for an older file that ends before it. A list's one item describes all its items.
"""

import io
import math
import struct
from typing import Any

import torch

from fxlathe.checkpoints.files import errors_as
from fxlathe.checkpoints.gemma_cpp.models import Model, known_as
from fxlathe.formats import nuq
from fxlathe.formats.table import FORMATS, Format

TYPE_NUMBERS = {"f32": 1, "bf16": 2, "sfp": 3, "nuq": 4, "int8": 8}
TYPE_PREFIXES = {"f32": "F", "bf16": "B", "sfp": "$", "nuq": "2"}
TYPES = {"f32": Format(bits=32, code_type=torch.float32, encode=torch.Tensor.float)}
TYPES |= {name: FORMATS[name] for name in ("bf16", "sfp", "nuq")}  # Its int8 is another format.

# gemma.cpp takes the sizes from the file, so other sizes borrow the smallest model's id.
_MODEL_IDS = {"9b": 3, "27b": 4, "gemma2-2b": 7}
# In the order of a layer's scales, which is that of the raw file and not of the blobs.
SCALED_NAMES = (
    *("att_ein", "qkv_ein", "gr_lin_x_w", "gr_lin_y_w", "gr_lin_out_w", "gr_gate_w"),
    *("gating_ein", "linear_w"),
)

Record = dict[str, Any]


def _zeros(*names: str) -> Record:
    return dict.fromkeys(names, 0)


_TENSOR = {"name": "", **_zeros("type", "unit", "count", "rows", "cols"), "scale": 1.0, "stride": 0}
_LAYER = _zeros(
    *("width", "griffin_width", "hidden", "heads", "kv_heads", "head_size", "conv_width"),
    *("ffn_bias", "output_bias", "gating", "post_norm", "kind", "activation", "rope", "qk_norm"),
)
_VISION = _zeros("width", "length", "scales") | {"patch": 14, "image": 224, "layers": 0, "pool": 1}
_CONFIG = {
    "version": 1,
    "name": "",
    **_zeros("id", "wrapping", "type", "layers", "width", "vocabulary", "max_seq_len", "scales"),
    "attention_cap": 0.0,
    "final_cap": 0.0,
    "absolute_positions": 0,
    "local": 0,
    "query_scale": 0,
    "layer_records": [_LAYER],
    "windows": [0],
    "norm_groups": 1,
    "vision": _VISION,
    "pool": 1,
    "eos": 1,
    "second_eos": 1,
    "scaled_names": [""],
}
# What a Model has under the same name.
_OF_LAYER = ("hidden", "heads", "kv_heads", "head_size")
_OF_MODEL = ("name", "layers", "width", "vocabulary", "max_seq_len", "attention_cap", "final_cap")


def _encoded(value: Any) -> bytes:
    if isinstance(value, int | float):
        return struct.pack("<f" if isinstance(value, float) else "<I", value)
    if isinstance(value, list | tuple):
        return b"".join(map(_encoded, (len(value), *value)))
    if isinstance(value, str):
        body = value.encode() + bytes(-len(value) % 4)
    else:
        body = b"".join(map(_encoded, value.values()))
    return _encoded(len(body) // 4) + body


def _decoded(words: io.BytesIO, like: Any) -> Any:
    word = words.read(4)
    if isinstance(like, int | float):
        kind = "<f" if isinstance(like, float) else "<I"
        value = struct.unpack(kind, word)[0] if len(word) == 4 else like
        if not math.isfinite(value):
            raise ValueError(f"it is corrupt: a scale or a soft cap is {value}")
        return value
    count, left = int.from_bytes(word, "little"), len(words.getbuffer()[words.tell() :]) // 4
    if count > left:
        raise ValueError(f"it is corrupt: a field claims {count} of {left} words")
    if isinstance(like, list):
        return [_decoded(words, like[0]) for _ in range(count)]
    if isinstance(like, dict):
        fields = io.BytesIO(words.read(4 * count))
        return {name: _decoded(fields, each) for name, each in like.items()}
    text = words.read(4 * count).rstrip(b"\0").decode("latin-1")
    if len(text) > 256 or not (text.isascii() and text.isprintable()):
        raise ValueError(f"it is corrupt: {text[:20]!a} is not a name")
    return text


def stored_bytes(kind: str, count: int) -> int:
    spec = TYPES[kind]
    return nuq.stream_size(count) if spec.stream_group else count * spec.code_type.itemsize


def toc_entry(name: str, kind: str, shape: tuple[int, ...], scale: float) -> bytes:
    unit, rows, cols = TYPES[kind].code_type.itemsize, math.prod(shape[:-1]), shape[-1]
    if (count := stored_bytes(kind, rows * cols) // unit) >= 1 << 32:
        raise ValueError(f"{name} has more elements than a v2 file can count.")
    fields = {"name": name, "type": TYPE_NUMBERS[kind], "unit": unit, "count": count}
    return _encoded(_TENSOR | fields | {"rows": rows, "cols": cols, "scale": scale, "stride": cols})


def parse_toc(data: bytes) -> list[tuple[str, str, int, int, float]]:
    """The name, type, rows, columns and scale of each tensor."""
    kinds = {number: kind for kind, number in TYPE_NUMBERS.items()}
    words, entries = io.BytesIO(data), []
    while words.tell() + 4 <= len(data):
        name, number, _, _, rows, cols, scale, stride = _decoded(words, _TENSOR).values()
        if not (name and rows and cols) or stride not in (0, cols):
            raise ValueError(f"it is corrupt: {name!r} is {rows} x {cols}, with stride {stride}")
        entries.append((name, kinds.get(number, f"type {number}"), rows, cols, scale))
    return entries


def config_bytes(model: Model, weight_type: str) -> bytes:
    """The config of a Gemma 2 model."""
    layer = _LAYER | {key: getattr(model, key) for key in ("width", *_OF_LAYER)} | {"post_norm": 1}
    settings = {
        "id": _MODEL_IDS.get(known_as(model), _MODEL_IDS["gemma2-2b"]),
        "wrapping": not model.instruction_tuned,
        "type": TYPE_NUMBERS[weight_type],
        "query_scale": model.queries_scaled_by_width,
        "layer_records": [layer] * model.layers,
        "windows": model.attention_windows,
        "eos": model.eos_ids[0],
        "second_eos": model.eos_ids[-1],
        "scaled_names": SCALED_NAMES,
    }
    return _encoded(_CONFIG | {key: getattr(model, key) for key in _OF_MODEL} | settings)


def parse_config(data: bytes) -> Model | str:
    """The model that a config describes, or why it is not one of ours."""
    config = _decoded(io.BytesIO(data), _CONFIG)
    name, count, layers = config["name"], config["layers"], config["layer_records"]
    if config["version"] != 1:
        return f"{name} is of the newer model family {config['version']}"
    if not layers or len(layers) != count or len(config["windows"]) != count:
        raise ValueError(f"it is corrupt: its config does not describe each of {count} layers")
    unusual = [layers[0][key] for key in ("ffn_bias", "kind", "activation", "rope", "qk_norm")]
    unusual += config["absolute_positions"], config["vision"]["width"], config["query_scale"] > 1
    if any(unusual):
        return f"{name} has layers that Gemma and Gemma 2 lack"
    if layers.count(layers[0]) != count:
        return f"the layers of {name} differ from each other"
    with errors_as("its config is corrupt"):
        return Model(
            "gemma2" if layers[0]["post_norm"] else "gemma",
            **{key: config[key] for key in _OF_MODEL},
            **{key: layers[0][key] for key in _OF_LAYER},
            instruction_tuned=config["wrapping"] == 0,
            windows=tuple(config["windows"]),
            queries_scaled_by_width=config["query_scale"] == 1,
            eos_ids=(config["eos"], config["second_eos"]),
        )
