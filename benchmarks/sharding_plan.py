"""Plans a Llama-70B shape on meta tensors, and prices Megatron's plan with the same cost model.

It has 80 layers in bfloat16, and 8 prompts of 16 tokens. Planning is timed in CPU seconds, after
tracing. `--checkpoint` gives the cost model's predictions for the runs of sharding.py.
"""

import argparse
import time

import sympy
import torch
from timing import machine
from torch.distributed.tensor import Replicate, Shard
from transformers import LlamaConfig, LlamaForCausalLM

import fxlathe
from fxlathe.passes import fuse_attention
from fxlathe.sharding_prop import plan
from fxlathe.sharding_prop.costs import Machine
from fxlathe.sharding_prop.planner import ShardingPlan
from fxlathe.sharding_prop.problem import Problem
from fxlathe.sharding_prop.propagation import propagated

ROWS = ("*.[qkv]_proj.weight", "*.gate_proj.weight", "*.up_proj.weight")
VOCABULARY = ("*.embed_tokens.weight", "lm_head.weight")
COLUMNS = ("*.o_proj.weight", "*.down_proj.weight")


def traced(layers, batch, length):
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().eval()
        ids = torch.zeros(batch, length, dtype=torch.long)
    return fuse_attention(fxlathe.trace(model, ids, use_cache=False))


def megatron(gm, mesh):
    """Tensor parallel on the last axis, and data parallel on the first if there are two."""
    outer = len(mesh) - 1
    dims = dict.fromkeys(ROWS + VOCABULARY, 0) | dict.fromkeys(COLUMNS, 1)
    named = {glob: [Replicate()] * outer + [Shard(dim)] for glob, dim in dims.items()}
    named["input_ids"] = [Shard(0)] * outer + [Replicate()]
    problem = Problem(gm, mesh, to_run=True)
    problem.name(named)
    return ShardingPlan(propagated(problem), Machine(), exact=True)


def predict(checkpoint):
    """What the cost model expects of the run in sharding.py."""
    model, ids = fxlathe.load(checkpoint), torch.zeros(1, 8, dtype=torch.long)
    gm = fuse_attention(fxlathe.trace(model, ids, use_cache=False, logits_to_keep=1))
    whole = plan(gm, 1)
    for name, found in (("one process", whole), ("2 ranks", plan(gm, 2, 0.51 * whole.memory))):
        sizes = (found.symbols | {sympy.Symbol("length"): tokens} for tokens in (1, 512))
        step, prefill = (float(found.cost.subs(each)) for each in sizes)
        print(f"{name}: step {1e3 * step:.1f} ms, prefill {prefill:.2f} s, {found.collectives}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=16)
    parser.add_argument("--report", action="store_true", help="print each plan")
    parser.add_argument("--checkpoint", help="instead, predict this model's times on 2 ranks")
    arguments = parser.parse_args()
    if arguments.checkpoint:
        return predict(arguments.checkpoint)
    gm = traced(arguments.layers, arguments.batch, arguments.length)
    print(f"{machine()}; {len(gm.graph.nodes)} nodes; times of calls are simulated")
    print("mesh     limit GB  planning s  plan s  Megatron s  GB a rank  collectives")
    for mesh in ((8,), (8, 8)):
        theirs = megatron(gm, mesh)
        for limit in (None, theirs.memory):
            start = time.process_time()
            ours = plan(gm, mesh, limit)
            seconds = time.process_time() - start
            print(
                f"{mesh!s:<8} {limit / 1e9 if limit else float('inf'):8.1f}  {seconds:10.1f}  "
                f"{ours.seconds:6.2f}  {theirs.seconds:10.2f}  {ours.memory / 1e9:9.1f}  "
                f"{ours.collectives}{'' if ours.exact else ' (search cut short)'}",
                flush=True,
            )
            if arguments.report:
                print(ours)
    formula = megatron(gm, (8,))
    batch, length, ranks = sympy.symbols("batch length ranks")
    print("Megatron's plan by its formula, for one prompt: seconds on 1, 2, 4 and 8 ranks")
    for tokens in (1, 512):
        sizes = [{batch: 1, length: tokens, ranks: count} for count in (1, 2, 4, 8)]
        times = (float(formula.cost.subs(formula.symbols | each)) for each in sizes)
        print(f"{tokens:4} tokens", *(f"{seconds:8.2f}" for seconds in times))


if __name__ == "__main__":
    main()
