"""Builds the model of a GGUF file: undoes what llama.cpp's converter did to names and tensors."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints import hugging_face
from fxlathe.checkpoints.files import errors_as
from fxlathe.checkpoints.quantised.gguf_configs import ARCHITECTURES, config_of
from fxlathe.checkpoints.quantised.gguf_file import GgufFile
from fxlathe.checkpoints.quantised.gguf_text import generation_settings
from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.compression.lazy import LazyWeight
from fxlathe.formats.grids import Grid

# Where the library's table of names has nothing, by the end of transformers' name.
_NAMES = {
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
# Tensors that some converters join, and others do not.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def build(path: Path) -> Any:
    """In float32, with lazy matrices."""
    transformers, file = hugging_face.import_transformers(), GgufFile(path)
    with errors_as(f"cannot read {path}"):
        try:
            model = _skeleton(config_of(file), path)
            _assign(model, file)
        except ValueError as error:
            raise ValueError(f"{error}. Start from the model's safetensors") from None
    if settings := generation_settings(file.metadata):
        own = model.generation_config.to_diff_dict()
        model.generation_config = transformers.GenerationConfig(**own | settings)
    return model


def _skeleton(settings: dict[str, Any], path: Path) -> Any:
    transformers = hugging_face.import_transformers()
    with hugging_face.one_line_errors(f"cannot build the model of {path}"):
        config = transformers.AutoConfig.for_model(**settings, dtype=torch.float32)
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.name_or_path = path
        return hugging_face.compute_buffers(hugging_face.skeleton_for(config))


def _assign(model: Any, file: GgufFile) -> None:
    gguf, name, config = library("gguf"), file.metadata["general.architecture"], model.config
    [known] = (key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors, made = _split_and_joined(file.tensors, model), dict[int, Tensor]()
    for own, empty in model.state_dict(keep_vars=True).items():
        path, _, local = own.rpartition(".")
        if id(empty) not in made:
            special = _NAMES.get(".".join(own.split(".")[-2:]))
            stored = names.get_name(own, try_suffixes=(".weight", ".bias"))
            stored = f"blk.{own.split('.')[2]}.{special}" if special else stored
            stored = stored if stored in tensors else f"{stored}.weight"
            if stored not in tensors:
                raise ValueError(f"it has no tensor for {own}")
            values = _restored(stored, tensors.pop(stored), config, ARCHITECTURES[name])
            if getattr(model.get_submodule(path), "is_transposed", False) and empty.dim() == 3:
                values = values.mT
            if [n for n in values.shape if n > 1] != [n for n in empty.shape if n > 1]:
                shapes = tuple(values.shape), tuple(empty.shape)
                raise ValueError("{} is {}, where its settings give {}".format(stored, *shapes))
            values = values if values.shape == empty.shape else values.reshape(empty.shape)
            made[id(empty)] = nn.Parameter(values) if isinstance(empty, nn.Parameter) else values
        setattr(model.get_submodule(path), local, made[id(empty)])
    # The layers after the last only guess further tokens.
    layers = {stored: re.match(r"blk\.(\d+)", stored) for stored in tensors}
    unused = [n for n, at in layers.items() if not at or int(at[1]) < config.num_hidden_layers]
    if getattr(config, "num_kv_shared_layers", 0):  # Those layers' own keys are never computed.
        unused = [stored for stored in unused if not re.search(r"attn_(k|v|k_norm)\.", stored)]
    if unused:
        raise ValueError(f"a {type(model).__name__} has no use for its tensor {unused[0]}")


def _split_and_joined(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """As transformers has them."""
    tensors, config = dict(tensors), model.config
    interleaves = any(not getattr(each, "is_concatenated", True) for each in model.modules())
    for name in list(tensors):
        *layer, kind, role = ["", *name.split(".")]
        named = f"{'.'.join(layer[1:])}.{{}}.{role}".format
        if kind == "ffn_gate_exps" and named("ffn_up_exps") in tensors:
            pair = [tensors.pop(name), tensors.pop(named("ffn_up_exps"))]
            if pair[0].shape != pair[1].shape:
                raise ValueError(f"{name} is not of the shape of {named('ffn_up_exps')}")
            both = torch.stack(pair, 2 if interleaves else 1)
            tensors[named("ffn_gate_up_exps")] = both.view(len(both), -1, *both.shape[3:])
        elif kind in _JOINED:
            whole, heads = tensors.pop(name), config.linear_num_value_heads
            last = heads if kind == "ssm_beta_alpha" else heads * config.linear_value_head_dim
            tensors |= zip(map(named, _JOINED[kind]), (whole[:-last], whole[-last:]), strict=True)
    return tensors


def _restored(name: str, values: Tensor, config: Any, architecture: Any) -> Tensor:
    kind = name.split(".")[2 if name.startswith("blk.") else 0]
    if architecture.pairs_rotary and kind in ("attn_q", "attn_k"):
        if len(values) % config.head_dim:
            raise ValueError(f"{name} is not made of heads of {config.head_dim}")
        return values[torch.arange(len(values)).view(-1, config.head_dim // 2, 2).mT.flatten()]
    if architecture.norms_plus_one and kind.endswith("norm") and kind != "ssm_norm":
        return values - 1
    if hasattr(config, "linear_num_value_heads"):
        return _with_grouped_heads(kind, values.neg().log() if kind == "ssm_a" else values, config)
    return values


def _with_grouped_heads(kind: str, values: Tensor, config: Any) -> Tensor:
    """The file has the first value head of each key head, then the second of each, and so on."""
    heads = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads).T
    width = config.linear_value_head_dim
    channels = (heads.reshape(-1, 1) * width + torch.arange(width)).flatten()
    if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return values[heads.flatten()]
    if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        before = len(values) - len(channels)
        return values[torch.cat([torch.arange(before), before + channels])]
    if kind != "ssm_out":
        return values
    assert isinstance(values, LazyWeight)
    [stored] = values.sources.values()

    def read(start: int, stop: int) -> Tensor | Grid:
        rows = stored.read(start, stop)
        if not isinstance(rows, Grid) or width % rows.group:
            return (rows.values() if isinstance(rows, Grid) else rows)[:, channels]
        groups = channels[:: rows.group] // rows.group
        zeros = None if rows.zeros is None else rows.zeros[:, groups]
        return rows._replace(
            codes=rows.codes[:, channels], scales=rows.scales[:, groups], zeros=zeros
        )

    return LazyWeight.of(dataclasses.replace(stored, read=read), torch.float32)
