"""A small random model of any transformers class, from its default config."""

import copy
import re

import torch
import transformers

from support.zoo.architectures import VOCABULARY, randomised

WINDOW, SWITCH = 4, 12
_MOST_WEIGHTS = 60e6

# Patterns of settings, and the most that each may be. Later sets are tried if a model fails.
_COUNTS = {
    r"(.*_)?vocab_size(_per_layer_input)?|n_words|ngram_vocab_size_base": VOCABULARY,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|d_inner|dff|n_inner": 128,
    r"base_channels": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|index_topk": 2,
    r"num_expert_group|n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(sliding|attention)_window(_size)?|attention_chunk_size|window_size": WINDOW,
    r"original_max_position_embeddings": SWITCH,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"max_source_positions": 32,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num": 4,
    r"num_image_tokens|image_seq_length|resampler_n_latents": 4,
    r"(mamba_)?(chunk_size|d_state|state_size)": 8,
}
_HEADS = r"(.*_)?(attention|query)_heads|(num|n)_heads?"
_KEY_HEADS = r"(.*_)?(key_value|kv)_heads"
_WIDTHS = r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|lru_width|hidden_dim"
_WIDTHS += r"|(encoder|cross|moe|projector)_hidden_size|hidden_size_global"
_WIDTHS += r"|output_dim|text_hidden_size|audio_hidden_size|condition_dim"
_WIDTHS += r"|word_embed_proj_dim|out_hidden_size|projection_dim|(input|output)_embedding_size"
_NARROW = {
    _WIDTHS: 64,
    _HEADS: 4,
    r"(.*_)?head_dim|d_kv|(mamba_)?d_head|kv_channels|.*lora_rank|hidden_size_per_layer_input": 16,
    r"rotary_dim|mamba_n_heads|mamba_num_heads|linear_num_.*_heads": 8,
    r"(mamba_)?n_groups": 1,
    r"image_size": 16,
    r"patch_size": 8,
}
SIZES = [
    _COUNTS | _NARROW | {_KEY_HEADS: 2},
    _COUNTS | _NARROW | {_KEY_HEADS: 4},
    _COUNTS | {_WIDTHS: 256, _HEADS: 2, _KEY_HEADS: 2},
    _COUNTS | {_WIDTHS: 128, _HEADS: 2, _KEY_HEADS: 2},
    _COUNTS,
    {r"vocab_size": VOCABULARY},
]
# What some default configs leave out.
_UNSET = {"sliding_window": WINDOW, "n_routed_experts": 4, "n_shared_experts": 1}
_UNSET |= {"num_experts_per_tok": 2, "clip_qkv": 8.0, "vocabulary_map": {"<image>": 150}}
_UNSET |= {"prediction_length": 4}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
# Settings that depend on others in ways that no pattern above follows.
_FITTING = {
    "mamba2": {"num_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "rwkv": {"attention_hidden_size": 64},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [2], "mamba_headdim": 16, "num_query_groups": 4},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]},
    "hrm_text": {"num_layers_per_stack": None},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 1},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "glm5_next_text": {"index_kpool": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "hunyuan_vl_text": {"rope_parameters": _THREE_AXES},
    "florence_vision": {"depths": [1] * 4, "embed_dim": [16, 32, 64, 128]},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 64}
    | {"projector_output_dim": 64, "vision_output_dim": 64},
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "pix2struct_vision_model": {"patch_embed_hidden_size": 192},
    "kosmos_2_5_vision_model": {"patch_embed_hidden_size": 192},
    "aria": {"projector_patch_to_query_dict": {4: 2}},
    "voxtral_encoder": {"intermediate_size": 256},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 120},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 120},
}
_ENCODERS = {"encoder-decoder": "bert", "vision-encoder-decoder": "vit"}
_ENCODERS |= {"speech-encoder-decoder": "wav2vec2"}
_DEPTH = re.compile(
    r"(.*_)?(num|n)_(hidden_|decoder_|encoder_|sparse_[a-z]*_|global_)?layers?|(.*_)?(en|de)coder_layers|depth"
)
_FACTOR = re.compile(r".*(multiplier|_scale|scaling|scaling_factor|softcapping|theta)")


def _layers_to_keep(lists):
    """The first layer of each kind, and at least two."""
    kinds = [repr(each) for each in zip(*lists, strict=True)]
    named = {each.index(kind) for each in lists for kind in each if isinstance(kind, str)}
    return sorted({*sorted({kinds.index(kind) for kind in kinds})[:4], *named, 0, 1})


def _shrunk(settings, sizes):
    depth = next((v for k, v in settings.items() if _DEPTH.fullmatch(k) and type(v) is int), 0)
    depth = depth or len(settings.get("layers_block_type") or ())
    lists = [k for k, v in settings.items() if isinstance(v, list) and len(v) == depth > 2]
    kept = _layers_to_keep([settings[name] for name in lists])
    if "vision_feature_layer" in settings:
        given = settings["vision_feature_layer"]
        settings = settings | {"vision_feature_layer": [-1] if isinstance(given, list) else -1}
    less = {}
    for name, value in settings.items():
        most = next((most for each, most in sizes.items() if re.fullmatch(each, name)), None)
        if name == "per_layer_config" and value:
            layers = {int(index): _shrunk(each, sizes) for index, each in value.items()}
            value = {new: layers[old] for new, old in enumerate(kept) if old in layers}
        elif isinstance(value, dict):
            value = _shrunk(value, sizes) if all(type(key) is str for key in value) else value
        elif name == "mrope_section" and "head_dim" in str(sizes):
            value = [2, 2, 4]
        elif name == "image_grid_pinpoints" and "image_size" in sizes:
            value = [[16, 16], [16, 32]]
        elif name == "window_size" and "fullatt_block_indexes" in settings:
            value = 32  # In pixels.
        elif name == "fullatt_block_indexes":
            value = [1]
        elif name in lists:
            value = [value[index] for index in kept]
        elif type(value) is int and _DEPTH.fullmatch(name):
            value = min(value, len(kept))
        elif type(value) is int and most is not None:
            value = min(value, most)
        elif type(value) is int and re.search("token_(id|index)$", name) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 23
        elif type(value) is float and _FACTOR.fullmatch(name):
            value *= 1.25
        elif value is None:
            value = most if name in ("head_dim", "num_key_value_heads") else _UNSET.get(name)
            value = (
                149 if name in ("image_token_id", "image_token_index", "audio_token_id") else value
            )
        less[name] = value
    return less | copy.deepcopy(_FITTING.get(less.get("model_type"), {}))


def _with_switch(config):
    """LongRoPE for a model that has a place for its switch."""
    if "original_max_position_embeddings" in vars(config):
        half = config.hidden_size // config.num_attention_heads // 2
        factors = {"short_factor": [1.0] * half, "long_factor": [8.0] * half}
        config.rope_parameters |= {"rope_type": "longrope", **factors}
        config.rope_parameters["original_max_position_embeddings"] = SWITCH
    return config


def _default(kind):
    """A class that joins any two models has no default of its own."""
    if encoder := _ENCODERS.get(kind.config_class.model_type):
        parts = map(transformers.AutoConfig.for_model, (encoder, "gpt2"))
        return kind.config_class.from_encoder_decoder_configs(*parts).to_dict()
    settings = kind.config_class().to_dict()
    for name in ("vision_config", "audio_config"):
        part = kind.config_class.sub_configs.get(name, transformers.AutoConfig)
        if settings.get(name) is None and part is not transformers.AutoConfig:
            settings[name] = part().to_dict()
    return settings


def _make_causal(settings):
    settings |= {"is_decoder": True} if "is_decoder" in settings else {}
    for name, part in settings.items():
        if isinstance(part, dict) and "qformer" not in str(name):
            _make_causal(part)


def small(kind, sizes):
    settings = _shrunk(_default(kind), sizes)
    if not (settings.get("is_encoder_decoder") and "CausalLM" not in kind.__name__):
        _make_causal(settings)
    config = _with_switch(kind.config_class.from_dict(settings))
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > _MOST_WEIGHTS:
            raise MemoryError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = randomised(kind(config).float()).eval()
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.mul_(1.1)
    for name in model.state_dict().keys() & dict(model.named_buffers()):
        if (buffer := model.get_buffer(name)).is_floating_point():
            buffer.add_(torch.rand_like(buffer), alpha=0.1)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    if config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 1
    return model
