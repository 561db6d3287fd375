"""Turns the name of a model on the Hugging Face hub into its files on this machine."""

import glob
import importlib.util
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from fxlathe.checkpoints.hugging_face import one_line_errors
from fxlathe.checkpoints.manifest import MANIFEST
from fxlathe.checkpoints.quantised.gguf_header import parts_of

_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:/(?P<file>[^@]+\.gguf)|:(?P<type>\w+))?(?:@(?P<revision>\S+))?"
)
LICENCES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")
_SMALL = ("*.json", "*.txt", "*.jinja", "*.model*", "*.spm", "*.tiktoken", "*.codes", "README.md")
# Of a folder's weights, only those of the first kind that it has are fetched.
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "*.safetensors", "pytorch_model*.bin")
_PART_FOLDERS = re.compile(r"\.|\d+_.*|(query|document)_\d+_.*|additional_chat_templates")
_SECONDS = 10


def is_hub_name(source: str) -> bool:
    named = _NAME.fullmatch(source)
    return bool(named and not named["repository"].endswith((".sbs", ".gguf")))


def repository_of(source: str) -> str | None:
    """None for a path."""
    named = None if Path(source).exists() else _NAME.fullmatch(source)
    return named["repository"] if named else None


def download(source: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder, or the GGUF file, of `ORG/NAME[/FILE.gguf | :TYPE][@REVISION]`.

    If the hub is out of reach, it is what the cache has.
    """
    if importlib.util.find_spec("huggingface_hub") is None:
        raise ImportError(
            "a hub name needs transformers, of the hf extra: pip install transformers"
        )
    import huggingface_hub as hub

    named = _NAME.fullmatch(source)
    assert named is not None
    if revision and named["revision"] not in (None, revision):
        raise ValueError(f"{source!r} names a revision, so {revision!r} cannot go with it.")
    where: dict[str, Any] = {
        "repo_id": named["repository"],
        "revision": revision or named["revision"],
    }
    try:
        # One request, where the client's downloads would try six times and log each.
        listed = hub.HfApi().model_info(**where, timeout=_SECONDS).siblings or ()
    except Exception as error:  # Which ones depends on the client's HTTP library.
        folder = _cached(source, where, error)
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return folder / next(iter(_gguf_files(source, named, files)), "")
    files = [each.rfilename for each in listed]
    gguf = _gguf_files(source, named, files)
    wanted = [*gguf, *_matching(files, ("README.md", *LICENCES))] if gguf else _model_files(files)
    if not weights:
        wanted = [name for name in wanted if not name.endswith((".safetensors", ".bin"))]
    with one_line_errors(f"cannot download {source!r}"):
        folder = Path(hub.snapshot_download(**where, allow_patterns=[*map(glob.escape, wanted)]))
    return folder / next(iter(gguf), "")


def _cached(source: str, where: dict[str, Any], cause: Exception) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        if not isinstance(cause, errors.RevisionNotFoundError):
            return Path(snapshot_download(**where, local_files_only=True, ignore_patterns="*"))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        pass
    if isinstance(cause, errors.RevisionNotFoundError):
        problem = f"has no revision {where['revision']!r} on the Hugging Face hub."
    elif isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        problem = (
            "is neither a folder nor a model on the Hugging Face hub. If it is private or gated, "
            "log in with `hf auth login`."
        )
    else:
        offline = isinstance(cause, errors.OfflineModeIsEnabled)
        reason = "HF_HUB_OFFLINE is set" if offline else str(cause) or type(cause).__name__
        problem = (
            "is neither a folder nor in the local cache, and the Hugging Face hub cannot be "
            f"reached ({reason.splitlines()[0]}). Connect to it, or give the model's folder."
        )
    raise FileNotFoundError(f"{source!r} {problem}") from cause


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in files if any(fnmatchcase(name, each) for each in patterns)]


def _model_files(files: list[str]) -> list[str]:
    """Many repositories also hold the model in other forms, for other programs."""
    if MANIFEST in files:
        return [name for name in files if not name.endswith((".gguf", ".onnx", ".bin", ".pt"))]
    folders: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, files):
        if _PART_FOLDERS.fullmatch(str(path.parent)):
            folders.setdefault(path.parent, []).append(path.name)
    wanted = []
    for folder, names in folders.items():
        weights = next(filter(None, (_matching(names, [kind]) for kind in _WEIGHTS)), [])
        others = _matching(names, (*_SMALL, *LICENCES, "adapter_model.*"))
        wanted += [str(folder / name) for name in (*weights, *others)]
    return wanted


def _gguf_files(source: str, named: re.Match[str], files: list[str]) -> list[str]:
    """The parts of the one that is asked for. None if the repository holds another model."""
    has_weights = MANIFEST in files or ("config.json" in files and _matching(files, _WEIGHTS))
    models = {parts_of(n)[0] for n in files if n.endswith(".gguf") and "mmproj" not in n.lower()}
    if not (named["file"] or named["type"]) and (has_weights or not models):
        return []
    found = models & {parts_of(named["file"])[0]} if named["file"] else models
    if named["type"]:
        ending = re.compile(rf"(^|[-./]){named['type']}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
        found = set(filter(ending.search, models))
    if len(found) != 1:
        listed = ", ".join(sorted(found or models)) or "none"
        raise ValueError(
            f"{source!r} does not name one GGUF file. Add /FILE.gguf, or :TYPE such as :Q4_0, "
            f"for one of these: {listed}."
        )
    return parts_of(found.pop())
