"""Opens a model of any kind: a hub name, a Hugging Face folder, a checkpoint or an .sbs file."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch

from fxlathe.checkpoints import sentence_models
from fxlathe.checkpoints.files import is_sbs, kind_of, read_json
from fxlathe.checkpoints.gemma_cpp.building import to_hf
from fxlathe.checkpoints.hf_folder import config_file, dense_config, safetensors_of, weights_in
from fxlathe.checkpoints.hugging_face import import_transformers, is_one, one_line_errors
from fxlathe.checkpoints.loading import load
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.tokenizers import PROCESSOR_FILES, TOKENIZER_SIGNS, tokenizer_at
from fxlathe.kernels.torch_private import children_of

_MODEL_FILES = ("*config*.json", "modules.json", "model*.safetensors*", "*/model.safetensors")


def load_model(source: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """The model, in eval mode. The dtype "auto" keeps the stored one."""
    path = Path(source)
    if is_checkpoint(path) or is_sbs(path):
        sizes = path.parent / f"{path.stem}.json"  # For an .sbs file that records none.
        model = load(path) if path.is_dir() else to_hf(path, sizes if sizes.exists() else None)
        return model.to(dtype) if isinstance(dtype, torch.dtype) else model
    place, transformers = locate(source), import_transformers()
    with one_line_errors(f"cannot load the model {source!r}"):
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        model_class = next(filter(None, named), transformers.AutoModel)
    return _load_checked(model_class, place, config, dtype)


def load_dense(source: str) -> tuple[Any, Path]:
    """A model to compress, in its stored type, and the local folder of its files."""
    place = locate(source)
    if not (path := Path(place)).is_dir():
        from huggingface_hub import snapshot_download

        with one_line_errors(f"cannot load the model {source!r}"):
            patterns = [*_MODEL_FILES, *TOKENIZER_SIGNS, *PROCESSOR_FILES]
            path = Path(snapshot_download(source, allow_patterns=patterns))
        with contextlib.suppress(OSError):  # Saving says why there is none.
            load_tokenizer(source)  # It fetches whichever other files it has.
    config = dense_config(path)
    if (weights := safetensors_of(path, config)) and weights.exists():
        weights_in(path, config)  # Names a damaged or quantised file.
    if not (path / "modules.json").exists():
        return load_model(place, "auto"), path
    library = sentence_models.import_library()
    with one_line_errors(f"cannot load the model {source!r}"):
        model = library.SentenceTransformer(place, device="cpu").eval()
    # The library does not say which tensors were missing or left over.
    inner: Any = getattr(model[0], "auto_model", None)
    if is_one(inner):
        _load_checked(type(inner), place, inner.config, "auto")
    return model, path


def _load_checked(model_class: Any, place: str, config: Any, dtype: torch.dtype | str) -> Any:
    """What `from_pretrained` gives, if the files' tensors are the model's."""
    with one_line_errors(f"cannot load the model {place!r}"):
        adapter = import_transformers().utils.find_adapter_config_file(place)
        base = place
        if adapter and not Path(place).is_dir():
            base = read_json(Path(adapter))["base_model_name_or_path"]
        # Once it has found an adapter, it reports on that alone. So it must not find one yet.
        elsewhere = {"subfolder": "no-adapter"} if adapter else None
        model, loading = model_class.from_pretrained(
            base, config=config, dtype=dtype, output_loading_info=True, adapter_kwargs=elsewhere
        )
    _check_tensors(model, base, loading)
    if adapter:
        with one_line_errors(f"cannot load the adapter of {place!r}"):
            loading = model.load_adapter(place).to_dict()
        _check_tensors(model, f"the adapter of {place}", loading)
    return model.eval()


def _check_tensors(model: Any, source: str, loading: dict[str, Any]) -> None:
    """transformers has already left out those that it knows to be harmless."""
    # They would be random. Encoders are often saved without the pooler, which few outputs use.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise ValueError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}.")
    unused = sorted(loading["unexpected_keys"])
    if inside := [name for name in unused if _is_of_a_layer(model, name)]:
        raise ValueError(
            f"{source} has {len(inside)} tensors in its layers that a {type(model).__name__} with "
            f"this config would not use, such as {inside[0]}. Either the weights are quantised, "
            "so start from f32, bf16 or f16 ones, or config.json does not describe them."
        )
    if unused:
        print(
            f"A {type(model).__name__} does not use {len(unused)} of the tensors of {source}, "
            f"such as {unused[0]}.",
            file=sys.stderr,
        )


def _is_of_a_layer(model: Any, name: str) -> bool:
    """Whether an unused tensor changes what the model computes, as another task's head does not.

    That is anything beside a layer's weights, such as a scale, and any weight in a stack of layers.
    """
    for module in (model, model.base_model):
        in_stack = False
        for part in name.removeprefix(f"{model.base_model_prefix}.").split(".")[:-1]:
            if (child := children_of(module).get(part)) is None:
                break
            module, in_stack = child, in_stack or isinstance(child, torch.nn.ModuleList)
        is_leaf = not list(module.children()) and list(module.parameters())
        if is_leaf or (in_stack and name.endswith(".weight")):
            return True
    return False


def file_of(source: str, name: str) -> Path | None:
    """A file of the model's folder, or of its repository on the hub, if there is one."""
    if is_sbs(Path(source)):
        return None
    try:
        found = import_transformers().utils.cached_file(locate(source), name)
    except OSError:  # Loading says so if all of the model is out of reach.
        return None
    return None if found is None else Path(found)


def model_type_of(source: str) -> str | None:
    config = file_of(source, "config.json")
    return None if config is None else read_json(config).get("model_type")


def load_tokenizer(source: str) -> Any:
    """The tokenizer that goes with `load_model(source)`."""
    place = source if is_sbs(path := Path(source)) and path.exists() else locate(source)
    import_transformers()  # Its own error says what to install.
    with one_line_errors(f"cannot load a tokenizer from {source!r}"):
        if (tokenizer := tokenizer_at(place)) is not None:
            return tokenizer
        if is_sbs(path):
            raise ValueError("it holds none. Put tokenizer.spm, .model or .json beside it.")
        raise ValueError("it has no tokenizer files. Copy the model's into it.")


def locate(source: str) -> str:
    """`source`, or the folder of its cached files if it is a hub name and the hub is out of reach.

    Left to itself, the hub's client tries each file six times, and logs every try.
    """
    if (path := Path(source)).is_dir():
        config_file(path)  # Raises if it has none.
        return source
    if path.is_file():
        kind = kind_of(path) or "a file"
        raise ValueError(f"{source!r} is {kind}. Give the model's folder, or its hub name.")
    if (is_file := path.suffix in (".sbs", ".gguf")) or source.startswith(("/", ".")):
        raise FileNotFoundError(f"there is no {'file' if is_file else 'folder'} {source!r}.")
    import_transformers()
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        get_hf_file_metadata(hf_hub_url(source, "config.json"))
    except (errors.HfHubHTTPError, errors.HFValidationError):
        pass  # The hub answered, or this is no name. Loading says what is wrong.
    except Exception as error:  # Which ones depends on the client's HTTP library.
        cached = try_to_load_from_cache(source, "config.json")
        if isinstance(cached, str):
            return str(Path(cached).parent)
        offline = isinstance(error, errors.OfflineModeIsEnabled)
        cause = "HF_HUB_OFFLINE is set" if offline else str(error) or type(error).__name__
        raise ConnectionError(
            f"{source!r} is neither a folder nor in the local cache, and the Hugging Face hub "
            f"cannot be reached ({cause}). Connect to it, or give the model's folder."
        ) from error
    return source
