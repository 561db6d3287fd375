"""The CPU time from a model's call to the start of its graph, for each way to guard its modules.

The model has SmolLM2-135M's modules, and is called as for a decode step. Its graph does not run.
In its place, as many bytes as its int4 weights have are read, which leaves the caches as cold.
"""

import argparse
import copy
import statistics
import time

import torch
from timing import machine
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import fxlathe
from fxlathe.backends.dynamo.capture import compile_in_place
from fxlathe.backends.dynamo.guards import flatten_guards

LAYERS, WEIGHT_BYTES, ROUNDS = 30, 85_000_000, 200
HOOKS = {"skip_nnmodule_hook_guards": False}
# Whether the guards are flattened, Dynamo's settings, and the filter of guards.
ROUTES = {
    "fxlathe": (True, {}, None),
    "Dynamo, with hooks": (False, HOOKS, None),
    "Dynamo (misses hooks)": (False, {}, None),
    "dict tags, with hooks": (False, HOOKS | {"use_recursive_dict_tags_for_guards": True}, None),
    "none on torch's modules": (False, {}, torch.compiler.skip_guard_on_inbuilt_nn_modules_unsafe),
    "none on any module": (False, {}, torch.compiler.skip_guard_on_all_nn_modules_unsafe),
}


@torch.no_grad()
def timer(model, flatten, settings, guard_filter):
    """Compiles `model`, and returns a function that times one call."""
    reached = []

    def backend(gm, inputs):
        results = gm(*inputs)
        if flatten:
            flatten_guards()
        return lambda *_: reached.append(time.thread_time()) or results

    ids, cache = torch.ones(1, 1, dtype=torch.long), StaticCache(model.config, max_cache_len=8)
    model(ids, past_key_values=cache)
    compile_in_place(model, backend, fullgraph=True, options={"guard_filter_fn": guard_filter})
    with torch._dynamo.config.patch(settings):
        model(ids, past_key_values=cache)

    def seconds():
        start = time.thread_time()
        model(ids, past_key_values=cache)
        return reached.pop() - start

    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compressed", action="store_true", help="compress the model first")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 96, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=LAYERS, num_key_value_heads=1)
    model = LlamaForCausalLM(config).eval()
    model = fxlathe.compress(model) if parser.parse_args().compressed else model
    timers = {name: timer(copy.deepcopy(model), *route) for name, route in ROUTES.items()}
    weights, seconds = torch.ones(WEIGHT_BYTES // 4), {name: [] for name in timers}
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(ROUNDS):
            for name, call in timers.items():
                weights.sum()
                seconds[name].append(call())
    print(machine())
    for name, each in seconds.items():
        print(f"{name:25}{statistics.median(each) * 1e3:6.2f} ms")
