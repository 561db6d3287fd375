"""Decode on a machine that has other work: beside processes that only spin.

    python benchmarks/peers/busy.py fxlathe:CHECKPOINT llama.cpp:FILE.gguf \\
        llama.cpp:FILE.gguf,OMP_WAIT_POLICY=passive llama.cpp:FILE.gguf@1

The engines are those of decoders.py. A fair scheduler gives each runnable thread the same time, so
an engine's fair share is its idle rate of the same round, times the part of their cores that its
threads keep. With a thread for each core, that is threads / (threads + busy).

llama.cpp's threads wait for each other at barriers, so on a busy machine try it with fewer.
"""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator

import workers
from decoders import MODULES, Case, generate

CASES = {"idle": 0, "busy1": 1, "busy2": 2, "busy6": 6}
FEWEST_STEPS, MOST_STEPS = 4, 64
BALANCE_SECONDS = 0.1  # The scheduler spreads new processes over the cores.
LIFE_SECONDS = 120
SPIN = f"""import os, sys, time
end = time.monotonic() + {LIFE_SECONDS}
print(flush=True)
while os.getppid() == int(sys.argv[1]) and time.monotonic() < end:
    for _ in range(1_000_000):
        pass"""


@contextlib.contextmanager
def spinning(count: int) -> Iterator[None]:
    """Busy processes that end with the block, with this process, or at the latest by the clock.

    They stay in the workers' session. Linux's autogroup shares time between sessions first, so in
    another one, six would weigh no more than one.
    """
    command = [sys.executable, "-I", "-S", "-c", SPIN, str(os.getpid())]
    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(count):
            children.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(children[-1].kill)
        for child in children:
            child.stdout.readline()
        time.sleep(BALANCE_SECONDS)
        yield
        if any(child.poll() is not None for child in children):
            sys.exit(f"A busy process ended early. Each lives for {LIFE_SECONDS} s at most.")


def rate(worker: workers.Worker, seconds: float) -> float:
    """Over a span of time and not of tokens, since rates differ a hundredfold."""
    steps, tokens, spent = FEWEST_STEPS, 0, 0.0
    while spent < seconds:
        spent += generate(worker, Case(1, 1, steps))[1]
        tokens += steps
        steps = min(max(round((seconds - spent) * tokens / spent), FEWEST_STEPS), MOST_STEPS)
    return tokens / spent


def fair_part(threads: int, busy: int) -> float:
    cores = len(os.sched_getaffinity(0))
    return max(cores, threads) / max(cores, threads + busy)


def main() -> None:
    parser = workers.parser_for(__doc__, MODULES, list(CASES))
    parser.add_argument("--seconds", type=float, default=1.5, help="of decode in each turn")
    parser.set_defaults(cases=list(CASES))
    arguments = parser.parse_args()
    random.seed(0)

    def warm(worker: workers.Worker, _: str) -> None:
        generate(worker, Case(1, 1, 1))

    def measure(worker: workers.Worker, case: str) -> float:
        warm(worker, case)
        with spinning(CASES[case]):
            return rate(worker, arguments.seconds)

    with workers.warmed(MODULES, arguments, warm) as team:
        samples = workers.take_turns(team, arguments, measure)
    for case, rates in samples.items():
        workers.print_table(f"{case}, tokens/s", rates, is_rate=True, leaders=arguments.leaders)
    idle = samples.pop("idle", {})
    print()
    workers.print_row("% of the fair share", *samples)
    workers.print_row(*["---"] * (1 + len(samples)))
    for worker in (worker for worker in team if worker.label in idle):
        cells = []
        for case, rates in samples.items():
            part = fair_part(worker.threads, CASES[case])
            pairs = zip(rates.get(worker.label, ()), idle[worker.label], strict=False)
            shares = [100 * busy / (alone * part) for busy, alone in pairs]
            cells.append(workers.spread(shares, 0) if shares else "")
        workers.print_row(worker.label, *cells)


if __name__ == "__main__":
    main()
