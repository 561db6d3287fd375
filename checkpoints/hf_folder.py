"""Reads a Hugging Face model's folder, without transformers."""

from pathlib import Path
from typing import Any

from fxlathe.checkpoints.files import GGUF, kind_of, read_json
from fxlathe.checkpoints.manifest import FLOAT_TYPES, MANIFEST
from fxlathe.checkpoints.safetensors_file import TYPE_NAMES, StoredTensor, stored_tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OWN_CONFIGS = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_QUANTISED = "is quantised already. Start from the model's f32, bf16 or f16 weights."


def dense_config(path: Path) -> dict[str, Any]:
    """The config.json of a folder whose weights are the whole model, and are not quantised."""
    if (path / MANIFEST).exists():
        raise ValueError(f"{path} is an fxlathe checkpoint, so it {_QUANTISED}")
    if (path / "adapter_config.json").exists():
        raise ValueError(
            f"{path} has an adapter (adapter_config.json), which the output cannot hold. Merge it "
            "with PEFT's merge_and_unload, and save_pretrained the result in a new folder."
        )
    config = read_json(config_file(path))
    if quantisation_in(path, config):
        raise ValueError(f"the config of {path} says that it {_QUANTISED}")
    return config


def quantisation_in(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The settings of the quantiser that wrote the folder. Empty if none did."""
    for holder in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if found := holder.get(key):
                return found if isinstance(found, dict) else {"quant_method": found}
    for method, name in _OWN_CONFIGS.items():
        if (path / name).is_file():
            return {"quant_method": method} | read_json(path / name)
    return {}


def config_file(path: Path) -> Path:
    if (file := path / "config.json").is_file():
        return file
    raise ValueError(f"{path} has no {file.name}, so it is not a Hugging Face model.{_other(path)}")


def _other(path: Path) -> str:
    found = next(filter(Path.is_file, sorted((*path.glob("*.gguf"), *path.glob("*.h5")))), None)
    if found is None:
        return ""
    advice = " Give that file's path." if (kind := kind_of(found)) == GGUF else ""
    return f" {found.name} is {kind or 'for another library'}.{advice}"


def safetensors_of(path: Path, config: dict[str, Any]) -> Path | None:
    """The file or the index that transformers would load, if it is one of safetensors."""
    if named := config.get("transformers_weights"):
        return path / str(named) if ".safetensors" in str(named) else None
    return next((path / name for name in (_SINGLE, _INDEX) if (path / name).exists()), None)


def tensors_in(path: Path, config: dict[str, Any]) -> dict[str, StoredTensor]:
    """The tensors of a folder of single or sharded safetensors."""
    # AutoGPTQ names its file after its settings.
    lone = list(path.glob("*.safetensors")) if quantisation_in(path, config) else []
    if (file := safetensors_of(path, config) or (lone[0] if len(lone) == 1 else None)) is None:
        raise ValueError(
            f"{path} has no {_SINGLE}, single or sharded.{_other(path)} "
            "The model's save_pretrained in transformers writes one."
        )
    files = [path / name for name in _shards(file)] if file.suffix == ".json" else [file]
    return {name: tensor for file in files for name, tensor in stored_tensors(file).items()}


def weights_in(path: Path, config: dict[str, Any]) -> dict[str, StoredTensor]:
    """The same with its `dense_config`, if none is quantised."""
    weights = tensors_in(path, config)
    for name, tensor in weights.items():
        is_matrix = name.endswith(("weight", "weight_packed")) and len(tensor.shape) > 1
        if is_matrix and tensor.dtype not in FLOAT_TYPES.values():
            raise ValueError(f"{name} is {TYPE_NAMES[tensor.dtype]}, so {path} {_QUANTISED}")
    return weights


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    names: list[Any] = list(shards.values()) if isinstance(shards, dict) else [None]
    if not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{index} is corrupt: its weight_map must name files beside it.")
    return list(dict.fromkeys(names))
