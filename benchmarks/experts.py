"""A mixture of experts, beside a dense model that reads as many weights a token.

It has four random layers of width 1024, each of which picks 8 of 32 experts of width 512. Figures
are medians of 7 interleaved rounds of 64 tokens, and of a prompt of 512.
"""

import copy
import functools

import torch
import transformers
from timing import machine, medians

import fxlathe

# The widths of Granite 3.0 1B-A400M, with a small head so that the layers dominate.
SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
SIZES |= {"num_hidden_layers": 4, "vocab_size": 1024}
EXPERTS, CHOSEN, WIDTH, TOKENS = 32, 8, 512, 64


def build(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Beside small embeddings, attention makes all tokens alike, and they pick the same few experts.
    model.get_input_embeddings().weight.data /= config.initializer_range
    return model


if __name__ == "__main__":
    routing = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
    mixture = build("mixtral", intermediate_size=WIDTH, **routing)
    packed = fxlathe.compress(copy.deepcopy(mixture))
    dense = fxlathe.compress(build("mistral", intermediate_size=CHOSEN * WIDTH))
    loops = {
        "mixture, eager bfloat16": mixture.bfloat16().generate,
        "mixture, int8, model.generate": packed.generate,
        "mixture, int8, fxlathe.generate": functools.partial(fxlathe.generate, packed),
        "dense, int8, fxlathe.generate": functools.partial(fxlathe.generate, dense),
    }
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    prompt = torch.tensor([[5]])
    cases = {name: functools.partial(loop, prompt, **settings) for name, loop in loops.items()}
    print(machine())
    for name, seconds in medians(cases, rounds=7).items():
        print(f"{name:34}{seconds / TOKENS * 1e3:7.2f} ms a token")
    prompt = torch.randint(3, SIZES["vocab_size"], (1, 512))
    ours = {name: loop for name, loop in loops.items() if name.endswith("fxlathe.generate")}
    cases = {name: functools.partial(loop, prompt, 1) for name, loop in ours.items()}
    for name, seconds in medians(cases, rounds=7).items():
        print(f"{name:34}{seconds * 1e3:7.2f} ms a prompt")
