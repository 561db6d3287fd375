"""Time of `fxlathe.load` after the imports: of a file that is new to the cache, and again."""

import argparse
import gc
import json
import os
import tempfile
import time
from pathlib import Path

import transformers
from timing import machine

from fxlathe import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="CHECKPOINT", type=Path)
    folder = parser.parse_args().folder
    # transformers imports a model's code when its class is first named.
    getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    print(machine())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FXLATHE_CACHE"] = cache
        rounds = {"first": {}, "again": {}, "unverified": {"verify": False}}
        for name, keywords in rounds.items():
            start = time.perf_counter()
            model = load(folder, **keywords)
            print(f"{name}: {time.perf_counter() - start:.2f} s")
            del model
            gc.collect()


if __name__ == "__main__":
    main()
