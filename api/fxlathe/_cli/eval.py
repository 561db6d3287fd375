"""Measure how close a compressed language model stays to the dense one.

MODEL is compressed as the options say, or is a checkpoint from `fxlathe compress`, whose original
--dense names. The text is cut into chunks of 512 tokens, and the predictions from the second half
of each are scored, as `llama-perplexity -c 512 --kl-divergence` does.
"""

import argparse
import functools
import json
import sys

from fxlathe._cli.arguments import (
    add_calibration,
    add_model,
    add_options,
    calibration_from,
    options_from,
    positive_int,
)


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
    from fxlathe.checkpoints.scoring import score

    chosen = functools.partial(compress, **options)
    figures = score(
        arguments.model, arguments.dense, arguments.text, arguments.chunks, sources, chosen
    )
    print(json.dumps(figures) if arguments.json else _REPORT.format(**figures))


_REPORT = """\
KL divergence     {kl:.4g} +- {kl_error:.2g} (99th percentile {kl_p99:.3g})
top-1 agreement   {top1_agreement:.1%}
perplexity        {perplexity:.3f} (dense {dense_perplexity:.3f})
bits per weight   {bits_per_weight:.3f}
scored            {tokens} tokens in {chunks} chunks"""
