"""What a long text costs a model with a window, and a second turn one with recurrent state.

    python benchmarks/state.py

Both have the random int4 weights of `families.py`. The first is a Mistral of 4 layers, each with a
window of 512. Its two texts take turns in blocks of 32 tokens.
"""

import functools
import itertools
import time
from unittest import mock

import torch
from families import DENSE, FAMILIES, build
from timing import machine, medians

import fxlathe
from fxlathe.generation.runner import Runner

DEPTHS, BLOCK, ROUNDS = (600, 16_000), 32, 9
FIRST_TURN, SECOND_TURN = 2000, 20


def watching(feeds):
    """Notes what each step is fed."""
    step = Runner.step
    return mock.patch.object(Runner, "step", lambda self, x: feeds.extend(x) or step(self, x))


def window():
    model = build("mistral", 4, DENSE | {"sliding_window": 512})
    streams, sequences = {}, {}
    for depth in DEPTHS:
        prompt = torch.randint(3, 1000, (1, depth))
        streams[depth] = fxlathe.stream(model, prompt, 1000, speculate=False)
        with watching(feeds := []):
            next(streams[depth])
        sequences[depth] = feeds[0].sequence

    def block(depth):
        return list(itertools.islice(streams[depth], BLOCK))

    seconds = medians({depth: functools.partial(block, depth) for depth in DEPTHS}, ROUNDS)
    for depth, sequence in sequences.items():
        size = sum(tensor.nbytes for tensor in sequence.state.tensors)
        print(
            f"{depth:6} tokens: {size / 1e6:.2f} MB, {seconds[depth] / BLOCK * 1e3:.3f} ms a step"
        )


def turns():
    model, cache = build(*FAMILIES["qwen3_5"]), fxlathe.KVCache()
    first, second, other = (
        torch.randint(3, 1000, (1, count)) for count in (FIRST_TURN, SECOND_TURN, SECOND_TURN)
    )
    fxlathe.generate(model, second, 2)

    def turn(name, *parts):
        start, text = time.perf_counter(), torch.cat(parts, 1)
        with watching(feeds := []):
            answer = fxlathe.generate(model, text, 1, cache=cache)
        read = sum(feed.ids.shape[1] - feed.start for feed in feeds)
        print(
            f"{name}: read {read} of {text.shape[1]} tokens in {time.perf_counter() - start:.3f} s"
        )
        return answer

    answer = turn("first turn", first)
    turn("third turn", turn("second turn", answer, second), other)
    turn("second turn, edited", answer, other)


if __name__ == "__main__":
    print(machine())
    window()
    turns()
