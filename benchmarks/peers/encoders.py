"""Latency of text and image encoders, each engine in its own process.

    python benchmarks/peers/encoders.py fxlathe-compiled:HUB_NAME inductor:HUB_NAME

"fxlathe" is `fxlathe.compress` to int8, with no tracing, and "fxlathe-compiled" adds
`fxlathe.compile`. A text has 64 tokens, but a ragged batch has 1 to 16 texts of 8 to 128.
"""

import random
import statistics

import workers

IN_PYTORCH = ("fxlathe", "fxlathe-compiled", "eager", "eager-bf16", "inductor", "inductor-bf16")
MODULES = {**dict.fromkeys(IN_PYTORCH, "pytorch_encoder"), "onnxruntime": "onnxruntime_encoder"}


def ragged(count: int) -> list[list[int]]:
    draw = random.Random(0).randint
    return [[draw(8, 128) for _ in range(draw(1, 16))] for _ in range(count)]


CASES = {"batch1": [[64]] * 5, "batch16": [[64] * 16], "ragged": ragged(40)}


def milliseconds(worker: workers.Worker, case: str) -> list[float]:
    batches = CASES[case]
    return [seconds * 1e3 for seconds in worker.call("encode", [batches[0], *batches])[1:]]


def main() -> None:
    arguments = workers.parser_for(__doc__, MODULES, list(CASES)).parse_args()
    with workers.warmed(MODULES, arguments, milliseconds) as team:
        samples = workers.take_turns(team, arguments, milliseconds)
    for name, case in samples.items():
        medians = {label: [*map(statistics.median, rounds)] for label, rounds in case.items()}
        workers.print_table(f"{name}, ms", medians, is_rate=False, leaders=arguments.leaders)
        if name == "ragged":
            tails = {
                label: [statistics.quantiles(times, n=20)[-1] for times in rounds]
                for label, rounds in case.items()
            }
            workers.print_table("ragged, 95th percentile, ms", tails, is_rate=False)


if __name__ == "__main__":
    main()
