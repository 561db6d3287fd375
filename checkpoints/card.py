"""A checkpoint's model card, with the licence of the model that it was made from."""

import contextlib
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fxlathe.checkpoints.hub import LICENCES
from fxlathe.checkpoints.manifest import CARD
from fxlathe.checkpoints.quantised.gguf_header import is_gguf, metadata_of

_KEPT = ("license", "license_name", "license_link", "language", "pipeline_tag")
_IN_GGUF = {key: f"general.{key.replace('_', '.')}" for key in _KEPT[:3]}
_CARD = """\
# {title}

{source} compressed with fxlathe {version}.

| | |
| --- | --- |
{rows}

With fxlathe installed, `fxlathe.load`, `fxlathe generate` and {loader} take this folder, or its
name on the Hugging Face hub.

{licence}
"""


def as_code(text: str) -> str:
    """In Markdown, whatever it holds."""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _about(origin: Path, folder: Path) -> dict[str, Any]:
    from huggingface_hub import RepoCard

    stated: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # It has no card, or one whose header is not YAML.
        card: Any = RepoCard((folder / CARD).read_text(encoding="utf-8-sig"))
        stated = card.data.to_dict()
    if is_gguf(origin):
        own = metadata_of(origin)
        stated |= {key: own[theirs] for key, theirs in _IN_GGUF.items() if theirs in own}
    return {key: stated[key] for key in _KEPT if key in stated}


def card_files(
    origin: Path, repository: str | None, library: str, facts: dict[str, str]
) -> dict[str, bytes]:
    """The card, and the licence's files. `repository` is the source's name on the hub."""
    from huggingface_hub import ModelCardData

    # Beside a file of one's own lie other models, but a repository holds one.
    folder = origin if origin.is_dir() or repository is None else origin.parent
    found = sorted({path for each in LICENCES for path in folder.glob(each) if path.is_file()})
    about, name = _about(origin, folder), repository or origin.resolve().name
    licence = as_code(str(about.get("license_name") or about.get("license") or ""))
    terms = [*[licence] * ("license" in about), *(as_code(path.name) for path in found)]
    base: Any = {"base_model": repository, "base_model_relation": repository and "quantized"}
    header = ModelCardData(library_name=library, tags=["fxlathe"], **base, **about)
    text = _CARD.format(
        title=f"{as_code(name.rpartition('/')[2])} for fxlathe",
        source=f"This is {as_code(name)},",
        version=version("fxlathe"),
        rows="\n".join(f"| {what} | {value} |" for what, value in facts.items()),
        loader="`from_pretrained`" if library == "transformers" else "`SentenceTransformer`",
        licence=f"The source's licence applies: {', '.join(terms)}."
        if terms
        else "The source's files state no licence. Check its terms before you share this.",
    )
    card = f"---\n{header.to_yaml()}\n---\n\n{text}"
    return {CARD: card.encode(), **{path.name: path.read_bytes() for path in found}}
