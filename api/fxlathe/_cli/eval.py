"""`fxlathe eval`: how close a compressed language model stays to the dense one, on a text."""

import dataclasses
import json
import sys
from argparse import Namespace
from typing import Any

import torch

from fxlathe._cli.arguments import calibration_from, device_from, options_from
from fxlathe._compress import compress
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.inputs import progress
from fxlathe.compression.language_models import context_of, is_causal
from fxlathe.compression.modules import bits_per_weight, packed_weights
from fxlathe.compression.text import CHUNK_TOKENS, read_calibration, read_chunks
from fxlathe.kernels import gpu

_REPORT = """\
KL divergence     {kl:.4g} +- {kl_error:.2g} (99th percentile {kl_p99:.3g})
top-1 agreement   {top1_agreement:.1%}
perplexity        {perplexity:.3f} (dense {dense_perplexity:.3f})
bits per weight   {bits_per_weight:.3f}
scored            {tokens} tokens in {chunks} chunks"""


def run(arguments: Namespace) -> None:
    options, sources = options_from(arguments), calibration_from(arguments)
    if arguments.dense and (arguments.weights or arguments.override or sources or arguments.bits):
        raise ValueError("with --dense, MODEL is scored as it is. Leave out the format's flags.")
    if arguments.dense and arguments.hadamard != "auto":
        print("with --dense, MODEL is scored as it is: --hadamard has no effect", file=sys.stderr)
    if arguments.bits and not sources:
        raise ValueError("--bits measures each layer, so it needs --calibration FILE or self.")
    original, device = arguments.dense or arguments.model, device_from(arguments)
    tokenizer = load_tokenizer(original)
    chunks = read_chunks(arguments.text, tokenizer, arguments.chunks)
    batches = read_calibration(sources, tokenizer)
    # In its stored type, so that what stays dense counts as it would in a checkpoint.
    model = _load(arguments.model, "auto", is_dense=not arguments.dense)
    gpu.move(model, device)
    if not arguments.dense:
        compress(model, batches, **options)
    dense = _load(original, torch.float32, is_dense=True)  # Late, for calibration's memory.
    if len(sizes := {one.config.get_text_config().vocab_size for one in (dense, model)}) > 1:
        raise ValueError(
            f"{original} is not the original of {arguments.model}: their vocabularies have "
            f"{min(sizes)} and {max(sizes)} tokens. Give --dense the model that was compressed."
        )
    counts = {"chunks": len(chunks), "bits_per_weight": bits_per_weight(model)}
    model.float()  # bfloat16 activations would add an error of their own, as large as int8's.
    gpu.move(dense, device)
    scored = (
        (chunk, predictions(dense, chunk), predictions(model, chunk))
        for chunk in progress(chunks, "scoring", "chunk")
    )
    figures = dataclasses.asdict(divergence(scored)) | counts
    print(json.dumps(figures) if arguments.json else _REPORT.format(**figures))


def _load(source: str, dtype: torch.dtype | str, *, is_dense: bool) -> Any:
    model, advice = load_model(source, dtype), "Measure it with fxlathe.compare."
    if not is_causal(model):
        raise ValueError(f"{source} is a {type(model).__name__}, not a causal model. {advice}")
    if (limit := context_of(model)) and limit < CHUNK_TOKENS:
        raise ValueError(f"{source} takes {limit} tokens, and a chunk has {CHUNK_TOKENS}. {advice}")
    if is_dense and packed_weights(model):
        raise ValueError(f"{source} is compressed. Name its original with --dense MODEL.")
    return model
