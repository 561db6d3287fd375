"""Time of the first `fxlathe.load` in a process, after the imports, and of the first forward."""

import argparse
import json
import time
from pathlib import Path

import torch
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
    start = time.perf_counter()
    model = load(folder)
    loaded = time.perf_counter()
    with torch.no_grad():
        model(torch.tensor([[1]]))
    ran = time.perf_counter()
    load(folder, verify=True)
    verified = time.perf_counter()
    print(
        f"load {loaded - start:.2f} s, first forward {ran - loaded:.2f} s, "
        f"load with verify {verified - ran:.2f} s"
    )


if __name__ == "__main__":
    main()
