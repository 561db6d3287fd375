"""Compares `fxlathe.generate` with `model.generate` on a small model of any transformers class."""

import contextlib
import itertools
import re
import warnings
from unittest import mock

import torch
import transformers

import fxlathe
from fxlathe.generation import loop
from support.zoo.architectures import VOCABULARY, randomised
from support.zoo.checks import error

WINDOW, SWITCH, NEW_TOKENS, FLOAT_ERROR = 4, 12, 6, 1e-4
_MOST_WEIGHTS = 200e6

# Patterns of settings, and the most that each may be. Later sets are tried if a model fails.
_COUNTS = {
    r"(.*_)?vocab_size(_per_layer_input)?|n_words|ngram_vocab_size_base": VOCABULARY,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|d_inner|dff|n_inner": 128,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|index_topk": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(sliding|attention)_window(_size)?|attention_chunk_size|window_size": WINDOW,
    r"original_max_position_embeddings": SWITCH,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"(mamba_)?(chunk_size|d_state|state_size)": 8,
}
_HEADS = r"(.*_)?(attention|query)_heads|(num|n)_heads?"
_KEY_HEADS = r"(.*_)?(key_value|kv)_heads"
_WIDTHS = r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|lru_width|hidden_dim"
_WIDTHS += r"|text_hidden_size|audio_hidden_size|condition_dim"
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
_SIZES = [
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
# Settings that depend on others in ways that no pattern above follows.
_FITTING = {
    "mamba2": {"num_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
}
_DEPTH = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth")
_FACTOR = re.compile(r".*(multiplier|_scale|scaling|scaling_factor|softcapping|theta)")


def generating_classes():
    """The name of every class in transformers that has `generate`."""
    names = []
    for name, module in transformers._class_to_module.items():
        if ".modeling_" in module and ".auto." not in module and "PreTrained" not in name:
            with contextlib.suppress(ImportError):  # It needs another library.
                kind = getattr(transformers, name)
                if hasattr(kind, "config_class") and hasattr(kind, "generate"):
                    names.append(name)
    return sorted(names)


def _layers_to_keep(lists):
    """The first layer of each kind, and at least two."""
    kinds = [repr(each) for each in zip(*lists, strict=True)]
    return sorted({*sorted({kinds.index(kind) for kind in kinds})[:4], 0, 1})


def _shrunk(settings, sizes):
    depth = next((v for k, v in settings.items() if _DEPTH.fullmatch(k) and type(v) is int), 0)
    lists = [k for k, v in settings.items() if isinstance(v, list) and len(v) == depth > 2]
    kept = _layers_to_keep([settings[name] for name in lists])
    if "vision_feature_layer" in settings:
        given = settings["vision_feature_layer"]
        settings = settings | {"vision_feature_layer": [-1] if isinstance(given, list) else -1}
    small = {}
    for name, value in settings.items():
        most = next((most for each, most in sizes.items() if re.fullmatch(each, name)), None)
        if name == "per_layer_config" and value:
            layers = {int(index): _shrunk(each, sizes) for index, each in value.items()}
            value = {new: layers[old] for new, old in enumerate(kept) if old in layers}
        elif isinstance(value, dict):
            value = _shrunk(value, sizes) if all(type(key) is str for key in value) else value
        elif name == "mrope_section" and "head_dim" in str(sizes):
            value = [2, 2, 4]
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
        small[name] = value
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def _with_switch(config):
    """LongRoPE for a model that has a place for its switch."""
    if "original_max_position_embeddings" in vars(config):
        half = config.hidden_size // config.num_attention_heads // 2
        factors = {"short_factor": [1.0] * half, "long_factor": [8.0] * half}
        config.rope_parameters |= {"rope_type": "longrope", **factors}
        config.rope_parameters["original_max_position_embeddings"] = SWITCH
    return config


def _small(kind, sizes):
    settings = _shrunk(kind.config_class().to_dict(), sizes)
    for part in (settings, settings.get("text_config") or {}):
        part |= _FITTING.get(part.get("model_type"), {})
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
    return model


def _text(batch, length):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(length))


def _answers(model, prompts):
    """`model.generate`'s answer to each of the prompts that it takes."""
    for inputs in prompts:
        with contextlib.suppress(Exception):
            tokens, steps = _run(model.generate, inputs)
            if not any(step.isnan().any() for step in steps):
                yield inputs, (tokens, steps)


def _run(generate, inputs, **options):
    steps = []

    def note(ids, logits):
        steps.append(logits.nan_to_num(nan=torch.nan, neginf=0).clamp(min=-1e4))
        return logits

    torch.manual_seed(0)  # Some models draw numbers even in eval mode.
    return generate(**inputs, max_new_tokens=NEW_TOKENS, logits_processor=[note], **options), steps


def _prompts():
    """Each passes every window. The first two cross the switch, and the last starts beyond it."""
    ids, mask = _text(2, 9), (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    yield {"input_ids": ids * mask, "attention_mask": mask}
    for length in (1, 8, SWITCH + 5):
        yield {"input_ids": _text(1, SWITCH + 5)[:, :length]}


def _pictures(model):
    """Prompts with pixels in the usual forms, of which one may suit the model."""
    token = getattr(model.config, "image_token_id", None)
    shapes = [(1, 3, 16, 16), (1, 1, 3, 16, 16)] if isinstance(token, int) else []
    for shape, count in itertools.product(shapes, (1, 4, 5)):
        ids = _text(1, 9).index_fill(1, torch.arange(1, 1 + count), token)
        yield {"input_ids": ids, "pixel_values": torch.randn(shape)}
    if model.main_input_name == "pixel_values":
        yield {"input_ids": _text(1, 9), "pixel_values": torch.randn(1, 3, 16, 16)}


def _build(kind):
    """The model, and its own answer to each prompt."""
    failures = []
    for sizes in _SIZES:
        try:
            model = _small(kind, sizes)
            if model.config.is_encoder_decoder:
                return model, []
            pictures = itertools.islice(_answers(model, _pictures(model)), 1)
            if answers := [*_answers(model, _prompts()), *pictures]:
                return model, answers
            _run(model.generate, next(_prompts()))
            raise FloatingPointError("its logits are NaN")
        except Exception as failure:
            failures.append(f"{type(failure).__name__}: {failure}"[:200])
    raise NotImplementedError(failures[0])


@torch.no_grad()
def compare(name):
    """Says which `route` the class takes and why. Raises if it gives another answer."""
    try:
        model, answers = _build(getattr(transformers, name))
    except NotImplementedError as failure:
        return {"route": "not built", "reason": str(failure)}
    cache, reasons = fxlathe.KVCache(), []

    def generate(**arguments):
        return fxlathe.generate(model, **arguments, kv_dtype="f32", cache=cache)

    for inputs, (tokens, steps) in answers or [(next(_prompts()), (None, None))]:
        with (
            mock.patch.object(loop, "CHUNK", 5),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            try:
                ours, our_steps = _run(generate, inputs)
            except ValueError as refusal:
                if "model.generate" not in str(refusal):
                    raise
                return {"route": "refused", "reason": str(refusal)}
        shape = tuple(inputs["input_ids"].shape)
        if steps:  # A model's own generate may drop the processor that notes them.
            assert (found := error(our_steps, steps)) <= FLOAT_ERROR, f"{found:.2g} off at {shape}"
        assert torch.equal(ours, tokens), f"the tokens differ at {shape}"
        texts = (str(each.message) for each in caught)
        reasons.append(next((t.partition("because ")[2] for t in texts if "plain loop" in t), ""))
    of_text = reasons[: len(reasons) - (picture := "pixel_values" in inputs)] or reasons
    route = "plain" if all(of_text) else "plan, then plain" if any(of_text) else "plan"
    return {"route": route, "reason": max(of_text), "picture": picture}
