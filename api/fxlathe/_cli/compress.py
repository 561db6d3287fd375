"""Compress a model once, into a checkpoint that loads at once.

It gives what from_pretrained, fxlathe.compress and fxlathe.save give. The table has each layer's
size and its error: the norm of the change in its weights, over their norm.
"""

import argparse
import json
from typing import Any

from fxlathe._cli.arguments import add_calibration, add_options, calibration_from, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub name or a local folder")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", required=True, help="the checkpoint to write or replace"
    )
    add_options(parser, weights="int8")
    add_calibration(
        parser,
        "a text to calibrate on, self to sample one from the model, or none; may be repeated "
        "(default: self for a causal language model in an integer format, else none)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> None:
    options, calibration = options_from(arguments), calibration_from(arguments)

    from fxlathe._compress import compress
    from fxlathe.checkpoints.compressing import compress_to_folder

    report = compress_to_folder(arguments.model, arguments.output, options, calibration, compress)
    print(json.dumps(report) if arguments.json else _table(report))


def _table(report: dict[str, Any]) -> str:
    width = max((len(layer["name"]) for layer in report["layers"]), default=5)
    lines = [f"{'layer':<{width}}  format  {'shape':>14}  {'MB':>8}   bits   error"]
    for layer in report["layers"]:
        shape = "x".join(map(str, layer["shape"]))
        lines.append(
            f"{layer['name']:<{width}}  {layer['format']:<6}  {shape:>14}  "
            f"{layer['bytes'] / 1e6:8.2f}  {layer['bits']:5.2f}  {layer['error']:6.2%}"
        )
    total = f"{report['bytes'] / 1e6:,.1f} MB, {report['bits_per_weight']:.2f} bits per weight"
    return "\n".join([*lines, f"wrote {report['folder']}: {total}"])
