"""The architectures of the zoo, as small models with random weights, biases and norms."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import transformers

from support.zoo import others

WIDTH, HIDDEN, HEADS, VOCABULARY = 64, 128, 4, 160

# A config takes those that it has.
_SIZES = {
    WIDTH: "hidden_size d_model embedding_size attention_hidden_size lru_width",
    HIDDEN: "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    HEADS: "num_attention_heads encoder_attention_heads decoder_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads",
    HEADS // 2: "num_key_value_heads",
    WIDTH // HEADS: "head_dim d_kv d_head",
    VOCABULARY: "vocab_size",
    48: "max_position_embeddings max_target_positions",
    1: "num_hidden_layers num_decoder_layers encoder_layers decoder_layers "
    "encoder_num_hidden_layers decoder_num_hidden_layers",
}
_SHARED = {name: size for size, names in _SIZES.items() for name in names.split()}
_SHARED |= {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
_SHARED |= {"image_size": 16, "patch_size": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    trait: str
    make: Callable[[], torch.nn.Module]
    inputs: Callable[[], dict[str, torch.Tensor]]

    def build(self):
        """The model and one call's inputs, the same each time."""
        torch.manual_seed(0)
        inputs = self.inputs()
        return randomised(self.make()).eval(), inputs


@torch.no_grad()
def randomised(model):
    """Stock initialisers leave biases 0, norms 1 and attention flat, which would hide faults.

    Every value fits a bfloat16, so the `bf16` format runs the packed kernels and loses nothing.
    """
    for parameter in model.parameters():
        if parameter.squeeze().dim() > 1:
            inputs = parameter[0].numel() if parameter.dim() > 3 else max(parameter.shape[1:])
            parameter.normal_(std=0.7 * inputs**-0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        parameter.copy_(parameter.bfloat16())
    return model


def _ids(length):
    return torch.randint(3, VOCABULARY, (2, length))


def prompts(length=9):
    """The second is padded on the left. By default both are longer than any sliding window here."""
    mask = (torch.arange(length) >= torch.tensor([[0], [length // 3]])).long()
    return {"input_ids": _ids(length) * mask, "attention_mask": mask}


def texts():
    return {name: tensor.flip(1) for name, tensor in prompts().items()}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def floats(**shapes):
    return lambda: {name: torch.randn(shape) for name, shape in shapes.items()}


def with_targets(sources):
    return lambda: sources() | {"decoder_input_ids": _ids(5)}


def _settings(kind, given):
    """Under the config's own names, which several common ones may share."""
    default = transformers.CONFIG_MAPPING[kind]()
    stored = {default.attribute_map.get(name, name): size for name, size in _SHARED.items()}
    settings = {name: size for name, size in stored.items() if name in vars(default)}
    return settings | _TOKENS | given


def _from_transformers(auto, kind, given):
    config = transformers.AutoConfig.for_model(kind, **_settings(kind, given))
    return getattr(transformers, f"AutoModel{auto}").from_config(config)


ZOO = {}


def _family(family, auto, inputs):
    def add(kind, trait, *, auto=auto, inputs=inputs, **settings):
        make = functools.partial(_from_transformers, auto, kind, settings)
        ZOO[kind] = Architecture(family, trait, make, inputs)

    return add


_TWO = {"num_hidden_layers": 2}
_ALTERNATING = _TWO | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

decoder = _family("Decoders", "ForCausalLM", prompts)
decoder("llama", "grouped queries, tied head", tie_word_embeddings=True)
decoder("qwen2", "biased q, k and v")
decoder("qwen3", "norms on q and k")
decoder("mistral", "sliding window", sliding_window=4)
decoder(
    "gemma2",
    "soft caps, sliding window",
    **_ALTERNATING,
    attn_logit_softcapping=1.0,
    query_pre_attn_scalar=16,
    attn_implementation="eager",
)
decoder("gemma3_text", "two RoPEs, sliding window", **_ALTERNATING, query_pre_attn_scalar=16)
decoder("phi", "parallel block, partial RoPE")
decoder("phi3", "fused q, k, v and gate")
decoder("gpt2", "`Conv1D` layers")
decoder("gpt_neox", "parallel block")
decoder("gptj", "parallel block, interleaved RoPE", rotary_dim=8)
decoder("opt", "learned positions", word_embed_proj_dim=32)
decoder("bloom", "ALiBi")
decoder("mpt", "ALiBi", max_seq_len=48)
decoder("falcon", "parallel block, one key head")
decoder("cohere", "parallel block")
decoder("bitnet", "a norm inside the FFN")

experts = _family("Mixtures of experts", "ForCausalLM", prompts)
experts("mixtral", "grouped matmul")
experts("qwen2_moe", "a shared expert")
experts("gpt_oss", "biased experts, attention sinks", **_ALTERNATING)
experts(
    "deepseek_v3",
    "latent attention",
    n_routed_experts=4,
    n_group=2,
    topk_group=1,
    first_k_dense_replace=0,
    q_lora_rank=32,
    kv_lora_rank=32,
    num_key_value_heads=HEADS,
    head_dim=8,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=16,
)
experts("llama4_text", "experts by `bmm`, chunked attention", attention_chunk_size=4)
experts("olmoe", "experts gathered for each token", experts_implementation="batched_mm")
experts("granitemoe", "a Python loop over experts", experts_implementation="eager")

recurrent = _family("Recurrent and state-space decoders", "ForCausalLM", prompts)
# A trace unrolls the scan, so its time grows with the prompt.
recurrent("mamba", "selective scan", inputs=lambda: prompts(3), state_size=8, time_step_rank=8)
recurrent("mamba2", "chunked scan", num_heads=8, n_groups=2, state_size=8, chunk_size=4)
recurrent("rwkv", "linear attention", **_TWO)
recurrent(
    "recurrent_gemma",
    "gated recurrence, local attention",
    **_TWO,
    block_types=["recurrent", "attention"],
    attention_window_size=16,
)
recurrent(
    "jamba",
    "Mamba, attention and experts",
    **_TWO,
    attn_layer_period=2,
    attn_layer_offset=1,
    mamba_d_state=8,
    mamba_dt_rank=8,
)
recurrent("lfm2", "short convolutions", **_TWO, layer_types=["conv", "full_attention"])

encoder = _family("Encoders", "", texts)
encoder("bert", "post-norm, with its masked-word head", auto="ForMaskedLM")
encoder("distilbert", "post-norm")
encoder("albert", "layers that share weights", **_TWO)
encoder("mpnet", "relative position bias")
encoder(
    "deberta-v2",
    "disentangled attention",
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=8,
)
encoder("modernbert", "local and global attention", **_TWO, local_attention=4)
encoder("xlnet", "projections by `einsum`")

translator = _family("Encoder-decoders", "ForSeq2SeqLM", with_targets(texts))
translator("t5", "relative position bias, gated FFN", feed_forward_proj="gated-gelu")
translator("bart", "learned positions", forced_eos_token_id=None)
translator(
    "marian", "sinusoidal positions", decoder_vocab_size=VOCABULARY, forced_eos_token_id=None
)
translator("switch_transformers", "a module for each expert", **_TWO, num_sparse_encoder_layers=1)

vision = _family("Vision", "", images)
vision("vit", "patches")
vision("dinov2", "layer scale, SwiGLU", use_swiglu_ffn=True)
vision(
    "swin",
    "shifted windows",
    patch_size=2,
    embed_dim=32,
    depths=[2, 1],
    num_heads=[2, 4],
    window_size=4,
)
vision("convnext", "convolutions and linears", num_stages=2, hidden_sizes=[32, 64], depths=[1, 1])
vision("siglip_vision_model", "`nn.MultiheadAttention` pooling")

speech = _family("Speech", "ForSpeechSeq2Seq", None)
speech(
    "whisper",
    "encoder-decoder on spectrograms",
    inputs=with_targets(floats(input_features=(2, 8, 20))),
    num_mel_bins=8,
    max_source_positions=10,
    begin_suppress_tokens=None,
)
speech(
    "moonshine",
    "encoder-decoder on waveforms",
    inputs=with_targets(floats(input_values=(2, 3000))),
)
speech(
    "wav2vec2",
    "convolutions, then CTC",
    auto="ForCTC",
    inputs=floats(input_values=(2, 120)),
    conv_dim=[32, 32],
    conv_stride=[5, 2],
    conv_kernel=[10, 3],
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=4,
)

OTHERS = "Not from transformers"
ZOO["timm_vit"] = Architecture(OTHERS, "timm's ViT", others.timm_vit, floats(x=(2, 3, 16, 16)))
ZOO["nn.Transformer"] = Architecture(
    OTHERS, "torch's fused layers", others.transformer, floats(src=(2, 9, 64), tgt=(2, 5, 64))
)
ZOO["plain_gpt"] = Architecture(
    OTHERS, "a GPT in plain PyTorch", lambda: others.Gpt(VOCABULARY), lambda: {"ids": _ids(9)}
)
