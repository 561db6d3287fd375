"""Hybrids, mixtures and other families, each beside a plain dense model that reads as many bytes.

    python benchmarks/families.py [FAMILY ...]

All have random int4 weights, of which a token reads about 200M. The dense one is a Qwen3 with as
many layers as it takes. Figures are medians of interleaved calls of `fxlathe.generate`.
"""

import argparse
import functools
import re

import torch
import transformers
from timing import machine, medians
from transformers.initialization import no_init_weights

import fxlathe
from fxlathe.backends.plan.segment import Segment
from fxlathe.generation.planning import engine_of

PROMPT, NEW_TOKENS = 512, 96
COMMON = {"hidden_size": 1024, "vocab_size": 16384, "tie_word_embeddings": True}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def attention(heads, key_heads, width):
    return {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": width}


DENSE = {"intermediate_size": 3072, **attention(16, 8, 64)}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, **attention(8, 2, 256)}
# The type of each config, its number of layers, and its own settings.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", 12, {"intermediate_size": 3072, **DELTA}),
    "qwen3_next": (
        "qwen3_next",
        16,
        {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384, **DELTA},
    ),
    "lfm2": (
        "lfm2",
        15,
        {"intermediate_size": 4608, "num_attention_heads": 16, "full_attn_idxs": [2, 5, 8, 11, 14]},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        15,
        {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 384}
        | {"shared_intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 4}
        | {"mamba_n_heads": 32, "mamba_d_state": 128}
        | {
            "layer_types": (
                ["linear_attention"] * 7 + ["full_attention"] + ["linear_attention"] * 7
            )
        },
    ),
    "mamba2": ("mamba2", 28, {"num_heads": 32, "n_groups": 1}),
    "gpt_oss": (
        "gpt_oss",
        12,
        {"num_local_experts": 16, "intermediate_size": 1024, **attention(16, 2, 64)},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        14,
        {"num_experts": 32, "moe_intermediate_size": 384, "norm_topk_prob": True}
        | attention(16, 2, 128),
    ),
    "gemma3": (
        "gemma3_text",
        12,
        {"intermediate_size": 4096, "sliding_window": 512, **attention(4, 1, 256)},
    ),
    "gemma4": ("gemma4_text", 12, {"intermediate_size": 4096, **attention(4, 1, 256)}),
    "qwen3_vl": ("qwen3_vl", 12, {"intermediate_size": 3072, **attention(16, 8, 128)}),
}


def config_of(kind, layers, settings):
    settings = COMMON | settings | {"num_hidden_layers": layers}
    if kind == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    if kind == "qwen3_vl":
        vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 1024}
        vision["deepstack_visual_indexes"] = []
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": True}
    return transformers.AutoConfig.for_model(kind, **settings)


@torch.no_grad()
def build(kind, layers, settings, weights="int4"):
    """A compressed model. Its layers share their matrices while those are packed, to save time."""
    config = config_of(kind, layers, settings)
    has_pictures = hasattr(config, "vision_config")
    auto = "AutoModelForImageTextToText" if has_pictures else "AutoModelForCausalLM"
    with no_init_weights():
        model = getattr(transformers, auto).from_config(config).eval()
    model.tie_weights()
    shared = {}
    for name, parameter in list(model.named_parameters()):
        if parameter.dim() == 1 and name.endswith("weight"):
            continue  # A norm's, which is made with its neutral value.
        key = re.sub(r"\d+\.", "", name), parameter.shape
        if key not in shared:
            shared[key] = parameter.uniform_(-0.04, 0.04)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, shared[key])
    fxlathe.compress(model, weights=weights)
    for name, module in model.named_modules():
        for leaf, buffer in module.named_buffers(recurse=False) if ".layers." in name else ():
            setattr(module, leaf, buffer.clone())
    return model


def bytes_read(model):
    """Of the weights, for one token. A table of embeddings gives only a row."""
    config = model.config.get_text_config()
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 1)
    share = getattr(config, "num_experts_per_tok", 1) / experts
    return sum(
        tensor.nbytes * (share if ".experts." in name else 1)
        for name, tensor in model.state_dict().items()
        if not re.search("embed|visual", name)
    )


@functools.lru_cache(maxsize=1)
def dense(layers):
    return build("qwen3", layers, DENSE)


def state_bytes(model):
    """Of its recurrent state, which a step reads too. Keys and values count for neither model."""
    engine = engine_of(model)
    tensors = [] if isinstance(engine, str) else engine.runner.new_sequence(1).state.tensors
    return sum(tensor.nbytes for tensor in tensors)


def dense_like(model):
    head, layer = dense_sizes()
    return dense(round((bytes_read(model) + state_bytes(model) - head) / layer))


@functools.cache
def dense_sizes():
    model = dense(1)
    layer = sum(tensor.nbytes for tensor in model.model.layers.state_dict().values())
    return bytes_read(model) - layer, layer


def calls_of(model):
    """Native calls, their kernels and torch's ops in a step, or why the model has no plan."""
    if isinstance(engine := engine_of(model), str):
        return engine
    functions = [call.function for call in engine.runner.plan.program.calls]
    segments = [each for each in functions if isinstance(each, Segment)]
    kernels = sum(len(each.data["steps"]) for each in segments)
    return f"{len(segments):6}{kernels:8}{sum(hasattr(f, 'namespace') for f in functions):6}"


def compare(name, rounds):
    model = build(*FAMILIES[name])
    models, prompt = (model, dense_like(model)), torch.randint(3, 1000, (1, PROMPT))
    sizes = bytes_read(model), state_bytes(model), bytes_read(models[1])
    megabytes = "".join(f"{size / 1e6:6.0f}" for size in sizes)
    line = f"{name:17}{calls_of(model)}{megabytes}"
    for ids, tokens in ((prompt[:, :2], NEW_TOKENS), (prompt, 1)):
        run = functools.partial(
            fxlathe.generate, max_new_tokens=tokens, do_sample=False, speculate=False
        )
        cases = {at: functools.partial(run, each, ids) for at, each in enumerate(models)}
        ours, plain = (1e3 * seconds / tokens for seconds in medians(cases, rounds).values())
        line += f"{ours:9.2f}{plain:8.2f}{ours / plain:6.2f}x"
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"all of {', '.join(FAMILIES)} by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(machine())
    print(f"{'':17}{'a step has':>20}{'MB read':>18}{'ms a token':>17}{f'ms for {PROMPT}':>24}")
    print(
        f"{'':17}native kernels torch   own state dense" + f"{'own':>9}{'dense':>8}{'ratio':>7}" * 2
    )
    for family in arguments.families or FAMILIES:
        compare(family, arguments.rounds)
