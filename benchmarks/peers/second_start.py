"""Time to the first token, and peak memory, of `fxlathe generate` on a checkpoint it has seen.

    python benchmarks/peers/second_start.py CHECKPOINT

It takes turns with a process that only imports torch and loads the tokenizer. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from decoders import stored_bytes
from workers import spread

IMPORTS = """import sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print("{}", flush=True)"""


class Run(NamedTuple):
    seconds: float
    """To the first line of output."""
    peak_bytes: int
    answer: dict[str, float]
    traced: bool


def run(*arguments: str) -> Run:
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=errors
        )
        line = child.stdout.readline()
        seconds = time.perf_counter() - start
        _, status, usage = os.wait4(child.pid, 0)
        errors.seek(0)
        if status:
            sys.exit(errors.read())
        return Run(seconds, usage.ru_maxrss * 1024, json.loads(line), "Preparing" in errors.read())


def to_first_token(done: Run) -> float:
    rate = done.answer["tokens_per_second"]
    return done.seconds - ((done.answer["new_tokens"] - 1) / rate if rate else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    command = ("-m", "fxlathe", "generate", arguments.checkpoint, "--json", "--temperature", "0")
    command += ("--prompt", "What is a lathe?", "--max-new-tokens", "32")

    first = run(*command)
    print(f"first run: {to_first_token(first):.1f} s, {'traced' if first.traced else 'no trace'}")
    pairs = [
        (run(*command), run("-c", IMPORTS, arguments.checkpoint)) for _ in range(arguments.rounds)
    ]
    nbytes = stored_bytes(arguments.checkpoint)
    figures = {
        "first token, s": [to_first_token(ours) for ours, _ in pairs],
        "torch and the tokenizer alone, s": [bare.seconds for _, bare in pairs],
        "difference, s": [to_first_token(ours) - bare.seconds for ours, bare in pairs],
        "peak memory, MB": [ours.peak_bytes / 1e6 for ours, _ in pairs],
        "over the checkpoint, MB": [(ours.peak_bytes - nbytes) / 1e6 for ours, _ in pairs],
        "peak of torch and the tokenizer alone, MB": [bare.peak_bytes / 1e6 for _, bare in pairs],
    }
    print(f"later runs that traced: {sum(ours.traced for ours, _ in pairs)} of {len(pairs)}")
    for name, values in figures.items():
        print(f"{name}: {spread(values, 2 if name.endswith(', s') else 0)}")


if __name__ == "__main__":
    main()
