"""A checkpoint on several one-thread ranks, beside one one-thread process.

    torchrun --nproc-per-node 2 benchmarks/sharding.py CHECKPOINT [--dense MODEL --text FILE]

With a text it reports the KL divergence from the dense model, and otherwise times.

As root, two network namespaces can stand in for two machines:

    ip netns add a; ip netns add b
    ip link add wire netns a type veth peer name wire netns b
    export GLOO_SOCKET_IFNAME=wire
    rank=0
    for ns in a b; do
      ip -n $ns address add 10.99.0.$((rank + 1))/24 dev wire
      ip -n $ns link set wire up; ip -n $ns link set lo up
      ip netns exec $ns torchrun --nnodes 2 --node-rank $rank --master-addr 10.99.0.1 \\
        --master-port 29500 -m fxlathe generate CHECKPOINT --prompt "What is a lathe?" &
      rank=$((rank + 1))
    done
    wait; ip netns delete a; ip netns delete b
"""

import argparse
import functools
import statistics
import sys

import numpy as np
import torch
from timing import Bandwidth, interleaved, machine

from fxlathe._cli import ranks
from fxlathe._cli.arguments import add_decoding
from fxlathe._cli.decoding import open_model
from fxlathe.backends.mesh.checks import agree
from fxlathe.backends.mesh.shard import rank_in
from fxlathe.checkpoints.opening import load_model, load_tokenizer
from fxlathe.compression.divergence import divergence, predictions
from fxlathe.compression.text import read_chunks
from fxlathe.generation.runner import Feed
from fxlathe.sharding_prop import collectives
from fxlathe.sharding_prop.groups import Group

PROMPT, CONTEXT, STEPS = 512, 32, 8


def reader(engine, ids):
    """A function that reads ids[:, start:stop] after what came before."""
    ids, sequence = ids.numpy(), engine.runner.new_sequence(len(ids))
    sequence.reserve(ids.shape[1])

    def read(start, stop):
        return engine.step(Feed(sequence, start, ids[:, :stop], np.ones_like(ids[:, :stop])))

    return read


def scored(engine, chunks):
    """What `predictions` gives for each chunk, from a prompt and then one token at a time."""
    read, half = reader(engine, chunks), chunks.shape[1] // 2
    read(0, half)
    return torch.stack([read(at, at + 1) for at in range(half, 2 * half - 1)], 1).log_softmax(-1)


def report_quality(arguments, sharded, whole):
    chunks = read_chunks(arguments.text, load_tokenizer(arguments.model), arguments.chunks)
    results = {"sharded": scored(sharded, chunks)}
    if whole is not None:
        results["one process"] = scored(whole, chunks)
        dense = load_model(arguments.dense)
        expected = [predictions(dense, chunk) for chunk in chunks]
        for name, actual in results.items():
            found = divergence(zip(chunks, expected, actual, strict=True))
            print(f"KL, {name}: {found.kl:.4f} +- {found.kl_error:.4f} over {found.tokens} tokens")


def replay_of(call):
    """A function that runs the all-reduces of `call` again, with nothing between them."""
    calls, reduce = [], collectives.DIRECT[collectives.all_reduce]

    def record(frame, event, _):
        if event == "call" and frame.f_code is reduce.__code__:
            calls.append([frame.f_locals[name] for name in ("x", "op", "group")])

    sys.setprofile(record)
    call()
    sys.setprofile(None)
    return len(calls), lambda: [reduce(*args) for args in calls]


def without_collectives(call):
    """The result is wrong, and the time is that of compute alone, on all ranks at once."""
    real, Group.swap = Group.swap, lambda group, x, *_, **__: [x] * group.size
    try:
        call()
    finally:
        Group.swap = real


def report_speed(arguments, sharded, whole, groups):
    ids = torch.arange(PROMPT)[None]
    cases = {}
    for name, engine in (("one process", whole), ("sharded", sharded)):
        read = reader(engine, ids) if engine else lambda *_: None
        read(0, CONTEXT)
        cases[name] = read
    step = {name: functools.partial(read, CONTEXT, CONTEXT + 1) for name, read in cases.items()}
    count, step["all-reduces"] = replay_of(step["sharded"])
    step["silent"] = functools.partial(without_collectives, step["sharded"])

    def medians(timed, rounds, repeats):
        # The other ranks wait in `agree` while the first runs alone, so all start together.
        turns = {}
        for name, case in timed.items():
            turns |= {name: case, f"after {name}": lambda: agree(groups, {})}
        seconds = interleaved(turns, rounds, repeats)
        return [statistics.median(seconds[name]) for name in timed]

    alone, together, reducing, silent = medians(step, arguments.rounds * 3, STEPS)
    probe = Bandwidth(1 << 29)
    reads = {"alone": probe if whole else lambda: None, "at once": probe}
    by_one, by_each = (probe.nbytes / 1e9 / each for each in medians(reads, 5, 1))
    bound = 1.15 * (0.55 * alone + reducing)
    print(f"decode step: one process {1e3 * alone:.1f} ms, sharded {1e3 * together:.1f} ms")
    print(f"  {count} all-reduces alone {1e3 * reducing:.2f} ms; speed-up {alone / together:.2f}")
    print(f"  1.15 x (0.55 of one process + all-reduces) = {1e3 * bound:.1f} ms")
    print(f"  sharded with its collectives left out {1e3 * silent:.1f} ms")
    print(f"  read bandwidth: {by_one:.1f} GB/s alone, {by_each:.1f} a rank when all read")
    prefill = {name: functools.partial(read, 0, PROMPT) for name, read in cases.items()}
    first, second = medians(prefill, arguments.rounds, 1)
    print(f"prefill of {PROMPT}: one process {first:.2f} s, sharded {second:.2f} s")
    print(f"  speed-up {first / second:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_decoding(parser)
    parser.add_argument("--dense")
    parser.add_argument("--text")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with ranks.joined() as mesh:
        if mesh is None:
            parser.error("start it with torchrun --nproc-per-node 2")
        sharded = open_model(arguments, mesh).engine
        print(machine())
        whole = open_model(arguments).engine if ranks.is_first(mesh) else None
        with torch.inference_mode():
            if arguments.text:
                report_quality(arguments, sharded, whole)
            elif arguments.rounds:
                report_speed(arguments, sharded, whole, rank_in(mesh).groups)


if __name__ == "__main__":
    main()
