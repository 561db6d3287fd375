"""Reads a text file into chunks of tokens. Import this inside `run`: it imports torch."""

import codecs
import sys
from pathlib import Path
from typing import Any

import torch

CHUNK_TOKENS = 512
CALIBRATION_CHUNKS = 32

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Text holds no NUL, so in UTF-16 without a mark the zero bytes are the high halves.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(data) // 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_text(path: str | Path) -> str:
    """The file's text, in UTF-8, UTF-16 or UTF-32, with every line ending as a line feed."""
    data = Path(path).read_bytes()
    advice = f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8."
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{advice} (Byte {error.start}: {error.reason}.)") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{advice} (Line {line} holds a NUL character.)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_chunks(
    path: str | Path, tokenizer: Any, chunks: int = 32, *, may_be_short: bool = False
) -> torch.Tensor:
    """The first `chunks` whole chunks of the file, or all it has, as `[chunks, length]` ids.

    With `may_be_short`, a text of less than a chunk gives a shorter one.
    """
    ids = tokenizer(read_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    start = tokenizer.bos_token_id
    has_start = start is not None and tokenizer("a")["input_ids"][0] == start
    ids = [start] * has_start + ids
    length = min(len(ids), CHUNK_TOKENS) if may_be_short and len(ids) > 1 else CHUNK_TOKENS
    if len(ids) < length:
        raise ValueError(
            f"{path} has {len(ids)} tokens, too few for one chunk of {length}. Give a longer text."
        )
    cut = torch.tensor(ids[: min(chunks, len(ids) // length) * length]).view(-1, length)
    if has_start:  # As llama-perplexity does: a model that expects this token is lost without it.
        cut[:, 0] = start
    return cut


def read_calibration(sources: list[str] | None, tokenizer: Any) -> list[Any] | None:
    """The `calibration` of `compress`, from the names of text files and the word "self"."""
    batches: list[Any] = []
    share = max(CALIBRATION_CHUNKS // len(sources or [0]), 1)
    for source in sources or ():
        if source == "self":
            batches.append(source)
        else:
            # From all over the file: its start alone may hold a single topic.
            chunks = read_chunks(source, tokenizer, sys.maxsize, may_be_short=True)
            picks = torch.linspace(0, len(chunks) - 1, min(len(chunks), share))
            batches += chunks[picks.round().long()].split(1)
    return batches or None
