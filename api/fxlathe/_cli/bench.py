"""`fxlathe bench`."""

import functools
import json
import sys
import time
from argparse import Namespace
from statistics import median
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fxlathe._cli.decoding import open_model
from fxlathe.generation.errors import TooLongError
from fxlathe.generation.opened import Opened
from fxlathe.generation.sequence import KVCache
from fxlathe.kernels.machine import Bandwidth, GpuBandwidth, machine, peak_bytes


def _prompt(batch: int, length: int) -> Tensor:
    return torch.randint(16, (batch, length), generator=torch.Generator().manual_seed(0))


def _prefill_rate(model: Opened, length: int) -> float:
    ids, start = _prompt(1, length), time.perf_counter()
    next(model.stream(ids, max_new_tokens=1, do_sample=False))
    return length / (time.perf_counter() - start)


def _decode_rate(model: Opened, ids: Tensor, cache: KVCache | None, count: int) -> float:
    # The text after random tokens repeats itself, which would flatter drafts.
    plain = {"do_sample": False, "eos_token_id": [], "speculate": False}
    tokens = model.stream(ids, cache, max_new_tokens=count + 1, **plain)
    next(tokens)
    start = time.perf_counter()
    return sum(map(len, tokens)) / (time.perf_counter() - start)


def _measure(arguments: Namespace) -> dict[str, Any]:
    start = time.perf_counter()
    model = open_model(arguments)
    _prefill_rate(model, 16)
    report: dict[str, Any] = {"machine": machine(model.device), "model_bytes": model.nbytes}
    report["start_seconds"] = time.perf_counter() - start
    _prefill_rate(model, arguments.prefill)
    _decode_rate(model, _prompt(1, 1), None, arguments.decode)
    report["peak_bytes"] = peak_bytes(
        model.device
    )  # Before the bandwidth's buffer and the deep caches.

    cases = {("prefill", 1, 0): functools.partial(_prefill_rate, model, arguments.prefill)}
    for depth in arguments.depth:
        for batch in arguments.batch:
            run = (model, _prompt(batch, depth + 1), KVCache(), arguments.decode)
            cases["decode", batch, depth] = functools.partial(_decode_rate, *run)
    bandwidth = Bandwidth() if model.device.type == "cpu" else GpuBandwidth(model.device)
    samples: dict[tuple[str, int, int], list[tuple[float, float]]] = {case: [] for case in cases}
    for case in tqdm([*cases] * arguments.rounds, "measuring", leave=False, disable=None):
        try:
            if case in samples:
                samples[case].append((cases[case](), bandwidth()))
        except TooLongError as error:
            del samples[case]
            cause = f"the model takes at most {error.args[0]} positions. --depth chooses others."
            tqdm.write(f"batch {case[1]} at depth {case[2]} is left out: {cause}", sys.stderr)
    report["cases"] = [_summary(*case, pairs, model.nbytes) for case, pairs in samples.items()]
    report["first_token_seconds"] = arguments.prefill / report["cases"][0]["tokens_per_second"]
    report["bandwidth"] = median(read for pairs in samples.values() for _, read in pairs)
    return report


def _summary(
    kind: str, batch: int, depth: int, pairs: list[tuple[float, float]], nbytes: int
) -> dict[str, Any]:
    rates = [rate for rate, _ in pairs]
    share = median(rate / batch * nbytes / bandwidth for rate, bandwidth in pairs)
    return {
        "kind": kind,
        "batch": batch,
        "depth": depth,
        "tokens_per_second": median(rates),
        "rounds": rates,
        "bandwidth_share": share if kind == "decode" else None,
    }


def run(arguments: Namespace) -> None:
    report = _measure(arguments)
    if arguments.json:
        return print(json.dumps(report, indent=2))
    print(f"{report['machine']}; reads {report['bandwidth'] / 1e9:.1f} GB/s")
    print("case     batch  depth  tokens/s  (slowest - fastest)  weights read, of bandwidth")
    for case in report["cases"]:
        spread = f"({min(case['rounds']):.1f} - {max(case['rounds']):.1f})"
        share = "" if case["bandwidth_share"] is None else f"{case['bandwidth_share']:.0%}"
        print(
            f"{case['kind']:7}  {case['batch']:5}  {case['depth']:5}  "
            f"{case['tokens_per_second']:8.1f}  {spread:19}  {share}".rstrip()
        )
    print(f"start-up, to the first token of a short prompt: {report['start_seconds']:.2f} s")
    print(f"first token after {arguments.prefill} tokens: {report['first_token_seconds']:.3f} s")
    print(f"model: {report['model_bytes'] / 1e6:.0f} MB")
    print(f"peak memory: {report['peak_bytes'] / 1e6:.0f} MB")
