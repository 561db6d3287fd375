"""Reads the code, the links and the headings out of a Markdown page."""

import dataclasses
import re
import textwrap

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
