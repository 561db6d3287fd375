"""Reads a Hugging Face model's folder one tensor at a time, without transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from fxlathe.checkpoints.files import kind_of, open_safetensors, read_json
from fxlathe.checkpoints.manifest import MANIFEST

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
_QUANTISED = "is quantised already. Start from the model's f32, bf16 or f16 weights."
_WINDOW_VALUES = 1 << 24


class HfFolder:
    """The config and the tensors of a folder of single or sharded safetensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config: dict[str, Any] = dense_config(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in _weight_files(path, self.config):
            opened = open_safetensors(file)
            for name in opened.keys():  # noqa: SIM118 - it is no dict
                described = opened.get_slice(name)
                kind, shape = described.get_dtype(), tuple(described.get_shape())
                is_weight = name.endswith(("weight", "weight_packed")) and len(shape) > 1
                if is_weight and kind not in ("F64", "F32", "BF16", "F16"):
                    raise ValueError(f"{name} is stored as {kind}, so {path} {_QUANTISED}")
                self._files[name], self.shapes[name] = file, shape

    def tensor(self, name: str) -> Tensor:
        """The tensor, on a mapping of its own whose pages are released with it."""
        tensor: Tensor = open_safetensors(self._files[name]).get_tensor(name)
        return tensor

    def pieces(self, name: str, start: int, stop: int) -> Iterator[Tensor]:
        """A range of the flattened tensor, with only a little of it in memory at a time."""
        for first in range(start, stop, _WINDOW_VALUES):
            yield self.tensor(name).flatten()[first : min(first + _WINDOW_VALUES, stop)]


def dense_config(path: Path) -> dict[str, Any]:
    """The config.json of a folder whose weights are the whole model, and are not quantised."""
    if (path / MANIFEST).exists():
        raise ValueError(f"{path} is an fxlathe checkpoint, so it {_QUANTISED}")
    if (path / ADAPTER).exists():
        raise ValueError(
            f"{path} has an adapter ({ADAPTER}), which the output cannot hold. Merge it with "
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
