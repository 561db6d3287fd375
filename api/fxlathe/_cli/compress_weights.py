"""Write a gemma.cpp .sbs file, in place of its compress_weights.

The input is a raw .bin of f32 weights, or a Hugging Face Gemma, Gemma 2 or RecurrentGemma folder.
"""

import argparse
import sys
from pathlib import Path

_MODELS = "2b, 7b, gr2b, gemma2-2b, 9b or 27b, each with -it or -pt; or tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, metavar, help in (
        ("weights", "IN", "the raw .bin, or the model's folder"),
        ("compressed_weights", "OUT.sbs", "the file to write or replace"),
        ("model", "NAME", f"{_MODELS} (a folder needs none)"),
        ("config", "FILE.json", "in place of --model: family, L, V, D, F, H, K and Q"),
        ("weight_type", "TYPE", "f32, bf16 or sfp (default); in a v2 file also nuq"),
        ("container", "VERSION", "v1 (default) for the gemma.cpp of 2024, v2 for today's"),
        ("tokenizer", "FILE", "a SentencePiece model for a v2 file (default: the folder's)"),
        ("num_threads", "N", "does not change the output (default: one a core)"),
    ):
        spellings = dict.fromkeys((f"--{flag}", f"--{flag.replace('_', '-')}"))
        parser.add_argument(*spellings, metavar=metavar, help=help, action="append")
    parser.set_defaults(parser=parser)


def run(arguments: argparse.Namespace) -> None:
    # The first wins, as in gemma.cpp, whose users' scripts may put their flags before the defaults.
    given = {flag: each[0] for flag, each in vars(arguments).items() if isinstance(each, list)}
    vars(arguments).update(given)
    parser, threads = arguments.parser, arguments.num_threads
    if not given:
        parser.print_help(sys.stderr)
        return
    for flag in ("weights", "compressed_weights"):
        if not getattr(arguments, flag):
            parser.error(f"--{flag} is required")
    if arguments.model and arguments.config:
        parser.error("give either --model or --config")
    if threads is not None and not threads.isdecimal():
        parser.error(f"--num_threads takes a whole number, not {threads!r}")

    import torch

    from fxlathe.checkpoints.gemma_cpp.converting import convert

    if threads is not None:
        torch.set_num_threads(min(max(int(threads), 1), torch.get_num_threads()))
    convert(
        arguments.weights,
        arguments.compressed_weights,
        Path(arguments.config) if arguments.config else arguments.model,
        arguments.weight_type or "sfp",
        container=(arguments.container or "v1").lower(),
        tokenizer=arguments.tokenizer,
        progress=True,
    )
    size = Path(arguments.compressed_weights).stat().st_size
    print(f"wrote {arguments.compressed_weights} ({size:,} bytes)", file=sys.stderr)
