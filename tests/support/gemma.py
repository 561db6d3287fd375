"""Small gemma.cpp models, as raw files and as Hugging Face folders."""

import torch

from fxlathe.checkpoints.gemma_cpp.models import resolve
from fxlathe.checkpoints.gemma_cpp.slots import slots_of

SIZES = {"L": 3, "V": 120, "D": 32, "F": 64, "H": 2, "Q": 16}
CONFIGS = {
    "mqa": {"family": "gemma", **SIZES, "K": 1},
    "mha": {"family": "gemma", **SIZES, "K": 2},
    "gemma2": {"family": "gemma2", **SIZES, "K": 1},
    "gemma2-mha": {"family": "gemma2", **SIZES, "K": 2},
    "griffin": {"family": "griffin", **SIZES, "K": 1},
}


def write_raw(path, config, spread=0.1):
    """Writes random weights, and returns them by name."""
    tensors = {slot.name: torch.randn(slot.shape) * spread for slot in slots_of(resolve(config))}
    for name, tensor in tensors.items():
        if name.startswith("gr_a"):
            tensor.abs_().neg_()
    rewrite_raw(path, tensors)
    return tensors


def rewrite_raw(path, tensors):
    path.write_bytes(b"".join(tensor.numpy().tobytes() for tensor in tensors.values()))


def hf_model(config, **settings):
    """A model with no weight left at its initial value, so that any mix-up shows."""
    import transformers

    sizes = {
        "num_hidden_layers": config["L"],
        "vocab_size": config["V"],
        "hidden_size": config["D"],
        "intermediate_size": config["F"],
        "num_attention_heads": config["H"],
        "num_key_value_heads": config["K"],
        "head_dim": config["Q"],
    }
    kind = config["family"]
    if kind == "griffin":
        kind = "recurrent_gemma"
        sizes |= {"intermediate_size": 2 * config["F"], "logits_soft_cap": 1e6}
    elif kind == "gemma2":
        sizes["query_pre_attn_scalar"] = config["Q"]
    hf_config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(hf_config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def logits(model, tokens=(5, 9, 31, 2, 17, 40, 8)):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]
