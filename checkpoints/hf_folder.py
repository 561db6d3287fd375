"""Reads a Hugging Face model's folder, without transformers."""

from pathlib import Path
from typing import Any

from fxlathe.checkpoints.files import kind_of, read_json
from fxlathe.checkpoints.manifest import FLOAT_TYPES, MANIFEST
from fxlathe.checkpoints.safetensors_file import TYPE_NAMES, stored_tensors
from fxlathe.checkpoints.stored_tensor import StoredTensor

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_QUANTISED = "is quantised already. Start from the model's f32, bf16 or f16 weights."


def weights_in(path: Path, config: dict[str, Any]) -> dict[str, StoredTensor]:
    """The `WeightSource` of a folder of single or sharded safetensors, with its `dense_config`."""
    files = _weight_files(path, config)
    weights = {name: tensor for file in files for name, tensor in stored_tensors(file).items()}
    for name, tensor in weights.items():
        is_matrix = name.endswith(("weight", "weight_packed")) and len(tensor.shape) > 1
        if is_matrix and tensor.dtype not in FLOAT_TYPES.values():
            kind = TYPE_NAMES[tensor.dtype]
            raise ValueError(f"{name} is stored as {kind}, so {path} {_QUANTISED}")
    return weights


def dense_config(path: Path) -> dict[str, Any]:
    """The config.json of a folder whose weights are the whole model, and are not quantised."""
    if (path / MANIFEST).exists():
        raise ValueError(f"{path} is an fxlathe checkpoint, so it {_QUANTISED}")
    if (path / _ADAPTER).exists():
        raise ValueError(
            f"{path} has an adapter ({_ADAPTER}), which the output cannot hold. Merge it with "
            "PEFT's merge_and_unload, and save_pretrained the result in a new folder."
        )
    check_has_config(path)
    config = read_json(path / "config.json")
    if config.get("quantization_config") or config.get("quantization"):
        raise ValueError(f"the config of {path} says that it {_QUANTISED}")
    return config


def check_has_config(path: Path) -> None:
    if not (path / "config.json").is_file():
        raise ValueError(
            f"{path} has no config.json, so it is not a Hugging Face model.{_other(path)}"
        )


def safetensors_of(path: Path, config: dict[str, Any]) -> Path | None:
    """The file or the index that transformers would load, if it is one of safetensors."""
    if named := config.get("transformers_weights"):
        return path / str(named) if ".safetensors" in str(named) else None
    return next((path / name for name in (_SINGLE, _INDEX) if (path / name).exists()), None)


def _other(path: Path) -> str:
    others = sorted((*path.glob("*.gguf"), *path.glob("*.h5")))
    found = next((file for file in others if file.is_file()), None)
    return f" {found.name} is {kind_of(found) or 'for another library'}." if found else ""


def _weight_files(path: Path, config: dict[str, Any]) -> list[Path]:
    if (file := safetensors_of(path, config)) is None:
        raise ValueError(
            f"{path} has no {_SINGLE}, single or sharded.{_other(path)} "
            "The model's save_pretrained in transformers writes one."
        )
    if file.suffix != ".json":
        return [file]
    shards = read_json(file).get("weight_map")
    names: list[Any] = list(shards.values()) if isinstance(shards, dict) else [None]
    if not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{file} is corrupt: its weight_map must name files beside it.")
    return [path / name for name in dict.fromkeys(names)]
