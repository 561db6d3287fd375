"""Time and peak memory of `fxlathe compress-weights` on a synthetic 2b input, beside `cp`.

It needs 21 GB in FOLDER. The input is kept there for the next run.

The input is in the page cache, and the time, of the last round, includes start-up and the flush.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

RAW_BYTES = 10_024_689_664
# In a process of its own: a child's peak memory starts from that of its parent.
WRITE_INPUT = f"""
import sys, numpy as np
block = (np.random.default_rng(0).standard_normal(1 << 22, np.float32) / 20).tobytes()
with open(sys.argv[1], "wb") as file:
    while remaining := {RAW_BYTES} - file.tell():
        file.write(block[:remaining])
"""


def run(*command: object) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen([str(word) for word in command])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return time.perf_counter() - start, kilobytes * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    raw, output = arguments.folder / "2b.bin", arguments.folder / "2b.out"
    if not raw.exists() or raw.stat().st_size != RAW_BYTES:
        run(sys.executable, "-c", WRITE_INPUT, raw)
        os.sync()
    convert = (sys.executable, "-m", "fxlathe", "compress-weights", "--model", "2b-it")
    for _ in range(arguments.rounds):
        copying, _ = run("cp", raw, output)
        output.unlink()
        converting, memory = run(*convert, "--weights", raw, "--compressed_weights", output)
        output.unlink()
        print(
            f"cp {copying:.1f} s, convert {converting:.1f} s ({converting / copying:.2f}x), "
            f"peak memory {memory:.0f} MB"
        )


if __name__ == "__main__":
    main()
