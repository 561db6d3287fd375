"""`fxlathe.load`."""

import os
from typing import Any

from torch import nn

from fxlathe.checkpoints import loading
from fxlathe.generation import stock


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    verify: bool | None = None,
    mmap: bool = False,
) -> Any:
    """The model of a checkpoint, in eval mode.

    Args:
        folder: What `save` or `fxlathe compress` wrote. It may be read-only.
        model: A skeleton to fill in place, on the meta device too. A Hugging Face model or a
            SentenceTransformer needs none.
        verify: By default every file has to match its checksum, except the generation settings,
            the tokenizer's settings and the chat template, which may be edited. True checks those
            too, and False only a config that the model is built from.
        mmap: Whether to leave the tensors in the file, for a model that is too large for memory.
            The file must then stay as it is for as long as the model lives.
    """
    with stock.suspended(model if isinstance(model, nn.Module) else nn.Module()):
        loaded = loading.load(folder, model, verify=verify, mmap=mmap)
    stock.speed_up(loaded)
    return loaded
