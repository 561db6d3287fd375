"""The tokenizer that goes with an .sbs file."""

import importlib.util
import re
import tempfile
from pathlib import Path
from typing import Any

from fxlathe.checkpoints.files import check_file
from fxlathe.checkpoints.gemma_cpp.models import Model
from fxlathe.checkpoints.gemma_cpp.reading import read
from fxlathe.checkpoints.skeleton import import_transformers

_BESIDE = ("tokenizer.spm", "tokenizer.model")
_TURN_MARKS = ["<start_of_turn>", "<end_of_turn>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


class NoTokenizerError(ValueError):
    """Neither the file nor its folder has one."""


def load_tokenizer(path: Path) -> Any:
    """From the file itself, or else from a tokenizer in the same folder."""
    transformers, file = import_transformers(), read(path)
    pieces = file.tokenizer
    if pieces is None and (path.parent / "tokenizer.json").exists():
        return transformers.AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
    if pieces is None:
        beside = next((p for name in _BESIDE if (p := path.with_name(name)).exists()), None)
        if beside is None:
            raise NoTokenizerError(
                f"it holds none. Put {', '.join(_BESIDE)} or tokenizer.json beside it."
            )
        check_file(beside, "a SentencePiece model")
        pieces = beside.read_bytes()
    if importlib.util.find_spec("sentencepiece") is None:
        raise ImportError("this needs SentencePiece: pip install sentencepiece protobuf")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(pieces)
        tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    # A file of 2024 does not say how it was tuned, but names such as 2b-it-sfp.sbs do.
    tuned = "it" in re.split(r"[^a-z]", path.stem.lower())
    if file.has_toc and isinstance(file.model, Model):
        tuned = file.model.instruction_tuned
    if tuned and set(_TURN_MARKS) <= tokenizer.get_vocab().keys():
        tokenizer.add_special_tokens({"extra_special_tokens": _TURN_MARKS})
        tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer
