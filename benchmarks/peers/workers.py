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
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parents[1] / "build" / "peers"
PEERS = ("llama.cpp", "openvino", "onnxruntime", "torchao", "faster-whisper")
CACHE_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "FXLATHE_CACHE")
SPEC = "ENGINE:MODEL[@THREADS][,OPTION...]"
SETTLE_SECONDS = 0.05  # Thread pools spin for a while after their last job.
OPTIONS = """options, after a model and each after a comma:
  NAME=VALUE       in capitals, an environment variable, such as OMP_WAIT_POLICY=passive
  isa=avx2         fxlathe's kernels for AVX2, or llama.cpp's from `setup.sh avx2`
  python=PATH      another interpreter, which may have another fxlathe
  only=CASE+CASE   takes part in these cases alone
  name=value       a setting of the engine"""

Samples = dict[str, dict[str, list[Any]]]
"""For each case and each worker's label, the result of each round."""


class Spec(NamedTuple):
    engine: str
    model: str
    threads: int | None
    options: dict[str, str]
    label: str

    @classmethod
    def of(cls, text: str) -> "Spec":
        head, *pairs = text.split(",")
        engine, _, model = head.partition(":")
        if not model or not all("=" in pair for pair in pairs):
            sys.exit(f"{text!r} is not {SPEC}.")
        options = dict(pair.split("=", 1) for pair in pairs)
        shown = [
            f"{name}={value if name == 'python' else Path(value).name}"
            for name, value in options.items()
            if name != "only"
        ]
        label = " ".join([engine, Path(model).name, *shown])
        path, _, count = model.rpartition("@")
        if path and count.isdigit():
            return cls(engine, path, int(count), options, label)
        return cls(engine, model, None, options, label)


def installed(path: str, by: str) -> Path:
    if not (INSTALLED / path).exists():
        sys.exit(f"{path} is not installed. Run {HERE}/setup.sh {by}")
    return INSTALLED / path


def capped(engine: str, isa: str) -> dict[str, str]:
    """The environment in which an engine uses no more than this instruction set."""
    if engine.startswith("fxlathe"):
        return {"FXLATHE_ISA": isa}
    if (engine, isa) != ("llama.cpp", "avx2"):
        sys.exit(f"{engine} has no build for isa={isa}.")
    return {"LD_LIBRARY_PATH": str(installed("llama.cpp/avx2/bin/libggml-cpu.so", "avx2").parent)}


class Worker:
    """Serves the methods of `engines/MODULE.py`'s `Engine`."""

    def __init__(
        self, modules: Mapping[str, str], spec: str, threads: int, **variables: str
    ) -> None:
        self.engine, self.model, own_threads, options, self.label = Spec.of(spec)
        if self.engine not in modules:
            sys.exit(f"{self.engine!r} is no engine here. They are {', '.join(modules)}.")
        self.threads = threads = own_threads or threads
        self.only = options.pop("only").split("+") if "only" in options else None
        self.isa, python = options.pop("isa", None), options.pop("python", sys.executable)
        paths = [HERE]
        if self.engine in PEERS:
            paths.append(installed(self.engine, self.engine))
        if self.isa:
            variables.update(capped(self.engine, self.isa))
        variables.update(PYTHONPATH=os.pathsep.join(map(str, paths)), OMP_NUM_THREADS=str(threads))
        variables.update({name: options.pop(name) for name in list(options) if name.isupper()})
        arguments = [modules[self.engine], self.engine, self.model, str(threads)]
        self._process = subprocess.Popen(
            [python, "-P", "-m", "engines", *arguments, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **variables},
        )
        self.call("ready")

    def takes(self, case: str) -> bool:
        return self.only is None or case in self.only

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
        description=description,
        epilog=OPTIONS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "specs",
        nargs="+",
        metavar=SPEC,
        help=f"the first is compared with the rest. Engines: {', '.join(modules)}",
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--leaders", type=int, default=1, help="compare the first N with the rest")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases[:2])
    parser.add_argument("--wait", action="store_true", help="warm up, then wait for Enter")
    parser.add_argument("--cold", action="store_true", help="start with empty compiler caches")
    return parser


@contextlib.contextmanager
def empty_caches() -> Iterator[dict[str, str]]:
    """The environment of a worker that finds nothing compiled or traced."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        yield dict.fromkeys(CACHE_VARIABLES, empty)


@contextlib.contextmanager
def warmed(
    modules: Mapping[str, str], arguments: argparse.Namespace, warm: Callable[[Worker, str], Any]
) -> Iterator[list[Worker]]:
    """Workers that have loaded and compiled whatever their cases need."""
    labels = [Spec.of(spec).label for spec in arguments.specs]
    if twice := [label for label in labels if labels.count(label) > 1]:
        sys.exit(f"Two workers would be called {twice[0]!r}. Rename a model.")
    with contextlib.ExitStack() as stack:
        workers = []
        for spec in reversed(arguments.specs):
            caches = stack.enter_context(empty_caches()) if arguments.cold else {}
            worker = Worker(modules, spec, arguments.threads, **caches)
            stack.callback(worker.close)
            workers.insert(0, worker)
            for case in filter(worker.takes, arguments.cases):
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
    teams = {case: [w for w in workers if w.takes(case)] for case in arguments.cases}
    samples: Samples = {case: {w.label: [] for w in team} for case, team in teams.items() if team}
    for round_ in range(arguments.rounds):
        for case, team in teams.items():
            for worker in reversed(team) if round_ % 2 else team:
                time.sleep(SETTLE_SECONDS)
                samples[case][worker.label].append(measure(worker, case))
    return samples


def spread(values: Sequence[float], digits: int = 1) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(
    title: str, rounds: Mapping[str, Sequence[float]], *, is_rate: bool, leaders: int = 1
) -> None:
    """Medians and ranges. A speed-up is taken within each round, where the machine was alike."""
    firsts = list(rounds)[:leaders]
    heads = [f"Speed-up of {label if leaders > 1 else 'the first'}" for label in firsts]
    print()
    print_row(title, "Median (range)", *heads)
    print_row(*["---"] * (2 + len(heads)))
    for label, values in rounds.items():
        cells = []
        for first in firsts:
            pairs = zip(rounds[first], values, strict=True)
            ratios = [a / b if is_rate else b / a for a, b in pairs]
            cells.append("" if label == first else spread(ratios, 2))
        print_row(label, spread(values), *cells)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
