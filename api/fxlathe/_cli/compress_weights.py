"""`fxlathe compress-weights`, with the manners of gemma.cpp's own program."""

import sys
from argparse import Namespace
from pathlib import Path

import torch

from fxlathe.checkpoints.gemma_cpp.converting import convert


def run(arguments: Namespace) -> None:
    # The first wins, as in gemma.cpp, whose users' scripts may put their flags before the defaults.
    given = {flag: each[0] for flag, each in vars(arguments).items() if isinstance(each, list)}
    if not given:
        arguments.parser.print_help(sys.stderr)
        return
    for flag in ("weights", "compressed_weights"):
        if not given.get(flag):
            arguments.parser.error(f"--{flag} is required")
    if config := given.pop("config", None):
        if given.get("model"):
            arguments.parser.error("give either --model or --config")
        given["model"] = Path(config)
    if not (threads := given.pop("num_threads", str(torch.get_num_threads()))).isdecimal():
        arguments.parser.error(f"--num_threads takes a whole number, not {threads!r}")
    torch.set_num_threads(min(max(int(threads), 1), torch.get_num_threads()))
    given["container"] = (given.get("container") or "v1").lower()
    convert(**given, progress=True)  # The other flags have the names of its parameters.
    size = Path(given["compressed_weights"]).stat().st_size
    print(f"wrote {given['compressed_weights']} ({size:,} bytes)", file=sys.stderr)
