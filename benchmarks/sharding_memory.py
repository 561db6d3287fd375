"""What each rank reads from disk and keeps in memory while it generates from a checkpoint. Linux.

    torchrun --nproc-per-node 2 benchmarks/sharding_memory.py CHECKPOINT

As on separate machines, each rank has a copy of its own, none of which is cached at the start.
"""

import argparse
import ctypes
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from fxlathe._cli import ranks
from fxlathe._cli.arguments import add_decoding
from fxlathe._cli.decoding import open_model
from fxlathe.backends import store
from fxlathe.compression.checkpoint.manifest import TENSORS


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path):
    """In the page cache, and so read since `evict`, the system's read-ahead included."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    arguments = mapped.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(mapped.size)
    if ctypes.CDLL(None).mincore(*arguments, pages.ctypes.data_as(ctypes.c_void_p)):
        raise OSError(f"mincore failed on {path}")
    return int((pages & 1).sum()) * mmap.PAGESIZE


def mapped_bytes(path):
    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return sum(1024 * int(each.partition("Rss:")[2].split()[0]) for each in mappings)


def report(arguments, mesh, path):
    evict(path)
    if cached_bytes(path):
        raise SystemExit(f"{path} stays in memory. Set TMPDIR to a folder on a disk.")
    shares, fetch = [], store.fetch
    with mock.patch.object(store, "fetch", lambda *a: shares.append(fetch(*a)) or shares[-1]):
        opened = open_model(arguments, mesh)
    for _ in opened.stream(torch.arange(32)[None], max_new_tokens=4):
        pass
    copied = sum({each.data_ptr(): each.nbytes for each in shares}.values())
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    everyone, total = [None] * mesh.size(), path.stat().st_size
    dist.all_gather_object(everyone, (cached_bytes(path), copied, mapped_bytes(path), peak))
    for rank, (read, copied, mapped, peak) in enumerate(everyone):
        print(
            f"rank {rank} of {total / 1e6:.0f} MB: read {read / 1e6:.0f} ({read / total:.1%}), "
            f"resident {copied / 1e6:.0f} copied + {mapped / 1e6:.0f} mapped "
            f"({(copied + mapped) / total:.1%}); the process's peak {peak / 1e6:.0f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_decoding(parser)
    arguments = parser.parse_args()
    with ranks.joined() as mesh, tempfile.TemporaryDirectory() as folder:
        if mesh is None:
            parser.error("start it with torchrun --nproc-per-node 2")
        arguments.model = shutil.copytree(arguments.model, f"{folder}/copy")
        report(arguments, mesh, Path(arguments.model, TENSORS))


if __name__ == "__main__":
    main()
