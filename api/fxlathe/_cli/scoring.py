"""The KL divergence that `fxlathe compress` puts on a model card."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.card import as_code
from fxlathe.checkpoints.tokenizers import tokenizer_at
from fxlathe.compression.divergence import Divergence, divergence, predictions
from fxlathe.compression.dry_run import float32_twin
from fxlathe.compression.language_models import context_of, is_causal
from fxlathe.compression.sources import Weight
from fxlathe.compression.text import CHUNK_TOKENS, chunks_of, read_documents


class Scoring:
    """Made before compressing, while the weights are there. It never holds them all in float32."""

    def __init__(self, model: Any, origin: Path, arguments: Namespace) -> None:
        self._expected: list[tuple[Tensor, Tensor]] = []
        self._text = "Python's language reference"
        try:
            tokenizer = tokenizer_at(origin) if arguments.chunks and is_causal(model) else None
        except Exception:  # Saving says what is wrong with it.
            tokenizer = None
        if tokenizer is None and arguments.text:
            raise ValueError("--text takes a causal language model with a tokenizer, and --chunks.")
        if tokenizer is None:
            return
        if arguments.text:
            text = read_documents(arguments.text, tokenizer)
            self._text = as_code(Path(arguments.text).name)
        else:
            from pydoc_data.topics import topics  # Every Python has it.

            text = topics["execmodel"] + topics["exceptions"] + topics["objects"] + topics["types"]
        name = arguments.text or self._text
        chunks = chunks_of(text, name, tokenizer, arguments.chunks, may_be_short=True)
        self._length = min(context_of(model) or CHUNK_TOKENS, chunks.shape[1])
        if self._length < 4 or chunks.max() >= model.get_input_embeddings().weight.shape[0]:
            return
        print("scoring the source, for the model card (--chunks 0 skips it)", file=sys.stderr)
        weights = (
            Weight([""], p) for p in model.parameters() if p.is_floating_point() and p.dim() > 1
        )
        try:
            twin = float32_twin(model, {id(weight.parameter): weight for weight in weights})
            self._expected = [(ids, predictions(twin, ids)) for ids in chunks[:, : self._length]]
        except Exception as error:  # Model code raises all kinds, and the card can do without.
            cause = str(error).partition("\n")[0]
            print(f"the card gets no KL, since a copy did not run: {cause}", file=sys.stderr)

    def of(self, model: Any) -> tuple[Divergence, str] | None:
        """With a description of its method."""
        if not self._expected:
            return None
        twin = float32_twin(model, {}).to(torch.float32)
        found = divergence((ids, want, predictions(twin, ids)) for ids, want in self._expected)
        chunks = f"{len(self._expected)} chunks of {self._length} tokens"
        return found, f"on the second halves of {chunks} of {self._text}"
