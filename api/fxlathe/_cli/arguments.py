"""Arguments that several commands share."""

import argparse
from typing import Any


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the MODEL that `loading.load_model` takes."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face hub name or folder, a checkpoint or an .sbs file",
    )


def add_options(parser: argparse.ArgumentParser, *, weights: str | None) -> None:
    """Adds the flags that `options_from` reads. `weights` is the command's default format."""
    parser.add_argument(
        "--weights",
        metavar="FORMAT",
        help=f"such as int8, int4, bf16 or sfp; none keeps them (default: {weights or 'none'})",
    )
    parser.add_argument(
        "--override",
        metavar="GLOB=FORMAT",
        action="append",
        type=_override,
        default=[],
        help="another format for the parameters whose names match; may be repeated",
    )
    parser.add_argument(
        "--hadamard",
        metavar="WHERE",
        default="auto",
        help="auto, ffn, all, prerotated or none (default: auto)",
    )
    parser.set_defaults(default_weights=weights)


def add_calibration(parser: argparse.ArgumentParser, sources: str) -> None:
    """Adds `--bits`, and `--calibration` with the help `sources`."""
    parser.add_argument("--bits", type=float, help="bits per weight, in place of --weights")
    parser.add_argument("--calibration", metavar="FILE", action="append", help=sources)


def calibration_from(arguments: argparse.Namespace) -> list[str] | None:
    """The sources of `--calibration`: an empty list for none, and None if it was not given."""
    sources: list[str] | None = arguments.calibration
    if not sources or "none" not in sources:
        return sources
    if len(sources) > 1 or arguments.bits:
        other = "--bits, which measures each layer" if arguments.bits else "another calibration"
        raise ValueError(f"--calibration none cannot go with {other}.")
    return []


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """The checked options of `compile` and `compress`, with `--bits` if the command has it."""
    from fxlathe.compression.options import Options

    bits = getattr(arguments, "bits", None)
    default = arguments.default_weights if bits is None else None
    options = {
        "weights": _value(arguments.weights or default),
        "bits": bits,
        "overrides": dict(arguments.override),
        "hadamard": _value(arguments.hadamard),
    }
    Options.parse(options)
    return options


def _value(text: str | None) -> str | None:
    return None if text in ("none", "None") else text


def _override(text: str) -> tuple[str, str | None]:
    glob, _, value = text.rpartition("=")
    if not glob:
        raise argparse.ArgumentTypeError(f"{text!r} is not like '*.down_proj.weight=int8'")
    return glob, _value(value)


def add_decoding(parser: argparse.ArgumentParser) -> None:
    """Adds what `decoding.open_model` reads."""
    add_model(parser)
    add_options(parser, weights="int8")
    parser.add_argument(
        "--kv-dtype",
        choices=("f16", "bf16", "f32", "int8"),
        help="the type of the KV cache (default: 16 bits)",
    )
