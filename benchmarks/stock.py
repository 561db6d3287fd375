"""A loaded checkpoint's own `model.generate` beside `fxlathe.generate`, for whole calls.

python benchmarks/stock.py my-checkpoint
"""

import argparse
import functools
import statistics
import time

import torch
from transformers import AutoTokenizer

import fxlathe

GREEDY = {"do_sample": False}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
CASES = {
    "1 token": GREEDY | {"max_new_tokens": 1},
    "8 tokens": GREEDY | {"max_new_tokens": 8},
    "128 tokens": GREEDY | {"max_new_tokens": 128},
    "128 sampled": SAMPLED | {"max_new_tokens": 128},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model = fxlathe.load(arguments.checkpoint)
    model.generation_config.eos_token_id = None
    question = [{"role": "user", "content": "What is a lathe, and how does one use it?"}]
    inputs = AutoTokenizer.from_pretrained(arguments.checkpoint).apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    calls = functools.partial(fxlathe.generate, model), model.generate
    model.generate(**inputs, max_new_tokens=2)
    print(f"{'ms':12}{'fxlathe':>10}{'model':>10}{'share':>8}")
    for name, settings in CASES.items():
        seconds: tuple[list[float], list[float]] = [], []
        for seed in range(arguments.rounds):
            for call, times in zip(calls, seconds, strict=True):
                torch.manual_seed(seed)
                start = time.perf_counter()
                call(**inputs, **settings)
                times.append(time.perf_counter() - start)
        ours, theirs = map(statistics.median, seconds)
        print(f"{name:12}{ours * 1e3:10.1f}{theirs * 1e3:10.1f}{ours / theirs:8.0%}")


if __name__ == "__main__":
    main()
