"""Reads the code, the links, the paths and the headings out of the manual's pages."""

import dataclasses
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
SOURCES = (
    "api serving generation backends checkpoints compression sharding_prop passes formats kernels"
)
FOLDERS = [*SOURCES.split(), "tests", "benchmarks", "examples", ".ci"]
_PATH = re.compile(rf"({'|'.join(map(re.escape, FOLDERS))})/[a-z0-9_./-]*")

_FENCE = re.compile(
    r"^(?: *<!-- (?P<note>[^\n]*) -->\n+)?(?P<fence> *(?:```|~~~))(?P<language>[^\n]*)\n"
    r"(?P<code>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Block:
    line: int
    """Of the opening fence."""
    language: str
    code: str
    note: str
    """The comment that stands right above it."""


def blocks(text):
    return [
        Block(
            text.count("\n", 0, found.start("fence")) + 1,
            found["language"].strip(),
            textwrap.dedent(found["code"]),
            found["note"] or "",
        )
        for found in _FENCE.finditer(text)
    ]


def prose(text):
    return _FENCE.sub("", text)


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(text)))


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def look_up_script(words):
    """Whether the command runs a script of ours, which then has to exist and know its flags."""
    at = next((at for at, word in enumerate(words) if _PATH.fullmatch(word)), None)
    if at is None:
        return False
    script = ROOT / words[at]
    assert script.exists(), f"there is no {words[at]}"
    if script.suffix == ".py" and not script.name.startswith("test_"):
        sources = "".join(path.read_text() for path in script.parent.glob("*.py"))
        for flag in (word.partition("=")[0] for word in words[at:] if word.startswith("--")):
            assert f'"{flag}"' in sources, f"{words[at]} has no {flag}"
    return True
