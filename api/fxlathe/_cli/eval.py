"""Measure how close a compressed language model stays to the dense one.

MODEL is compressed as the options say, or is a checkpoint from `fxlathe compress`, whose original
--dense names. The text is cut into chunks of 512 tokens, and the predictions from the second half
of each are scored, as `llama-perplexity -c 512 --kl-divergence` does.
"""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from fxlathe._cli.arguments import (
    add_calibration,
    add_model,
    add_options,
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
        "a text to calibrate on, or self to sample one from the model; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    compressing = arguments.weights or arguments.override or arguments.calibration
    if arguments.dense and (compressing or arguments.bits):
        raise ValueError(
            "with --dense, MODEL is scored as it is. Leave out the compression options."
        )
    if arguments.bits and not arguments.calibration:
        raise ValueError("--bits measures each layer, so it needs --calibration FILE or self.")

    from fxlathe._cli.loading import load_model, load_tokenizer
    from fxlathe._cli.text import read_calibration, read_chunks
    from fxlathe._compress import compress
    from fxlathe.compression.divergence import divergence, predictions
    from fxlathe.compression.inputs import progress
    from fxlathe.compression.modules import bits_per_weight

    tokenizer = load_tokenizer(arguments.dense or arguments.model)
    chunks = read_chunks(arguments.text, tokenizer, arguments.chunks)
    calibration = read_calibration(arguments.calibration, tokenizer)
    dense = _load_dense(arguments.dense or arguments.model, chunks)
    if arguments.dense:
        model = load_model(arguments.model, "auto")
    else:
        # In its stored type, so that what stays dense counts as it would in a checkpoint.
        model = compress(load_model(arguments.model, "auto"), calibration, **options)
    bits = bits_per_weight(model)
    model.float()  # bfloat16 activations would add an error of their own, as large as int8's.
    scored = (
        (chunk, predictions(dense, chunk), predictions(model, chunk))
        for chunk in progress(chunks, "scoring", "chunk")
    )
    figures = dataclasses.asdict(divergence(scored))
    figures |= {"chunks": len(chunks), "bits_per_weight": bits}
    print(json.dumps(figures) if arguments.json else _REPORT.format(**figures))


def _load_dense(source: str, chunks: "Tensor") -> Any:
    from fxlathe._cli.loading import load_model
    from fxlathe.compression.calibration.sampling import is_causal
    from fxlathe.compression.modules import packed_weights

    model = load_model(source)
    if packed_weights(model):
        raise ValueError(f"{source} is compressed. Name its original with --dense MODEL.")
    if not is_causal(model):
        raise ValueError(
            f"{source} is a {type(model).__name__}, not a causal language model. "
            "Measure other models with fxlathe.compare."
        )
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < chunks.shape[1]:
        raise ValueError(
            f"{source} takes {limit} tokens, fewer than a chunk's {chunks.shape[1]}. "
            "Measure it with fxlathe.compare."
        )
    return model


_REPORT = """\
KL divergence     {kl:.4g} +- {kl_error:.2g} (99th percentile {kl_p99:.3g})
top-1 agreement   {top1_agreement:.1%}
perplexity        {perplexity:.3f} (dense {dense_perplexity:.3f})
bits per weight   {bits_per_weight:.3f}
scored            {tokens} tokens in {chunks} chunks"""
