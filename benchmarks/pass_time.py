"""The time that the passes take on a Llama of 8, 30 and 80 layers.

`fuse_attention`, `insert_hadamard`, `split_linear` (2 x 2) and `decompose` run one after another on
an exported model with SmolLM2-135M's widths. Figures are medians of interleaved rounds.
"""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterable

import torch
from timing import machine, medians
from transformers import LlamaConfig, LlamaForCausalLM

from fxlathe import passes

Pass = Callable[[torch.fx.GraphModule], object]


def exported_llama(layers: int) -> torch.fx.GraphModule:
    """With SmolLM2-135M's shapes. Passes read no weight, so it stays on the meta device."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads)).eval()
        ids = torch.zeros(1, 16, dtype=torch.long)
    return torch.export.export(model, (ids,), {"use_cache": False}).module()


def one_after_another(steps: Iterable[Pass], gm: torch.fx.GraphModule) -> None:
    for step in steps:
        gm = step(gm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 30, 80])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--where", choices=["ffn", "all"], default="ffn")
    parser.add_argument("--each", action="store_true", help="also time each pass alone")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    graphs = {layers: exported_llama(layers) for layers in arguments.layers}
    steps: dict[str, Pass] = {
        "attention": passes.fuse_attention,
        "hadamard": functools.partial(passes.insert_hadamard, where=arguments.where),
        "split": functools.partial(passes.split_linear, out_max_splits=2, in_max_splits=2),
        "decompose": passes.decompose,
    }
    chain = functools.partial(one_after_another, list(steps.values()))
    steps = {**steps, "all": chain} if arguments.each else {"all": chain}
    cases = {
        f"{layers} {name}": lambda step=step, gm=gm: step(gm)
        for layers, gm in graphs.items()
        for name, step in steps.items()
    }
    seconds = medians(cases, arguments.rounds)
    print(machine())
    print("layers  nodes" + "".join(f"{name:>11}" for name in steps) + "  ms per layer")
    for layers, gm in graphs.items():
        times = "".join(f"{seconds[f'{layers} {name}']:9.2f} s" for name in steps)
        per_layer = 1e3 * seconds[f"{layers} all"] / layers
        print(f"{layers:6} {len(gm.graph.nodes):6}{times}{per_layer:14.1f}")


if __name__ == "__main__":
    main()
