"""Measure prefill, decode, start-up and memory.

Cases take turns for several rounds, with the machine's read bandwidth measured between them.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from fxlathe._cli.arguments import add_decoding, positive_int


def _count(text: str) -> int:
    return 0 if text == "0" else positive_int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_decoding(parser)
    add = functools.partial(parser.add_argument, metavar="N", type=positive_int)
    add("--prefill", default=512, help="tokens in the prompt (default: 512)")
    add("--decode", default=64, help="tokens to decode (default: 64)")
    add(
        "--depth", type=_count, nargs="+", default=[0, 2048], help="tokens before (default: 0 2048)"
    )
    add("--batch", nargs="+", default=[1, 8], help="sequences at once (default: 1 8)")
    add("--rounds", default=3, help="(default: 3)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _prompt(batch: int, length: int) -> Any:
    import torch

    return torch.randint(16, (batch, length), generator=torch.Generator().manual_seed(0))


def _prefill_rate(model: Any, length: int) -> float:
    ids, start = _prompt(1, length), time.perf_counter()
    next(model.stream(ids, max_new_tokens=1, do_sample=False))
    return length / (time.perf_counter() - start)


def _decode_rate(model: Any, ids: Any, cache: Any, count: int) -> float:
    tokens = model.stream(ids, cache, max_new_tokens=count + 1, do_sample=False, eos_token_id=[])
    next(tokens)
    start = time.perf_counter()
    return sum(map(len, tokens)) / (time.perf_counter() - start)


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    from tqdm import tqdm

    from fxlathe._cli.decoding import open_model
    from fxlathe.generation.errors import TooLongError
    from fxlathe.generation.sequence import KVCache
    from fxlathe.kernels.machine import Bandwidth, machine, peak_bytes

    start = time.perf_counter()
    model = open_model(arguments)
    _prefill_rate(model, 16)
    report: dict[str, Any] = {
        "machine": machine(),
        "model_bytes": model.nbytes,
        "start_seconds": time.perf_counter() - start,
    }
    _prefill_rate(model, arguments.prefill)
    _decode_rate(model, _prompt(1, 1), None, arguments.decode)
    report["peak_bytes"] = peak_bytes()  # Before the bandwidth's buffer and the deep caches.

    cases: dict[tuple[str, int, int], Callable[[], float]] = {
        ("prefill", 1, 0): functools.partial(_prefill_rate, model, arguments.prefill)
    }
    for depth in arguments.depth:
        for batch in arguments.batch:
            run = (model, _prompt(batch, depth + 1), KVCache(), arguments.decode)
            cases["decode", batch, depth] = functools.partial(_decode_rate, *run)
    bandwidth = Bandwidth()
    samples: dict[tuple[str, int, int], list[tuple[float, float]]] = {case: [] for case in cases}
    for case in tqdm([*cases] * arguments.rounds, "measuring", leave=False, disable=None):
        try:
            if case in samples:
                samples[case].append((cases[case](), bandwidth()))
        except TooLongError as error:
            del samples[case]
            tqdm.write(
                f"batch {case[1]} at depth {case[2]} is left out: the model takes at most "
                f"{error.args[0]} positions. --depth chooses others.",
                sys.stderr,
            )
    report["cases"] = [_summary(*case, pairs, model.nbytes) for case, pairs in samples.items()]
    report["first_token_seconds"] = arguments.prefill / report["cases"][0]["tokens_per_second"]
    report["bandwidth"] = statistics.median(b for pairs in samples.values() for _, b in pairs)
    return report


def _summary(
    kind: str, batch: int, depth: int, pairs: list[tuple[float, float]], nbytes: int
) -> dict[str, Any]:
    rates = [rate for rate, _ in pairs]
    share = statistics.median(rate / batch * nbytes / bandwidth for rate, bandwidth in pairs)
    return {
        "kind": kind,
        "batch": batch,
        "depth": depth,
        "tokens_per_second": statistics.median(rates),
        "rounds": rates,
        "bandwidth_share": share if kind == "decode" else None,
    }


def run(arguments: argparse.Namespace) -> None:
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
