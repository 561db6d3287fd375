"""The config of transformers that a GGUF file's metadata stands for.

transformers has a reader too, but it drops what it does not know, such as Llama 3's rotary scaling.
Here an unknown setting is an error. Where a file is silent, the value is llama.cpp's.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fxlathe.checkpoints.quantised.gguf_file import GgufFile

Config = dict[str, Any]
_NEEDED: Any = object()
# They repeat what a tensor's shape says, or change nothing that a language model computes.
_HARMLESS = re.compile(
    r"vocab_size|attention\.value_length|pooling_type|(mm|vision)\..*"
    r"|rope\.scaling\.(finetuned|yarn_attn_factor)"  # llama.cpp works the second out by itself.
)
_STILL = 1e20  # A frequency that is divided by more stands for none.
_YARN = {
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


class Metadata:
    """An architecture's own settings. It notes which have been asked for."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        prefix, self.tensors = f"{architecture}.", file.tensors
        own = file.metadata.items()
        self._values = {key.removeprefix(prefix): v for key, v in own if key.startswith(prefix)}
        self.unread = {key for key in self._values if not _HARMLESS.fullmatch(key)}

    def __call__(self, key: str, default: Any = _NEEDED) -> Any:
        if key not in self._values and default is _NEEDED:
            raise ValueError(f"it has no setting {key}")
        self.unread.discard(key)
        return self._values.get(key, default)


def _llama3(rope: Config, factors: torch.Tensor) -> Config:
    """The file has only the factors that follow from these settings."""
    lengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(len(factors)) / len(factors))
    for context in (1 << power for power in range(4, 20)):
        share = ((context / lengths - 1) / 3).clamp(0, 1)
        if torch.allclose(1 / ((1 - share) / factors.max() + share), factors, rtol=1e-3):
            edges = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            scaling = {"factor": float(factors.max()), "original_max_position_embeddings": context}
            return rope | {"rope_type": "llama3"} | edges | scaling
    raise ValueError("its rope_freqs are not those of Llama 3's scaling")


def _rope(get: Metadata, head: int) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    if (turned := get("rope.dimension_count", head)) != head:
        rope["partial_rotary_factor"] = turned / head
    context = {
        "original_max_position_embeddings": get("rope.scaling.original_context_length", None)
    }
    if "rope_freqs.weight" in get.tensors:
        factors = get.tensors.pop("rope_freqs.weight")
        if (factors[: (turning := int((factors < _STILL).sum()))] != 1).any():
            return _llama3(rope, factors)
        share = {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)}
        return rope | share if turning < len(factors) else rope
    if "rope_factors_long.weight" in get.tensors:
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = get.tensors.pop(f"rope_factors_{kind}.weight").tolist()
        attention = {"attention_factor": get("rope.scaling.attn_factor", 1.0)}
        return rope | {"rope_type": "longrope"} | context | attention
    factor = get("rope.scaling.factor", None) or get("rope.scale_linear", None) or 1.0
    if (kind := get("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling is {kind}")
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        given = {name: get(f"rope.scaling.{key}", None) for name, key in _YARN.items()} | context
        rope |= {name: value for name, value in given.items() if value is not None}
    return rope


def _decoder(get: Metadata) -> Config:
    width, heads = get("embedding_length"), get("attention.head_count")
    head = get("attention.key_length", width // heads)
    if not get("attention.causal", True):
        raise ValueError("it is an encoder")
    if "token_embd.weight" not in get.tensors:
        raise ValueError("it has no token_embd, so it is not a whole language model")
    sizes = {
        "vocab_size": len(get.tensors["token_embd.weight"]),
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length", None),
        "num_hidden_layers": get("block_count") - get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get, head),
        "tie_word_embeddings": "output.weight" not in get.tensors,
    }
    return {name: value for name, value in sizes.items() if value is not None}


def _biases(get: Metadata) -> Config:
    found = {"attention_bias": "attn_q", "mlp_bias": "ffn_up"}
    return {key: True for key, name in found.items() if f"blk.0.{name}.bias" in get.tensors}


def _experts(get: Metadata) -> Config:
    get("expert_shared_feed_forward_length", 0)  # Some files state that they have none.
    return {
        "num_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
    }


def _shared_experts(get: Metadata) -> Config:
    shared = get("expert_shared_feed_forward_length")
    return _experts(get) | {"shared_expert_intermediate_size": shared}


def _layer_types(get: Metadata, full: list[bool], other: str) -> Config:
    layers = get("block_count") - get("nextn_predict_layers", 0)
    return {"layer_types": ["full_attention" if each else other for each in full[:layers]]}


def _sliding(get: Metadata, period: int) -> Config:
    window, layers = get("attention.sliding_window"), get("block_count")
    pattern = get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [(at + 1) % pattern != 0 for at in range(layers)]
    types = _layer_types(get, [not slides for slides in pattern], "sliding_attention")
    return {"sliding_window": window} | types


def _llama(get: Metadata, config: Config) -> Config:
    if not get("expert_count", 0):
        get("expert_used_count", 0)
        return _biases(get)
    experts = {"num_local_experts": get("expert_count"), "sliding_window": None}
    return {"model_type": "mixtral", "num_experts_per_tok": get("expert_used_count")} | experts


def _granite(get: Metadata, config: Config) -> Config:
    if not get("rope.scaling.finetuned", True):
        raise ValueError("it has no rotary embedding")
    return _biases(get) | {
        "attention_multiplier": get("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": get("embedding_scale", 1.0),
        "residual_multiplier": get("residual_scale", 1.0),
        "logits_scaling": get("logit_scale"),
    }


def _smollm3(get: Metadata, config: Config) -> Config:
    usual = [(at + 1) % 4 != 0 for at in range(config["num_hidden_layers"])]
    return {"no_rope_layers": list(map(int, get("attention.rope_pattern", usual)))}


def _gemma2(get: Metadata, config: Config, period: int = 2, largest: int = 46) -> Config:
    # No file holds this scale. llama.cpp too knows the one model that differs by its depth.
    per_head = config["hidden_size"] // config["num_attention_heads"]
    scalar = per_head if config["num_hidden_layers"] == largest else config["head_dim"]
    capped = period == 2
    return _sliding(get, period) | {
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": get("attn_logit_softcapping", 50.0 if capped else None),
        "final_logit_softcapping": get("final_logit_softcapping", 30.0 if capped else None),
    }


def _gemma3(get: Metadata, config: Config) -> Config:
    near = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": near}
    return _gemma2(get, config, 6, 62) | {"rope_parameters": ropes}


def _gemma4(get: Metadata, config: Config) -> Config:
    layers, near_head = config["num_hidden_layers"], get("attention.key_length_swa")
    if {get("attention.value_length_swa"), get("rope.dimension_count_swa", near_head)} != {
        near_head
    }:
        raise ValueError("its sliding layers' heads are of several sizes")
    own, near = _sliding(get, 6), {"rope_type": "default", "rope_theta": get("rope.freq_base_swa")}
    widths, heads = (
        each if isinstance(each, list) else [each] * layers
        for each in (config["intermediate_size"], config["num_key_value_heads"])
    )
    full = own["layer_types"].index("full_attention")
    experts = {
        "num_experts": get("expert_count", None),
        "top_k_experts": get("expert_used_count", None),
        "moe_intermediate_size": get("expert_feed_forward_length", None),
    }
    return (
        own
        | experts
        | {
            "enable_moe_block": bool(experts["num_experts"]),
            "rope_parameters": {
                "full_attention": config["rope_parameters"],
                "sliding_attention": near,
            },
            "head_dim": near_head,
            "global_head_dim": config["head_dim"],
            "num_key_value_heads": heads[0],
            "num_global_key_value_heads": heads[full],
            "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in get.tensors,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "final_logit_softcapping": get("final_logit_softcapping", None),
        }
    )


def _phi3(get: Metadata, config: Config) -> Config:
    context = get("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = get("attention.sliding_window", 0) or None
    return {"original_max_position_embeddings": context, "sliding_window": window}


def _lfm2(get: Metadata, config: Config) -> Config:
    heads = config["num_key_value_heads"]
    return _layer_types(get, heads, "conv") | {
        "num_key_value_heads": max(heads),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": get("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _gpt_oss(get: Metadata, config: Config) -> Config:
    experts = _experts(get)
    config["rope_parameters"].setdefault("truncate", False)
    return _sliding(get, 2) | {
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "intermediate_size": experts["moe_intermediate_size"],
    }


def _qwen35(get: Metadata, config: Config) -> Config:
    period, heads = get("full_attention_interval", 4), get("ssm.time_step_rank")
    usual = [(at + 1) % period != 0 for at in range(config["num_hidden_layers"])]
    full = [not each for each in get("attention.recurrent_layers", usual)]
    sections = [each for each in get("rope.dimension_sections") if each]
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return _layer_types(get, full, "linear_attention") | {
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": get("ssm.inner_size") // heads,
    }


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[Metadata, Config], Config] = lambda get, _: _biases(get)
    pairs_rotary: bool = False
    """Whether the file has each head's halves of queries and keys interleaved."""
    norms_plus_one: bool = False


ARCHITECTURES = {
    "gemma": Architecture("gemma", norms_plus_one=True),
    "gemma2": Architecture("gemma2", _gemma2, norms_plus_one=True),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_plus_one=True),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "granite": Architecture("granite", _granite, pairs_rotary=True),
    "lfm2": Architecture("lfm2", _lfm2),
    "llama": Architecture("llama", _llama, pairs_rotary=True),
    "olmo2": Architecture("olmo2"),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2", lambda get, _: {}),
    "qwen2moe": Architecture("qwen2_moe", lambda get, _: _shared_experts(get)),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", lambda get, _: _experts(get) | {"norm_topk_prob": True}),
    "qwen35": Architecture("qwen3_5_text", _qwen35, norms_plus_one=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text",
        lambda get, config: _qwen35(get, config) | _shared_experts(get),
        norms_plus_one=True,
    ),
    "smollm3": Architecture("smollm3", _smollm3, pairs_rotary=True),
}


def config_of(file: GgufFile) -> Config:
    """It takes out the tensors that stand for settings."""
    if (name := file.metadata.get("general.architecture", "not given")) not in ARCHITECTURES:
        raise ValueError(
            f"its architecture is {name}, and fxlathe reads {', '.join(ARCHITECTURES)}"
        )
    get, architecture = Metadata(file, name), ARCHITECTURES[name]
    try:
        config = _decoder(get) | {"model_type": architecture.model_type}
        config |= architecture.settings(get, config)
    except (ArithmeticError, KeyError, TypeError) as error:
        raise ValueError(f"its settings do not describe a model of {name} ({error})") from None
    # Weights that a fork has rotated look like any others.
    if unknown := sorted(get.unread | {key for key in file.metadata if ".hadamard." in key}):
        raise ValueError(f"fxlathe does not know its setting {unknown[0]}")
    tokens = {"bos": "bos", "eos": "eos", "pad": "padding"}.items()
    ids = {f"{a}_token_id": file.metadata.get(f"tokenizer.ggml.{b}_token_id") for a, b in tokens}
    return config | ids
