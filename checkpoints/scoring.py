"""`fxlathe eval`: how close a compressed language model stays to the dense one, on a text."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.inputs import progress
from fxlathe.compression.language_models import context_of, is_causal
from fxlathe.compression.modules import bits_per_weight, packed_weights
from fxlathe.compression.text import read_calibration, read_chunks


def score(
    source: str,
    original: str | None,
    text: str,
    most_chunks: int,
    calibration: list[str] | None,
    compress: Callable[..., object],
) -> dict[str, Any]:
    """Without an `original`, `source` is dense, and goes through `compress` first."""
    is_compressed, original = bool(original), original or source
    tokenizer = load_tokenizer(original)
    chunks = read_chunks(text, tokenizer, most_chunks)
    batches = read_calibration(calibration, tokenizer)
    # In its stored type, so that what stays dense counts as it would in a checkpoint.
    model = load_model(source, "auto")
    _check_can_score(model, source, chunks)
    if not is_compressed:
        _check_is_dense(model, original)
        compress(model, batches)
    dense = load_model(original)  # Only now, so that it does not add to calibration's memory.
    _check_is_dense(dense, original)
    _check_can_score(dense, original, chunks)
    if len(sizes := {one.config.get_text_config().vocab_size for one in (dense, model)}) > 1:
        raise ValueError(
            f"{original} is not the original of {source}: their vocabularies have "
            f"{min(sizes)} and {max(sizes)} tokens. Give --dense the model that was compressed."
        )
    bits = bits_per_weight(model)
    model.float()  # bfloat16 activations would add an error of their own, as large as int8's.
    scored = (
        (chunk, predictions(dense, chunk), predictions(model, chunk))
        for chunk in progress(chunks, "scoring", "chunk")
    )
    figures = dataclasses.asdict(divergence(scored))
    return figures | {"chunks": len(chunks), "bits_per_weight": bits}


def _check_is_dense(model: Any, source: str) -> None:
    if packed_weights(model):
        raise ValueError(f"{source} is compressed. Name its original with --dense MODEL.")


def _check_can_score(model: Any, source: str, chunks: Tensor) -> None:
    if not is_causal(model):
        raise ValueError(
            f"{source} is a {type(model).__name__}, not a causal language model. "
            "Measure other models with fxlathe.compare."
        )
    if (limit := context_of(model)) and limit < chunks.shape[1]:
        raise ValueError(
            f"{source} takes {limit} tokens, fewer than a chunk's {chunks.shape[1]}. "
            "Measure it with fxlathe.compare."
        )
