"""Writes the source code and the technical prose that quality is measured on, besides WikiText.

Both come with Python, so nothing is downloaded; they differ a little between its versions.

    python benchmarks/quality_texts.py FOLDER
"""

import argparse
import inspect
import json.decoder
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    code = (json.decoder, shutil)
    (folder / "code.txt").write_text("\n".join(map(inspect.getsource, code)), encoding="utf-8")
    # Chapters of the language reference that are mostly running text.
    prose = ("objects", "execmodel", "comparisons", "calls", "import")
    prose += ("attribute-access", "assignment", "formatstrings", "customization")
    (folder / "prose.txt").write_text("\n".join(topics[name] for name in prose), encoding="utf-8")
    print(f"wrote code.txt and prose.txt from Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()
