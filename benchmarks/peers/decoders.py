"""Prefill and decode of causal models, each engine in its own process.

    python benchmarks/peers/decoders.py fxlathe:CHECKPOINT llama.cpp:FILE.gguf eager:HUB_NAME

"fxlathe" is `fxlathe.stream`, "fxlathe-stock" the model's own `generate`, and "fxlathe-compiled"
that after `fxlathe.compile`. All take a checkpoint, or compress a dense model to int8, and none
speculates. "dynamo" is `backend="eager"`: under --cold, the cost of tracing alone.

"prefill8000" reads the 512 tokens that end at position 8,000, and "decode8000" goes on from there.
They are for "fxlathe" and "llama.cpp", which fill their caches once. The first has the setting
kv_dtype=int8, and the second kv=q8_0 and flash=off.
"""

import random
import sys
from pathlib import Path
from typing import NamedTuple

import workers

IN_PYTORCH = (
    *("fxlathe", "fxlathe-stock", "fxlathe-compiled", "eager", "eager-bf16"),
    *("dynamo", "inductor", "inductor-bf16", "torchao"),
)
MODULES = {
    **dict.fromkeys(IN_PYTORCH, "pytorch_decoder"),
    "llama.cpp": "llama_cpp_decoder",
    "openvino": "openvino_decoder",
}


class Case(NamedTuple):
    batch: int
    prompt: int
    steps: int
    """After the first token."""
    held: int = 0
    """Positions that are in the cache before the prompt."""


CASES = {
    "decode": Case(1, 4, 64),
    "prefill": Case(1, 512, 0),
    "batch8": Case(8, 4, 64),
    "depth2048": Case(1, 2048, 64),
    "prefill8000": Case(1, 512, 0, held=8000 - 512),
    "decode8000": Case(1, 1, 16, held=8000),
}


def generate(worker: workers.Worker, case: Case) -> list[float]:
    """Seconds to the first token, and from there to the last."""
    # New tokens each time, since OpenVINO keeps the prefixes that it has read.
    prompts = [random.sample(range(100, 20000), case.prompt) for _ in range(case.batch)]
    if case.held:
        if worker.engine not in ("fxlathe", "llama.cpp"):
            sys.exit(f"{worker.engine} keeps no cache between calls. Give it other cases in only=.")
        return worker.call("resume", case.held, prompts[0], case.steps + 1)
    return worker.call("generate", prompts, case.steps + 1)


def rate(worker: workers.Worker, name: str) -> float:
    case = CASES[name]
    # Brings back the weights that the system dropped while this worker was idle.
    generate(worker, Case(case.batch, 4, 1))
    first, rest = generate(worker, case)
    return case.batch * (case.steps / rest if case.steps else case.prompt / first)


def stored_bytes(model: str) -> int:
    path = Path(model)
    files = [path] if path.is_file() else [*path.glob("*.safetensors"), *path.glob("*_model.bin")]
    return sum(file.stat().st_size for file in files)


def main() -> None:
    arguments = workers.parser_for(__doc__, MODULES, list(CASES)).parse_args()

    import torch

    from fxlathe.kernels.machine import Bandwidth, machine

    torch.set_num_threads(arguments.threads)
    random.seed(0)
    first_calls: dict[str, list[float]] = {}

    def warm(worker: workers.Worker, name: str) -> None:
        case = CASES[name]._replace(steps=min(CASES[name].steps, 4))
        if case.held:  # Fills the cache as far as any case needs it.
            case = Case(1, 1, 1, max(CASES[each].held for each in arguments.cases))
        elif worker.engine == "fxlathe":  # One trace serves every shape.
            case = Case(1, 4, 0)
        elif worker.engine in ("llama.cpp", "openvino") and not arguments.cold:
            case = Case(1, 4, 0)  # Only loads: the short call before each timing is enough.
        seconds = generate(worker, case)
        first_calls.setdefault(worker.label, [sum(seconds)])
        print(f"{worker.label}: first {name} in {sum(seconds):.1f} s", file=sys.stderr)

    with workers.warmed(MODULES, arguments, warm) as team:
        bandwidth = Bandwidth()
        samples = workers.take_turns(team, arguments, lambda *turn: (rate(*turn), bandwidth()))

    reads = [b / 1e9 for case in samples.values() for pairs in case.values() for _, b in pairs]
    print(f"{machine()}; reads {workers.spread(reads)} GB/s")
    if arguments.cold:
        workers.print_table("First generate, s", dict(reversed(first_calls.items())), is_rate=False)
    for name, case in samples.items():
        rates = {label: [r for r, _ in pairs] for label, pairs in case.items()}
        workers.print_table(f"{name}, tokens/s", rates, is_rate=True, leaders=arguments.leaders)
    print()
    for worker in team if "decode" in samples else ():
        if worker.takes("decode") and (nbytes := stored_bytes(worker.model)):
            shares = [100 * r * nbytes / b for r, b in samples["decode"][worker.label]]
            print(
                f"{worker.label}: {nbytes / 1e6:.0f} MB, {workers.spread(shares, 0)}% of bandwidth"
            )


if __name__ == "__main__":
    main()
