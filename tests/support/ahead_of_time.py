"""Compiles what a call would launch for a GPU that is not there, and reads the machine code."""

import collections
import contextlib
import re
import subprocess
import tempfile
import types
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fxlathe.kernels import gpu

MOST_SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # The first is sm86's and sm89's, under sm80's.


class Compiled(NamedTuple):
    name: str
    registers: int
    shared: int
    instructions: collections.Counter
    in_loops: collections.Counter


def _read(name, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(
            command,
            capture_output=True,
            text=True,
            check=True,
            env={"NVDISASM_PATH": triton.knobs.nvidia.nvdisasm.path.rpartition("/")[0]},
        ).stdout
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]+)([^;]*);", text)
    jumps = [(int(to.split()[-1], 16), int(at, 16)) for at, op, to in code if op == "BRA"]
    loops = [(to, at) for to, at in jumps if to < at]
    hot = (op for at, op, _ in code if any(first <= int(at, 16) <= last for first, last in loops))
    counts = collections.Counter(op for _, op, _ in code), collections.Counter(hot)
    return Compiled(name, int(re.search(r"REG:(\d+)", text)[1]), kernel.metadata.shared, *counts)


@contextlib.contextmanager
def compiling_for(capability):
    """Gives the list of what is launched inside, on meta tensors. No kernel has its trial."""
    found = []

    class Compiling:
        def __init__(self, name, kernel=gpu._kernel):
            self.name, self.kernel = name, kernel(name)

        def __getitem__(self, grid):
            return lambda *args, **named: found.append(
                _read(self.name, self.kernel.warmup(*args, grid=grid, **named))
            )

    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    runtime = types.SimpleNamespace(device=contextlib.nullcontext)
    stand_ins = {"_kernel": Compiling, "passes": lambda *_: True, "runtime": lambda _: runtime}
    with (
        mock.patch.multiple(gpu, **stand_ins),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield found
