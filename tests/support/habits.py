"""Ways to call a model that stress the process: threads, a fork, and very many calls."""

import contextlib
import ctypes
import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_threads(function, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(function, inputs))


def assert_survives_a_fork(function):
    """A worker repeats the parent's call, which has to be large enough to start threads."""

    def repeat():
        assert torch.get_num_threads() == 2
        assert torch.equal(function(), expected)

    with torch_threads(2):
        expected = function()
        worker = multiprocessing.get_context("fork").Process(target=repeat)
        worker.start()
        worker.join(300)
        worker.kill()
        assert worker.exitcode == 0, "the worker failed or hangs"
        repeat()


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _memory_in_use():
    """Bytes from malloc, and Python's own blocks. The resident size has slack that hides a leak."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("this needs glibc 2.33")
    mallinfo.restype = _Mallinfo
    while gc.collect():  # Garbage that is only found later would hide a leak.
        pass
    counts = mallinfo().counts
    return counts[4] + counts[7], sys.getallocatedblocks()


def assert_memory_is_flat(hundred_steps):
    """Over 2,000 steps, by less than the smallest allocation a step would add up to."""
    for _ in range(5):
        hundred_steps()
    before = _memory_in_use()
    for _ in range(20):
        hundred_steps()
    nbytes, blocks = (now - then for now, then in zip(_memory_in_use(), before, strict=True))
    assert nbytes < 16 * 2000 and blocks < 200
