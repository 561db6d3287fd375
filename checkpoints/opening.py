"""Opens a model of any kind, by its path or its name on the hub."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from fxlathe.checkpoints import hub, sentence_models
from fxlathe.checkpoints.files import is_sbs, kind_of, read_json
from fxlathe.checkpoints.filling import check_loaded, lazy_tensors
from fxlathe.checkpoints.gemma_cpp.building import to_hf
from fxlathe.checkpoints.hf_folder import config_file, dense_config, safetensors_of, weights_in
from fxlathe.checkpoints.hugging_face import import_transformers, is_one, one_line_errors
from fxlathe.checkpoints.loading import load
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.quantised.gguf_header import is_gguf
from fxlathe.checkpoints.quantised.importing import import_model, is_foreign
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.checkpoints.tokenizers import tokenizer_at
from fxlathe.compression.lazy import read_all


def find(
    source: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True
) -> Path:
    """The path, or for a name on the hub, that of its files."""
    path = Path(source)
    if isinstance(source, str) and not path.exists() and hub.is_hub_name(source):
        return hub.download(source, revision, weights=weights)
    if revision is not None:
        raise ValueError(f"{source} is not a name on the hub, so it has no revision.")
    if not path.exists():
        kind = "file" if path.suffix in (".sbs", ".gguf") else "folder"
        raise FileNotFoundError(f"there is no {kind} {str(source)!r}.")
    return path


@functools.cache
def locate(source: str) -> Path:
    """`find`, for a command: all its files come from one commit, and the hub is asked once."""
    if (path := find(source)).is_file() and not (is_sbs(path) or is_gguf(path)):
        kind = kind_of(path) or "a file"
        raise ValueError(f"{source!r} is {kind}. Give the model's folder, or its hub name.")
    if path.is_dir() and not is_checkpoint(path):
        config_file(path)  # Raises if it has none.
    return path


def load_model(source: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """The model, in eval mode. The dtype "auto" keeps the stored one."""
    if is_checkpoint(path := locate(source)):
        model = load(path)
    elif is_sbs(path):
        sizes = path.parent / f"{path.stem}.json"  # For an .sbs file that records none.
        model = to_hf(path, sizes if sizes.exists() else None)
    elif is_foreign(path):
        read_all(model := import_model(path))
    else:
        model_class, config = _class_and_config(source)
        return _load_checked(model_class, path, config, dtype)
    return model.to(dtype) if isinstance(dtype, torch.dtype) else model


def _class_and_config(source: str) -> tuple[Any, Any]:
    transformers = import_transformers()
    with one_line_errors(f"cannot load the model {source!r}"):
        config = transformers.AutoConfig.from_pretrained(locate(source), trust_remote_code=False)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        return next(filter(None, named), transformers.AutoModel), config


def load_to_compress(source: str, *, keep: bool, lazily: bool = False) -> Any:
    """In its stored type. Another quantiser's weights are packed as they are, if `keep`.

    With `lazily`, the matrices of a model of transformers stay in their safetensors files.
    """
    if is_foreign(path := locate(source)):
        return import_model(path, keep=keep)
    if path.is_file():
        raise ValueError(
            f"{source!r} is {kind_of(path)}. Give the model's folder, or its hub name."
        )
    config, stored = dense_config(path), None
    if (weights := safetensors_of(path, config)) and weights.exists():
        stored = weights_in(path, config)  # Names a damaged or quantised file.
    if not (path / "modules.json").exists():
        return _load_lazily(source, stored) if lazily and stored else load_model(source, "auto")
    model = sentence_models.opened(path)
    # The library does not say which tensors were missing or left over.
    inner: Any = getattr(model[0], "auto_model", None)
    if is_one(inner):
        _load_checked(type(inner), path, inner.config, "auto")
    return model


def _load_lazily(source: str, stored: dict[str, StoredTensor]) -> Any:
    """What `load_model(source, "auto")` gives."""
    transformers, path = import_transformers(), locate(source)
    model_class, config = _class_and_config(source)
    if model_class is transformers.AutoModel or getattr(config, "extra_files", None):
        return load_model(source, "auto")  # Only with a path does transformers find these.
    with one_line_errors(f"cannot load the model {str(path)!r}"):
        model, loading = model_class.from_pretrained(
            None, config=config, state_dict=lazy_tensors(stored), output_loading_info=True
        )
        model.name_or_path = model.config.name_or_path = str(path)
        if model.can_generate():
            read = functools.partial(transformers.GenerationConfig.from_pretrained, path)
            try:
                model.generation_config = read()
            except OSError:  # Older models have their settings in config.json.
                model.generation_config = read("config.json", _from_model_config=True)
    check_loaded(model, str(path), loading)
    read_all(model, parameters=False)
    return model.eval()


def _load_checked(model_class: Any, path: Path, config: Any, dtype: torch.dtype | str) -> Any:
    """What `from_pretrained` gives, if the files' tensors are the model's."""
    place = base = str(path)
    with one_line_errors(f"cannot load the model {place!r}"):
        adapter = import_transformers().utils.find_adapter_config_file(place)
        if adapter and not any((*path.glob("model*.safetensors"), *path.glob("pytorch_model*"))):
            base = read_json(Path(adapter))["base_model_name_or_path"]
        # Once it has found an adapter, it reports on that alone. So it must not find one yet.
        elsewhere = {"subfolder": "no-adapter"} if adapter else None
        model, loading = model_class.from_pretrained(
            base, config=config, dtype=dtype, output_loading_info=True, adapter_kwargs=elsewhere
        )
    check_loaded(model, base, loading)
    if adapter:
        with one_line_errors(f"cannot load the adapter of {place!r}"):
            loading = model.load_adapter(place).to_dict()
        check_loaded(model, f"the adapter of {place}", loading)
    return model.eval()


def file_of(source: str, name: str) -> Path | None:
    """A file of the model's folder, if there is one."""
    return path if (path := locate(source) / name).is_file() else None


def model_type_of(source: str) -> str | None:
    config = file_of(source, "config.json")
    return None if config is None else read_json(config).get("model_type")


def load_tokenizer(source: str) -> Any:
    """The tokenizer that goes with `load_model(source)`."""
    return tokenizer_in(locate(source))


def tokenizer_in(path: Path) -> Any:
    import_transformers()  # Its own error says what to install.
    with one_line_errors(f"cannot load a tokenizer from {str(path)!r}"):
        if (tokenizer := tokenizer_at(path)) is not None:
            return tokenizer
        if is_sbs(path):
            raise ValueError("it holds none. Put tokenizer.spm, .model or .json beside it.")
        if path.is_file():
            raise ValueError("it holds none. Convert the model again, with its tokenizer.")
        raise ValueError("it has no tokenizer files. Copy the model's into it.")
