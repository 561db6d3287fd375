"""Sends kernel calls to tests/kernels/runner.cpp, built for an instruction set the host lacks."""

import struct
import subprocess
from pathlib import Path

import torch

from fxlathe.kernels import native

_BUILD = Path(__file__).parents[2] / "build"
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
RUNNERS = {
    "neon": [*_QEMU, "-cpu", "neoverse-n1", _BUILD / "neon/runner"],  # Which has no i8mm.
    "neon_i8mm": [*_QEMU, _BUILD / "neon/runner"],
    "avx512": [_BUILD / "simde/runner"],
    "avx512_vnni": [_BUILD / "simde/runner"],
}


def _words(*values):
    return struct.pack(f"<{len(values)}q", *values)


class Emulator:
    def __init__(self, isa):
        self.isa = isa
        self.process = None

    def launch(self, kernel, words):
        if self.process is None or self.process.poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = subprocess.Popen([*RUNNERS[self.isa], self.isa], **pipes)
        buffers, pairs = {}, []
        for kind, argument in zip(native.signature(kernel).kinds, words, strict=True):
            if isinstance(argument, torch.Tensor):
                storage = argument.untyped_storage()
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                buffers.setdefault(storage.data_ptr(), whole)
                offset = argument.storage_offset() * argument.element_size()
                pairs.append(_words(list(buffers).index(storage.data_ptr()), offset))
            else:
                value = 0 if argument is None else argument
                pairs.append(struct.pack("<qd" if kind == "real" else "<qq", -1, value))
        sent = [_words(buffer.size) + buffer.tobytes() for buffer in buffers.values()]
        header = [_words(len(kernel)), kernel.encode(), _words(len(buffers))]
        self.process.stdin.write(b"".join([*header, *sent, *pairs]))
        self.process.stdin.flush()
        for buffer in buffers.values():
            answer = self.process.stdout.read(buffer.size)
            if len(answer) == buffer.size and answer != buffer.tobytes():
                buffer[:] = memoryview(answer)
        assert self.process.stdout.read(1) == b"\n", f"{kernel} crashed on emulated {self.isa}"

    def close(self):
        if self.process is not None:
            self.process.communicate()
