"""Between a Hugging Face config.json and a gemma.cpp model."""

import dataclasses
from typing import Any

from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, known_as

MODEL_TYPES = {"gemma": "gemma", "gemma2": "gemma2", "griffin": "recurrent_gemma"}
# What transformers takes where a config is silent.
_DEFAULTS = {"gemma": MODELS["7b"], "gemma2": MODELS["gemma2-2b"], "griffin": MODELS["gr2b"]}
_SIZE_KEYS = (
    *("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
# What gemma.cpp has built in. Early Gemma configs say "gelu", and mean its tanh form.
_FIXED: dict[str, tuple[Any, ...]] = {
    "rope_theta": (10000,),
    "rope_type": ("default",),
    "rope_scaling": (),
    "rms_norm_eps": (1e-6,),
    "hidden_act": ("gelu_pytorch_tanh", "gelu"),
    "hidden_activation": ("gelu_pytorch_tanh", "gelu"),
    "use_bidirectional_attention": (False,),
    "attention_window_size": (2048,),
    "block_types": (["recurrent", "recurrent", "attention"],),
}
# transformers always caps Griffin's logits, and gemma.cpp never does.
_NO_CAP = 1e6


def model_of(config: dict[str, Any]) -> Model:
    """Raises unless gemma.cpp would compute what transformers does with this config."""
    kind = config.get("model_type")
    family = next((family for family, name in MODEL_TYPES.items() if name == kind), None)
    if family is None:
        raise ValueError(f"its model_type is {kind!r}, not {' or '.join(MODEL_TYPES.values())}.")
    rope = config.get("rope_parameters")
    settings = config | (rope if isinstance(rope, dict) else {})
    fraction = 0.5 if family == "griffin" else 1
    for key, allowed in (_FIXED | {"partial_rotary_factor": (fraction,)}).items():
        if settings.get(key) not in (None, *allowed):
            fixed = f"always has {allowed[0]!r}" if allowed else "has none"
            raise ValueError(f"its {key} is {settings[key]!r}, and gemma.cpp {fixed}.")
    given = zip(_SIZE_KEYS, _DEFAULTS[family].sizes, strict=True)
    sizes: list[Any] = [config.get(key) or default for key, default in given]
    model = Model(family, *sizes)
    if family == "griffin":
        hidden = config.get("intermediate_size", 3 * 2560) // 2
        model = dataclasses.replace(model, hidden=hidden, head_size=model.width // model.heads)
    model = MODELS.get(known_as(model), model)
    return _with_gemma2_settings(model, config) if family == "gemma2" else model


def _with_gemma2_settings(model: Model, config: dict[str, Any]) -> Model:
    scalar = config.get("query_pre_attn_scalar", 256)
    if scalar not in (model.head_size, model.width / model.heads):
        raise ValueError(
            f"its query_pre_attn_scalar is {scalar!r}, and gemma.cpp has only "
            f"{model.head_size} and {model.width / model.heads:g} for these sizes."
        )
    length = config.get("max_position_embeddings", 8192)
    window = config.get("sliding_window", 4096) or length
    kinds = config.get("layer_types") or ["sliding_attention", "full_attention"] * model.layers
    windows = tuple(length if kind == "full_attention" else window for kind in kinds)
    return dataclasses.replace(
        model,
        max_seq_len=length,
        windows=windows[: model.layers],
        attention_cap=float(config.get("attn_logit_softcapping", 50) or 0),
        final_cap=float(config.get("final_logit_softcapping", 30) or 0),
        queries_scaled_by_width=scalar != model.head_size,
    )


def config_of(model: Model) -> dict[str, Any]:
    """The arguments of the Hugging Face config that computes what gemma.cpp does."""
    config: dict[str, Any] = dict(zip(_SIZE_KEYS, model.sizes, strict=True))
    config["eos_token_id"] = sorted({id for id in model.eos_ids if id < model.vocabulary})
    if model.family == "griffin":
        if config.pop("head_dim") * model.heads != model.width:
            raise ValueError("RecurrentGemma in transformers needs Q = D / H")
        return config | {"intermediate_size": 2 * model.hidden, "logits_soft_cap": _NO_CAP}
    config["max_position_embeddings"] = model.max_seq_len
    if model.family == "gemma":
        return config
    windows = model.attention_windows
    if len(short := {window for window in windows if window < model.max_seq_len}) > 1:
        raise ValueError(f"Gemma 2 in transformers has one window size, not {sorted(short)}")
    scaled_by = model.width // model.heads if model.queries_scaled_by_width else model.head_size
    return config | {
        "query_pre_attn_scalar": scaled_by,
        "sliding_window": min(short, default=model.max_seq_len),
        "layer_types": ["sliding_attention" if w in short else "full_attention" for w in windows],
        "attn_logit_softcapping": model.attention_cap or None,
        "final_logit_softcapping": model.final_cap or None,
    }
