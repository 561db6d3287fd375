"""Loads the MODEL of a command. Import this inside `run`: it imports torch."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def import_transformers() -> Any:
    """The `transformers` module, or an error that says what to install."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this command needs transformers: pip install 'fxlathe[hf]'")
    return importlib.import_module("transformers")


def load_model(source: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """The model of a hub name or local folder, in eval mode. dtype "auto" keeps the stored one."""
    transformers = import_transformers()
    _check_path(source)
    with _one_line_errors(f"cannot load the model {source!r}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        model_class = next(filter(None, named), transformers.AutoModel)
        model = model_class.from_pretrained(source, config=config, dtype=dtype)
    return model.eval()


def load_tokenizer(source: str) -> Any:
    """The tokenizer that goes with `load_model(source)`."""
    transformers = import_transformers()
    with _one_line_errors(f"cannot load a tokenizer from {source!r}"):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _check_path(source: str) -> None:
    path = Path(source)
    if path.is_file():
        raise ValueError(f"{source!r} is a file. Give the model's folder, or its hub name.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"{source!r} has no config.json, so it is not a Hugging Face model.")
    if not path.exists() and (path.is_absolute() or source.startswith(".")):
        raise FileNotFoundError(f"there is no folder {source!r}.")


@contextlib.contextmanager
def _one_line_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client, safetensors and tokenizers each raise their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{what}: {cause}") from error
