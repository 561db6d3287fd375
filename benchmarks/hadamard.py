"""Cycles per element of the Hadamard transform of 4096 floats in cache, on one thread.

Figures are medians of 9 rounds, interleaved with a chain of additions that measures the clock.
"""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from timing import machine, medians

import fxlathe
from fxlathe.kernels import native

WIDTH = 4096
REPEATS = 4096
CYCLES = 16_000_000

# The clock that the system reports is not the one a busy core runs at. Each addition here waits for
# the one before, and takes one cycle.
CLOCK = """
#define ADD x += y; __asm__ volatile("" : "+r"(x));
void spin(long cycles, long y) {
  for (long x = 0; cycles > 0; cycles -= 8) { ADD ADD ADD ADD ADD ADD ADD ADD }
}
"""


def build_clock() -> Callable[[], None]:
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "clock.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=CLOCK, text=True, check=True)
        return functools.partial(ctypes.CDLL(library).spin, ctypes.c_long(CYCLES), ctypes.c_long(3))


def kernel(isa: str, x: torch.Tensor, y: torch.Tensor) -> None:
    # With row strides of zero, one call transforms the same row many times.
    with native.forced_isa(isa):
        sizes = {"rows": REPEATS, "width": WIDTH, "block": WIDTH, "x_stride": 0, "y_stride": 0}
        native.run("hadamard", x=x, y=y, before=None, after=None, type=x.dtype, **sizes)


def from_python(x: torch.Tensor) -> None:
    for _ in range(REPEATS // len(x)):
        fxlathe.hadamard_transform(x)


def main() -> None:
    torch.set_num_threads(1)
    x, y = torch.randn(WIDTH), torch.empty(WIDTH)
    cases = {
        f"kernel, {isa}": functools.partial(kernel, isa, x, y) for isa in native.available_isas()
    }
    for rows in (16, 1):
        cases[f"hadamard_transform, {rows} x {WIDTH}"] = functools.partial(
            from_python, torch.randn(rows, WIDTH)
        )
    seconds = medians({"clock": build_clock(), **cases})
    hertz = CYCLES / seconds.pop("clock")
    print(f"{machine()}, measured at {hertz / 1e9:.2f} GHz")
    for name, taken in seconds.items():
        print(f"{name:32}{taken * hertz / (REPEATS * WIDTH):6.2f} cycles per element")


if __name__ == "__main__":
    main()
