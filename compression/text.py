"""Reads a text or JSONL file into chunks of tokens."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

CHUNK_TOKENS = 512
CALIBRATION_CHUNKS = 32

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# The fields that make up a record's text.
_FORMS = (("text",), ("content",), ("messages",), ("prompt", "completion"))


def read_text(path: str | Path) -> str:
    """The file's text, with every line ending as a line feed."""
    advice = f"{path} is not text in UTF-8. Save it as UTF-8."
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{advice} (Byte {error.start}: {error.reason}.)") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{advice} (Line {line} holds a NUL character.)")
    return text


def read_documents(path: str | Path, tokenizer: Any) -> str:
    """A plain file's text, or that of a JSONL file's records with an empty line between them."""
    text = read_text(path)
    lines = {at: line.strip() for at, line in enumerate(text.split("\n"), 1) if line.strip()}
    named = Path(path).suffix.lower() in _JSON_SUFFIXES
    if not (named or all(line[0] + line[-1] == "{}" for line in lines.values())):
        return text
    documents = []
    for at, line in lines.items():
        try:
            documents.append(_document(json.loads(line), tokenizer))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {at} of {path} is not JSON ({error.msg}). Give JSONL, with one object on "
                "each line, or plain text in a .txt file."
            ) from None
        except ValueError as error:
            raise ValueError(f"line {at} of {path} {error}") from None
    return "\n\n".join(documents)


def _document(record: Any, tokenizer: Any) -> str:
    if not isinstance(record, dict):
        raise ValueError('is no object. Write each record as {"text": "..."} on a line of its own.')
    forms = [form for form in _FORMS if all(record.get(name) is not None for name in form)]
    if len(forms) != 1:
        raise ValueError(
            f"has the fields {', '.join(record) or '(none)'}. It needs exactly one of text, "
            "content, messages, or prompt with completion, that is not null."
        )
    parts = [record[name] for name in forms[0]]
    if forms[0] != ("messages",) and all(isinstance(part, str) for part in parts):
        return "".join(parts)
    messages = [each for part in parts for each in (part if isinstance(part, list) else [part])]
    if not all(
        isinstance(each, dict) and "role" in each and ("content" in each or "tool_calls" in each)
        for each in messages
    ):
        raise ValueError(
            f"has neither text nor messages with a role and content in {' and '.join(forms[0])}."
        )
    if not tokenizer.chat_template:
        raise ValueError("is a chat, and this model has no chat template. Give it plain text.")
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # Templates raise jinja's errors, as for a system message.
        raise ValueError(f"is a chat that the model's template refuses: {error}") from error


def read_chunks(
    path: str | Path, tokenizer: Any, chunks: int = 32, *, may_be_short: bool = False
) -> torch.Tensor:
    """The first `chunks` whole chunks of the file, or all it has, as `[chunks, length]` ids.

    With `may_be_short`, a text of less than a chunk gives a shorter one.
    """
    text = read_documents(path, tokenizer)
    return chunks_of(text, str(path), tokenizer, chunks, may_be_short=may_be_short)


def chunks_of(
    text: str, name: str, tokenizer: Any, chunks: int, *, may_be_short: bool
) -> torch.Tensor:
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    start = tokenizer.bos_token_id
    has_start = start is not None and tokenizer("a")["input_ids"][0] == start
    ids = [start] * (has_start and ids[:1] != [start]) + ids
    length = min(len(ids), CHUNK_TOKENS) if may_be_short and len(ids) > 1 else CHUNK_TOKENS
    if len(ids) < length:
        raise ValueError(
            f"{name} has {len(ids)} tokens, too few for one chunk of {length}. Give a longer text."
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
