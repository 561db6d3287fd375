"""Saves and builds a SentenceTransformer, in that library's own layout but without its weights."""

import contextlib
import functools
import importlib
import importlib.util
import json
import operator
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

from fxlathe.checkpoints import hugging_face
from fxlathe.checkpoints.files import read_json
from fxlathe.checkpoints.manifest import is_checkpoint, read_manifest
from fxlathe.compression.modules import packed_weights

_LIBRARY = "sentence_transformers"
_CONFIG = "config_sentence_transformers.json"
_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")


def import_library() -> Any:
    if importlib.util.find_spec(_LIBRARY) is None:
        raise ImportError("this model is a SentenceTransformer: pip install sentence-transformers")
    return importlib.import_module(_LIBRARY)


def is_one(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get(_LIBRARY), "SentenceTransformer", ()))


def saved_itself(folder: Path) -> bool:
    """Whether the library's own `save` wrote it, around a checkpoint of the transformer alone."""
    if not (is_checkpoint(folder) and (settings := folder / _CONFIG).exists()):
        return False
    kind = read_json(settings).get("model_type", "SentenceTransformer")
    return (kind, read_manifest(folder).model["library"]) == ("SentenceTransformer", "transformers")


def opened(folder: Path) -> Any:
    library = import_library()
    with hugging_face.one_line_errors(f"cannot load the model {str(folder)!r}"):
        return library.SentenceTransformer(str(folder), device="cpu").eval()


def describe(model: Any, folder: Path) -> dict[str, Any]:
    described = {}

    def describe_inner(prefix: str, inner: nn.Module, where: str, **_: Any) -> None:
        described[Path(where)] = hugging_face.describe(inner, where) | {"prefix": prefix}

    # The library writes weights through these two methods, which instances can stand in for.
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            if hugging_face.is_one(module):
                config_only = functools.partial(describe_inner, f"{name}.", module)
                undo.enter_context(mock.patch.object(module, "save_pretrained", config_only))
            elif hasattr(module, "save_torch_weights"):
                unpacked = functools.partial(_save_unpacked, module)
                undo.enter_context(mock.patch.object(module, "save_torch_weights", unpacked))
        type(model).save(model, str(folder), create_model_card=False)
    own = all(type(module).__module__.startswith(f"{_LIBRARY}.") for module in (model, *model))
    stock = all(map(hugging_face.is_stock, hugging_face.outermost_models(model).values()))
    first = described.get(folder, {})
    return first | {
        "library": _LIBRARY if own and stock else None,
        "truncate_dim": model.truncate_dim,
    }


def _save_unpacked(module: nn.Module, folder: str, **_: Any) -> None:
    """For the library, which reads a layer after the transformer from a file of its own."""
    names = [*dict(module.named_parameters()), *packed_weights(module)]
    tensors = {name: operator.attrgetter(name)(module).detach().clone() for name in names}
    buffers = {
        n: t for n, t in module.state_dict().items() if not n.endswith(("_packed", "_layout"))
    }
    save_file(buffers | tensors, Path(folder, "model.safetensors"))


class _WithoutWeights(dict[str, type]):
    """For each of the library's module classes, a subclass whose `load` reads no weights."""

    def __missing__(self, reference: str) -> type:
        home, _, name = reference.rpartition(".")
        if not home.startswith(f"{_LIBRARY}."):
            raise ValueError(f"{reference} is not part of {_LIBRARY}, and no other code is run")
        original = getattr(importlib.import_module(home), name)

        def load_torch_weights(*args: Any, model: Any = None, **kwargs: Any) -> Any:
            return original.load_torch_weights(*args, **kwargs) if model is None else model

        def load_model(self: Any, path: Any, task: Any, config: Any, *_: Any, **__: Any) -> Any:
            return hugging_face.skeleton_for(config)

        members = {
            "load_torch_weights": staticmethod(load_torch_weights),
            "_load_model": load_model,
        }
        self[reference] = type(name, (original,), members)
        return self[reference]

    def load(self, folder: Path, described: dict[str, Any]) -> nn.Module:
        module_class: Any = self[described["type"]]
        path = folder / described["path"]
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"the module at {described['path']!r} is not inside the folder")
        nested = {}
        if (path / "router_config.json").exists():
            types = read_json(path / "router_config.json")["types"].values()
            nested["module_classes"] = {reference: self[reference] for reference in types}
        with torch.device("meta"):
            module: nn.Module = module_class.load(
                str(folder), subfolder=described["path"], local_files_only=True, **nested
            )
        for part in module.modules():
            if type(part) in self.values():
                part.__class__ = type(part).__bases__[0]
        return module


def skeleton_of(folder: Path, description: dict[str, Any]) -> Any:
    library, classes = import_library(), _WithoutWeights()
    with hugging_face.one_line_errors(f"cannot build the model of {folder}"):
        listed = json.loads((folder / "modules.json").read_bytes())
        modules = OrderedDict((each["name"], classes.load(folder, each)) for each in listed)
        saved = read_json(folder / _CONFIG) | description
    settings = {key: saved.get(key) for key in _SETTINGS}
    model = library.SentenceTransformer(modules=modules, device="meta", **settings)
    model.module_kwargs = {each["name"]: each.get("kwargs", []) for each in listed}
    return model
