"""Time to the first token with nothing cached: a new process and empty caches in each round.

    python benchmarks/peers/first_start.py fxlathe:CHECKPOINT fxlathe:CHECKPOINT,python=OTHER

"fxlathe" is `fxlathe.stream`, "fxlathe-stock" the model's own `generate`, and "fxlathe-compiled"
that on the backend, which compiles again for the second token. OTHER is the interpreter of an
environment that has another version of fxlathe. Imports and loading are timed apart.
"""

import contextlib
import time
from collections import defaultdict

import workers
from decoders import Case, generate

MODULES = dict.fromkeys(("fxlathe", "fxlathe-stock", "fxlathe-compiled"), "fxlathe_starter")


def start(spec: str, threads: int) -> tuple[str, dict[str, float]]:
    with workers.empty_caches() as caches:
        began = time.perf_counter()
        with contextlib.closing(workers.Worker(MODULES, spec, threads, **caches)) as worker:
            ready = time.perf_counter() - began
            first, rest = generate(worker, Case(1, 4, 4))
            return worker.label, {
                "First token": first,
                "First five tokens": first + rest,
                "Loading, before those": worker.call("loading"),
                "From the process's start to five tokens": ready + first + rest,
            }


def main() -> None:
    parser = workers.parser_for(__doc__, MODULES, ["start"])
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    tables = defaultdict(lambda: defaultdict(list))
    for round_ in range(arguments.rounds):
        for spec in reversed(arguments.specs) if round_ % 2 else arguments.specs:
            label, figures = start(spec, arguments.threads)
            for title, seconds in figures.items():
                tables[title][label].append(seconds)
    for title, rounds in tables.items():
        workers.print_table(f"{title}, s", rounds, is_rate=False, leaders=arguments.leaders)


if __name__ == "__main__":
    main()
