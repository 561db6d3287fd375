"""Threads that each call `fxlathe.generate`, against one call on a batch of the same prompts.

    python benchmarks/threads.py CHECKPOINT

Every prompt is 16 random tokens and gets 128 more, greedily. A rate counts the new tokens, over the
time from the first call's start to the last one's end. It fails if a thread's tokens are not those
that its prompt gets alone.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from timing import interleaved, machine

import fxlathe

PROMPT, NEW = 16, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model, random = fxlathe.load(arguments.checkpoint), torch.Generator().manual_seed(0)
    prompts = torch.randint(100, 10_000, (arguments.threads, PROMPT), generator=random)

    def generate(ids: torch.Tensor) -> list[list[int]]:
        plain = {"do_sample": False, "eos_token_id": [], "speculate": False}
        return fxlathe.generate(model, ids, NEW, **plain).tolist()

    def on_threads() -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            if list(pool.map(generate, prompts)) != alone:
                raise SystemExit("A thread got other tokens than it gets alone.")

    alone = list(map(generate, prompts))
    cases = {
        "one batch": lambda: generate(prompts),
        "threads": on_threads,
        "one after another": lambda: list(map(generate, prompts)),
    }
    seconds = interleaved(cases, arguments.rounds)
    print(machine())
    for name, times in seconds.items():
        rates = sorted(len(prompts) * NEW / each for each in times)
        shares = sorted(a / b for a, b in zip(seconds["one batch"], times, strict=True))
        print(
            f"{name:18} {statistics.median(rates):5.0f} tokens/s ({rates[0]:.0f}-{rates[-1]:.0f}), "
            f"{statistics.median(shares):.0%} of the batch ({shares[0]:.0%}-{shares[-1]:.0%})"
        )


if __name__ == "__main__":
    main()
