"""What each rank reads from disk and keeps in memory while it generates from a checkpoint. Linux.

    torchrun --nproc-per-node 2 benchmarks/sharding_memory.py CHECKPOINT

As on separate machines, each rank has a copy of its own, none of which is cached at the start.
"""

import argparse
import gc
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from fxlathe._cli import ranks
from fxlathe._cli.arguments import add_decoding
from fxlathe._cli.decoding import open_model
from fxlathe.backends import store
from fxlathe.checkpoints.manifest import TENSORS


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk():
    """So far, with the system's read-ahead."""
    return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])


def mapped_bytes(path):
    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return sum(1024 * int(each.partition("Rss:")[2].split()[0]) for each in mappings)


def generate(arguments, mesh):
    opened = open_model(arguments, mesh)
    list(opened.stream(torch.arange(32)[None], max_new_tokens=4))
    return opened


def report(arguments, mesh, copy):
    path = Path(copy, TENSORS)
    evict(path)
    generate(arguments, mesh)  # Loads the libraries, and stores the plan.
    gc.collect()
    arguments.model = copy
    before = bytes_from_disk()
    shares, fetch = [], store.fetch
    with mock.patch.object(store, "fetch", lambda *a: shares.append(fetch(*a)) or shares[-1]):
        _held = generate(arguments, mesh)
    copied = sum({each.data_ptr(): each.nbytes for each in shares}.values())
    if (read := bytes_from_disk() - before) < copied:
        raise SystemExit(f"{path} stayed in memory. Set TMPDIR to a folder on a disk.")
    everyone, total = [None] * mesh.size(), path.stat().st_size
    dist.all_gather_object(everyone, (read, copied, mapped_bytes(path)))
    for rank, (read, copied, mapped) in enumerate(everyone):
        print(
            f"rank {rank} of {total / 1e6:.0f} MB: read {read / 1e6:.0f} ({read / total:.1%}), "
            f"resident {copied / 1e6:.0f} copied + {mapped / 1e6:.0f} mapped "
            f"({(copied + mapped) / total:.1%})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_decoding(parser)
    arguments = parser.parse_args()
    with ranks.joined() as mesh, tempfile.TemporaryDirectory() as folder:
        if mesh is None:
            parser.error("start it with torchrun --nproc-per-node 2")
        report(arguments, mesh, shutil.copytree(arguments.model, f"{folder}/copy"))


if __name__ == "__main__":
    main()
