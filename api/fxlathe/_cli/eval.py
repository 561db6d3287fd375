"""Measure how close a compressed language model stays to the dense one.

MODEL is compressed as the options say, or is a checkpoint from `fxlathe compress`, whose original
--dense names. The text is cut into chunks of 512 tokens, and the predictions from the second half
of each are scored, as `llama-perplexity -c 512 --kl-divergence` does.
"""

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

from fxlathe._cli.arguments import (
    add_calibration,
    add_model,
    add_options,
    calibration_from,
    options_from,
    positive_int,
)

if TYPE_CHECKING:
    from torch import Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--text", metavar="FILE", required=True, help="the text to score")
    parser.add_argument(
        "--chunks", type=positive_int, default=32, help="at most this many chunks (default: 32)"
    )
    parser.add_argument("--dense", metavar="MODEL", help="the original, if MODEL is a checkpoint")
    add_options(parser, weights="int8")
    add_calibration(
        parser,
        "a text to calibrate on, self to sample one from the model, or none; may be repeated "
        "(default: none)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> None:
    options, sources = options_from(arguments), calibration_from(arguments)
    compressing = arguments.weights or arguments.override or sources or arguments.bits
    if arguments.dense and compressing:
        raise ValueError(
            "with --dense, MODEL is scored as it is. Leave out the compression options."
        )
    if arguments.dense and arguments.hadamard != "auto":
        print("with --dense, MODEL is scored as it is: --hadamard has no effect", file=sys.stderr)
    if arguments.bits and not arguments.calibration:
        raise ValueError("--bits measures each layer, so it needs --calibration FILE or self.")

    from fxlathe._compress import compress
    from fxlathe.checkpoints.opening import load_model, load_tokenizer
    from fxlathe.compression.divergence import divergence, predictions
    from fxlathe.compression.inputs import progress
    from fxlathe.compression.modules import bits_per_weight
    from fxlathe.compression.text import read_calibration, read_chunks

    original = arguments.dense or arguments.model
    tokenizer = load_tokenizer(original)
    chunks = read_chunks(arguments.text, tokenizer, arguments.chunks)
    calibration = read_calibration(sources, tokenizer)
    # In its stored type, so that what stays dense counts as it would in a checkpoint.
    model = load_model(arguments.model, "auto")
    _check_can_score(model, arguments.model, chunks)
    if not arguments.dense:
        _check_is_dense(model, original)
        compress(model, calibration, **options)
    dense = load_model(original)  # Only now, so that it does not add to calibration's memory.
    _check_is_dense(dense, original)
    _check_can_score(dense, original, chunks)
    if len(sizes := {one.config.get_text_config().vocab_size for one in (dense, model)}) > 1:
        raise ValueError(
            f"{original} is not the original of {arguments.model}: their vocabularies have "
            f"{min(sizes)} and {max(sizes)} tokens. Give --dense the model that was compressed."
        )
    bits = bits_per_weight(model)
    model.float()  # bfloat16 activations would add an error of their own, as large as int8's.
    scored = (
        (chunk, predictions(dense, chunk), predictions(model, chunk))
        for chunk in progress(chunks, "scoring", "chunk")
    )
    figures = dataclasses.asdict(divergence(scored))
    figures |= {"chunks": len(chunks), "bits_per_weight": bits}
    print(json.dumps(figures) if arguments.json else _REPORT.format(**figures))


def _check_is_dense(model: Any, source: str) -> None:
    from fxlathe.compression.modules import packed_weights

    if packed_weights(model):
        raise ValueError(f"{source} is compressed. Name its original with --dense MODEL.")


def _check_can_score(model: Any, source: str, chunks: "Tensor") -> None:
    from fxlathe.compression.language_models import context_of, is_causal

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


_REPORT = """\
KL divergence     {kl:.4g} +- {kl_error:.2g} (99th percentile {kl_p99:.3g})
top-1 agreement   {top1_agreement:.1%}
perplexity        {perplexity:.3f} (dense {dense_perplexity:.3f})
bits per weight   {bits_per_weight:.3f}
scored            {tokens} tokens in {chunks} chunks"""
