"""The commands and their flags. A function's docstring is its command's help."""

import functools
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any, NoReturn

_MODEL = "a folder or hub name, dense or quantised; a checkpoint; or a .gguf or .sbs file"


def _generate(parser: ArgumentParser) -> None:
    """Answer a prompt, chat, describe a picture or transcribe speech.

    A dense model is compressed first. The answer goes to stdout, and its speed to stderr. Under
    torchrun, the processes share the model.
    """
    add_decoding(parser)
    parser.add_argument("--prompt", help="without it, each line of input is a turn of a chat")
    _add_files(parser, "for the first turn")
    parser.add_argument("--language", help="of the speech, such as en (default: the model's guess)")
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--raw", action="store_true", help="go on from the text: no chat template")
    parser.add_argument("--max-new-tokens", type=_count, metavar="N", help="(default: 512)")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's own)")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--repetition-penalty", type=float, metavar="PENALTY")
    parser.add_argument("--seed", type=int)
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--draft", metavar="MODEL", help="a smaller model with the same tokenizer, for speed")
    drafts("--no-speculation", action="store_true", help="draft no tokens, not even from the text")


def _serve(parser: ArgumentParser) -> None:
    """Serve a language or embedding model behind the OpenAI API.

    A dense model is compressed first. If FXLATHE_API_KEY is set, requests need that key, and only
    then may the server listen beyond this machine. Under torchrun, the processes share the model.
    """
    add_decoding(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")
    add("--name", action="append", help="of the model in requests; may be repeated")
    origin = "a site whose pages may call it, such as http://localhost:3000; may be repeated"
    add("--allow-origin", metavar="ORIGIN", action="append", default=[], help=origin)
    add("--context", type=_count, metavar="N", help="the longest text (default: the model's)")
    add(
        "--memory",
        type=_gigabytes,
        metavar="GB",
        help="for state (default: a quarter of all; on a GPU, half of what is free)",
    )
    add("--parallel", type=_count, default=16, metavar="N", help="answers at once (default: 16)")
    queue, waiting = functools.partial(_count, least=0), "requests that may wait (default: 64)"
    add("--queue", type=queue, default=64, metavar="N", help=waiting)
    add("--no-speculation", action="store_true", help="draft no tokens from the text")


def _eval(parser: ArgumentParser) -> None:
    """Measure how close a compressed language model stays to the dense one.

    MODEL is compressed as the options say, or is a checkpoint from `fxlathe compress`, whose
    original --dense names. The text is cut into chunks of 512 tokens, and the predictions from the
    second half of each are scored, as `llama-perplexity -c 512 --kl-divergence` does.
    """
    _add_model(parser)
    _add_calibration(parser, "none")
    parser.add_argument("--text", metavar="FILE", required=True, help="the text to score")
    parser.add_argument("--chunks", type=_count, default=32, help="at most so many (default: 32)")
    parser.add_argument("--dense", metavar="MODEL", help="the original, if MODEL is a checkpoint")


def _bench(parser: ArgumentParser) -> None:
    """Measure prefill, decode, start-up and memory.

    Cases take turns for several rounds, with the machine's read bandwidth measured between them.
    """
    add_decoding(parser)
    add = functools.partial(parser.add_argument, metavar="N", type=_count)
    add("--prefill", default=512, help="tokens in the prompt (default: 512)")
    add("--decode", default=64, help="tokens to decode (default: 64)")
    depth = functools.partial(_count, least=0)
    add("--depth", type=depth, nargs="+", default=[0, 2048], help="tokens before (default: 0 2048)")
    add("--batch", nargs="+", default=[1, 8], help="sequences at once (default: 1 8)")
    add("--rounds", default=3, help="(default: 3)")


def _explain(parser: ArgumentParser) -> None:
    """Show what the backend does with each layer of a model, and why.

    The model runs once, on a made-up input. A compressed checkpoint is shown as it is.
    """
    _add_model(parser)
    parser.add_argument("--tokens", type=_count, default=16, help="in the input (default: 16)")
    parser.add_argument("--html", metavar="FILE", help="also write a page that draws one block")


def _compress(parser: ArgumentParser) -> None:
    """Compress a model once, into a checkpoint that loads at once.

    It gives what from_pretrained, fxlathe.compress and fxlathe.save give. The table has each
    layer's size and its error: the norm of the change in its weights, over their norm. A model
    card records the source, its licence, the size and the KL divergence from the source.
    After a kill, the same command goes on with the calibration from where it was.
    """
    _add_model(parser, "a folder or hub name, dense or quantised, or a .gguf file")
    _add_calibration(parser, "self for a causal language model in an integer format, else none")
    _add_files(parser, "to calibrate on")
    parser.add_argument("-o", "--output", metavar="FOLDER", required=True, help="the checkpoint")
    parser.add_argument(
        "--text", metavar="FILE", help="to measure the KL on (default: Python's manual)"
    )
    chunks, help = functools.partial(_count, least=0), "of that text; 0 measures none (default: 2)"
    parser.add_argument("--chunks", type=chunks, default=2, metavar="N", help=help)


def _compress_weights(parser: ArgumentParser) -> None:
    """Write a gemma.cpp .sbs file, in place of its compress_weights."""
    for flag, metavar, help in (
        ("weights", "IN", "a raw .bin of f32, or a Gemma, Gemma 2 or RecurrentGemma folder"),
        ("compressed_weights", "OUT.sbs", "the file to write or replace"),
        ("model", "NAME", "of a .bin: 2b, 7b, gr2b, gemma2-2b, 9b or 27b with -it or -pt; or tiny"),
        ("config", "FILE.json", "in place of --model: family, L, V, D, F, H, K and Q"),
        ("weight_type", "TYPE", "f32, bf16 or sfp (default); in a v2 file also nuq"),
        ("container", "VERSION", "v1 (default) for the gemma.cpp of 2024, v2 for today's"),
        ("tokenizer", "FILE", "a SentencePiece model for a v2 file (default: the folder's)"),
        ("num_threads", "N", "does not change the output (default: one a core)"),
    ):
        spellings = dict.fromkeys((f"--{flag}", f"--{flag.replace('_', '-')}"))
        parser.add_argument(*spellings, metavar=metavar, help=help, action="append")
    parser.set_defaults(parser=parser)


COMMANDS = {
    declare.__name__[1:].replace("_", "-"): declare
    for declare in (_generate, _serve, _eval, _bench, _explain, _compress, _compress_weights)
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def make_parser() -> ArgumentParser:
    parser = _Parser(prog="fxlathe", description="Compress a model and run it on SIMD kernels.")
    facts = "show the versions, instruction set and threads"
    parser.add_argument("--version", action="store_true", help=facts)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, declare in COMMANDS.items():
        text = declare.__doc__ or ""
        declare(commands.add_parser(name, help=text.partition("\n")[0], description=text))
    return parser


def _add_model(parser: ArgumentParser, kinds: str = _MODEL) -> None:
    """Adds MODEL, the flags that `options_from` reads, and `--json`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=kinds)
    add("--revision", help="a branch, tag or commit on the hub, as in MODEL@REVISION")
    add("--weights", metavar="FORMAT", help="such as int8 (default), int4 or sfp; none keeps them")
    override = "another format for the parameters whose names match; may be repeated"
    add("--override", metavar="GLOB=FORMAT", action="append", type=_override, help=override)
    hadamard = "auto (default), ffn, all, prerotated or none"
    add("--hadamard", metavar="WHERE", default="auto", help=hadamard)
    add("--device", default="cpu", help="where the model runs, such as cuda (default: cpu)")
    add("--json", action="store_true", help="print the results as JSON")


def add_decoding(parser: ArgumentParser) -> None:
    """Adds what `decoding.open_model` reads."""
    _add_model(parser)
    types = ("f16", "bf16", "f32", "int8")
    parser.add_argument("--kv-dtype", choices=types, help="of the KV cache (default: 16 bits)")


def _add_files(parser: ArgumentParser, purpose: str) -> None:
    for flag, kind in (("--image", "a picture"), ("--audio", "a sound")):
        help = f"{kind} {purpose}; may be repeated"
        parser.add_argument(flag, metavar="FILE", action="append", default=[], help=help)


def _add_calibration(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--bits", type=float, help="bits per weight, in place of --weights")
    sources = "a text to calibrate on, self to sample one from the model, or none; may be repeated"
    help = f"{sources} (default: {default})"
    parser.add_argument("--calibration", metavar="FILE", action="append", help=help)


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def _port(text: str) -> int:
    if (port := _count(text, least=0)) > 65535:
        raise ArgumentTypeError(f"{text!r} is not a port, which is at most 65535")
    return port


def _gigabytes(text: str) -> int:
    if not re.fullmatch(r"\d{0,9}\.?\d+", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number of gigabytes, such as 4 or 0.5")
    return int(float(text) * 1e9)


def _override(text: str) -> tuple[str, str | None]:
    glob, _, value = text.rpartition("=")
    if not glob:
        raise ArgumentTypeError(f"{text!r} is not like '*.down_proj.weight=int8'")
    return glob, _value(value)


def _value(text: str | None) -> str | None:
    return None if text in ("none", "None") else text


def calibration_from(arguments: Namespace) -> list[str] | None:
    """The sources of `--calibration`: an empty list for none, and None if it was not given."""
    sources: list[str] | None = arguments.calibration
    if not sources or "none" not in sources:
        return sources
    if len(sources) > 1 or arguments.bits:
        other = "--bits, which measures each layer" if arguments.bits else "another calibration"
        raise ValueError(f"--calibration none cannot go with {other}.")
    return []


def with_revision(arguments: Namespace) -> None:
    """Makes `--revision` part of the model's name."""
    if getattr(arguments, "revision", None):
        if "@" in arguments.model or Path(arguments.model).exists():
            raise ValueError("--revision takes a name on the hub that has no @REVISION of its own.")
        arguments.model += f"@{arguments.revision}"


def device_from(arguments: Namespace) -> Any:
    """Under torchrun, each process takes the GPU of its own number."""
    from fxlathe.kernels.gpu import checked_device

    name, rank = arguments.device, os.environ.get("LOCAL_RANK")
    return checked_device(f"{name}:{rank}" if rank and name != "cpu" and ":" not in name else name)


def asks_for_a_format(arguments: Namespace) -> bool:
    given = arguments.weights or arguments.override or getattr(arguments, "bits", None)
    return bool(given or arguments.hadamard != "auto")


def rounds_anew(arguments: Namespace) -> bool:
    """Whether another quantiser's weights give way to the format that the flags ask for."""
    return bool(_value(arguments.weights) or getattr(arguments, "bits", None))


def options_from(arguments: Namespace) -> dict[str, Any]:
    """The checked options of `compile` and `compress`, with `--bits` if the command has it."""
    from fxlathe.compression.options import Options

    bits = getattr(arguments, "bits", None)
    options = {
        "weights": _value(arguments.weights or ("int8" if bits is None else None)),
        "bits": bits,
        "overrides": dict(arguments.override or ()),
        "hadamard": _value(arguments.hadamard),
    }
    Options.parse(options)
    return options
