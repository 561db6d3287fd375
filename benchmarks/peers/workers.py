"""Runs each engine in a process of its own, and times them in turns."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parents[1] / "build" / "peers"
PEERS = ("llama.cpp", "openvino", "onnxruntime", "torchao", "faster-whisper")
CACHE_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "FXLATHE_CACHE")
SETTLE_SECONDS = 0.05  # Thread pools spin for a while after their last job.

Samples = dict[str, dict[str, list[Any]]]
"""For each case and each worker's label, the result of each round."""


class Worker:
    """Serves the methods of `engines/MODULE.py`'s `Engine`. `spec` is ENGINE:MODEL[@THREADS]."""

    def __init__(
        self, modules: Mapping[str, str], spec: str, threads: int, **variables: str
    ) -> None:
        self.engine, _, self.model = spec.partition(":")
        if self.engine not in modules or not self.model:
            sys.exit(f"{spec!r} is not ENGINE:MODEL. The engines are {', '.join(modules)}.")
        model, _, count = self.model.rpartition("@")
        self.label = f"{self.engine} {Path(self.model).name}"
        if model and count.isdigit():
            self.model, threads = model, int(count)
        paths = [HERE]
        if self.engine in PEERS:
            paths.append(INSTALLED / self.engine)
            if not paths[-1].is_dir():
                sys.exit(f"{self.engine} is not installed. Run {HERE}/setup.sh {self.engine}")
        variables.update(PYTHONPATH=os.pathsep.join(map(str, paths)), OMP_NUM_THREADS=str(threads))
        arguments = [modules[self.engine], self.engine, self.model, str(threads)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "engines", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **variables},
        )
        self.call("ready")

    def call(self, method: str, *arguments: Any) -> Any:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            sys.exit(f"{self.label} stopped with status {self._process.wait()} in {method}.")
        return json.loads(reply)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def parser_for(
    description: str, modules: Mapping[str, str], cases: Sequence[str]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "specs",
        nargs="+",
        metavar="ENGINE:MODEL[@THREADS]",
        help=f"the first is compared with the rest. Engines: {', '.join(modules)}",
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases[:2])
    parser.add_argument("--wait", action="store_true", help="warm up, then wait for Enter")
    parser.add_argument("--cold", action="store_true", help="start with empty compiler caches")
    return parser


@contextlib.contextmanager
def warmed(
    modules: Mapping[str, str], arguments: argparse.Namespace, warm: Callable[[Worker, str], Any]
) -> Iterator[list[Worker]]:
    """Workers that have loaded and compiled whatever their cases need."""
    with contextlib.ExitStack() as stack:
        workers = []
        for spec in reversed(arguments.specs):
            caches = {}
            if arguments.cold:
                empty = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                caches = dict.fromkeys(CACHE_VARIABLES, empty)
            worker = Worker(modules, spec, arguments.threads, **caches)
            stack.callback(worker.close)
            workers.insert(0, worker)
            for case in arguments.cases:
                warm(worker, case)
            print(f"{worker.label} is warm", file=sys.stderr)
        if arguments.wait:
            print("Press Enter to measure.", file=sys.stderr)
            input()
        yield workers


def take_turns(
    workers: list[Worker], arguments: argparse.Namespace, measure: Callable[[Worker, str], Any]
) -> Samples:
    """Every other round runs backwards, so that a drift favours no worker."""
    samples: Samples = {case: {w.label: [] for w in workers} for case in arguments.cases}
    for round_ in range(arguments.rounds):
        for case in arguments.cases:
            for worker in reversed(workers) if round_ % 2 else workers:
                time.sleep(SETTLE_SECONDS)
                samples[case][worker.label].append(measure(worker, case))
    return samples


def spread(values: Sequence[float], digits: int = 1) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(title: str, rounds: Mapping[str, Sequence[float]], *, is_rate: bool) -> None:
    """Medians and ranges. A speed-up is taken within each round, where the machine was alike."""
    first = next(iter(rounds.values()))
    print(f"\n| {title} | Median (range) | Speed-up of the first |\n| --- | --- | --- |")
    for label, values in rounds.items():
        ratios = [a / b if is_rate else b / a for a, b in zip(first, values, strict=True)]
        print(f"| {label} | {spread(values)} | {'' if values is first else spread(ratios, 2)} |")
