"""The `toc` and `config` blobs: records of 32-bit words."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxlathe.checkpoints.gemma_cpp._models import Model, known_as
from fxlathe.formats import nuq

TYPE_NUMBERS = {"f32": 1, "bf16": 2, "sfp": 3, "nuq": 4, "int8": 8}
TYPE_PREFIXES = {"f32": "F", "bf16": "B", "sfp": "$", "nuq": "2"}
ELEMENT_BYTES = {"f32": 4, "bf16": 2, "sfp": 1, "nuq": 1}

# gemma.cpp takes the sizes from the file, so other sizes borrow the smallest model's id.
_MODEL_IDS = {"9b": 3, "27b": 4, "gemma2-2b": 7}
# In the order of a layer's scales, which is that of the raw file and not of the blobs.
SCALED_NAMES = (
    *("att_ein", "qkv_ein", "gr_lin_x_w", "gr_lin_y_w", "gr_lin_out_w", "gr_gate_w"),
    *("gating_ein", "linear_w"),
)
_NO_VISION = (0, 0, 0, 14, 224, 0, 1)


class Entry(NamedTuple):
    """One tensor in a table of contents."""

    name: str
    type: str
    rows: int
    cols: int
    scale: float

    @property
    def nbytes(self) -> int:
        count = self.rows * self.cols
        return nuq.stream_size(count) if self.type == "nuq" else count * ELEMENT_BYTES[self.type]


Field = int | float | str | bytes


def _words(*fields: Field) -> bytes:
    return b"".join(map(_encoded, fields))


def _encoded(field: Field) -> bytes:
    if isinstance(field, str):
        return _record(field.encode() + bytes(-len(field) % 4))
    if isinstance(field, bytes):
        return field
    return struct.pack("<f" if isinstance(field, float) else "<I", field)


def _record(*fields: Field) -> bytes:
    body = _words(*fields)
    return _words(len(body) // 4, body)


def _list(items: Sequence[Field]) -> bytes:
    return _words(len(items), *items)


def toc_bytes(entries: Iterable[Entry]) -> bytes:
    def record(e: Entry) -> bytes:
        element = ELEMENT_BYTES[e.type]
        if (count := e.nbytes // element) >= 1 << 32:
            raise ValueError(f"{e.name} has more elements than a v2 file can count.")
        return _record(
            e.name, TYPE_NUMBERS[e.type], element, count, e.rows, e.cols, e.scale, e.cols
        )

    return b"".join(map(record, entries))


def config_bytes(model: Model, weight_type: str) -> bytes:
    """The config of a Gemma 2 model."""
    attention = (model.heads, model.kv_heads, model.head_size)
    layer = _record(model.width, 0, model.hidden, *attention, 0, 0, 0, 0, 1, 0, 0, 0, 0)
    return _record(
        *(1, model.name, _MODEL_IDS.get(known_as(model) or "", _MODEL_IDS["gemma2-2b"])),
        *(int(not model.instruction_tuned), TYPE_NUMBERS[weight_type]),
        *(model.layers, model.width, model.vocabulary, model.max_seq_len, 0),
        *(model.attention_cap, model.final_cap, 0, 0, int(model.queries_scaled_by_width)),
        *(_list([layer] * model.layers), _list(model.attention_windows)),
        *(1, _record(*_NO_VISION), 1, model.eos_ids[0], model.eos_ids[-1], _list(SCALED_NAMES)),
    )


class _Reader:
    """Reads one record's fields. Those past its end take defaults, as in an older file."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    @property
    def remaining(self) -> int:
        return (len(self._data) - self._at) // 4

    def _take(self, words: int) -> bytes:
        if words > self.remaining:
            raise ValueError(f"it is corrupt: a field claims {words} of {self.remaining} words")
        self._at += 4 * words
        return self._data[self._at - 4 * words : self._at]

    def integer(self, default: int = 0) -> int:
        return int.from_bytes(self._take(1), "little") if self.remaining else default

    def integers(self, count: int) -> list[int]:
        return [self.integer() for _ in range(count)]

    def real(self, default: float = 0.0) -> float:
        value: float = struct.unpack("<f", self._take(1))[0] if self.remaining else default
        if not math.isfinite(value):
            raise ValueError(f"it is corrupt: a scale or a soft cap is {value}")
        return value

    def string(self) -> str:
        text = self._take(self.integer()).rstrip(b"\0").decode("latin-1")
        if len(text) > 256 or not (text.isascii() and text.isprintable()):
            raise ValueError(f"it is corrupt: {text[:20]!a} is not a name")
        return text

    def length(self) -> int:
        """The element count of a list."""
        if (count := self.integer()) > self.remaining:
            raise ValueError(f"it is corrupt: a list claims {count} of {self.remaining} words")
        return count

    def record(self) -> "_Reader":
        return _Reader(self._take(self.integer()))


def parse_toc(data: bytes) -> list[Entry]:
    types = {number: name for name, number in TYPE_NUMBERS.items()}
    toc, entries = _Reader(data), []
    while toc.remaining:
        record = toc.record()
        name, (number, _, _, rows, cols) = record.string(), record.integers(5)
        scale, stride = record.real(1.0), record.integer()
        if not (name and rows and cols) or stride not in (0, cols):
            raise ValueError(
                f"it is corrupt: {name!r} is {rows} x {cols} with a stride of {stride}"
            )
        entries.append(Entry(name, types.get(number, f"type {number}"), rows, cols, scale))
    return entries


def parse_config(data: bytes) -> Model | str:
    """The model that a config describes, or why it is not one of ours."""
    config = _Reader(data).record()
    version, name = config.integer(1), config.string()
    _, wrapping, _, layers, width, vocabulary, max_seq_len, _ = config.integers(8)
    caps = config.real(), config.real()
    absolute_positions, _, query_scale = config.integers(3)
    records = [config.record().integers(15) for _ in range(config.length())]
    windows = tuple(config.integers(config.length()))
    config.integer()
    vision_width, _ = config.record().integer(), config.integer()
    eos_ids = config.integer(1), config.integer(1)
    if version != 1:
        return f"{name} is of the newer model family {version}"
    if not records or len(records) != layers or len(windows) != layers:
        raise ValueError(f"it is corrupt: its config does not describe each of {layers} layers")
    _, _, hidden, heads, kv_heads, head_size, _, biased, _, _, post_norm, *unusual = records[0]
    if any(unusual) or biased or absolute_positions or vision_width or query_scale > 1:
        return f"{name} has layers that Gemma and Gemma 2 lack"
    if records.count(records[0]) != layers:
        return f"the layers of {name} differ from each other"
    family = "gemma2" if post_norm else "gemma"
    settings = (name, wrapping == 0, max_seq_len, windows, *caps, query_scale == 1, eos_ids)
    try:
        return Model(
            family, layers, vocabulary, width, hidden, heads, kv_heads, head_size, *settings
        )
    except ValueError as error:
        raise ValueError(f"its config is corrupt: {str(error).rstrip('.')}") from None
