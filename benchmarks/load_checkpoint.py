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
            start, used = time.perf_counter(), time.process_time()
            model = load(folder, **keywords)
            wall, cpu = time.perf_counter() - start, time.process_time() - used
            print(f"{name}: {wall:.2f} s, {cpu:.2f} s of CPU")
            del model
            gc.collect()


if __name__ == "__main__":
    main()
