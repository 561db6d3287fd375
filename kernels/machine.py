"""Facts about the machine: its name, its quickest float type, memory use and read bandwidth."""

import functools
import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from fxlathe.kernels import gpu, native
from fxlathe.kernels.memory import empty_in_large_pages


def machine(device: torch.device | None = None) -> str:
    if device is not None and device.type != "cpu":
        return str(gpu.runtime(device).get_device_name(device))
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else ""
    name = re.search(r"^model name\s*: *(.*)", text, re.M)
    return f"{name[1] if name else platform.machine()}, {native.threads()} threads, {native.isa()}"


@functools.cache
def quick_dtype() -> torch.dtype:
    """bfloat16 where the CPU multiplies it natively, at two to four times the speed of float32."""
    flags = torch.cpu.get_capabilities()
    return torch.bfloat16 if flags.get("avx512_bf16") or flags.get("amx_bf16") else torch.float32


def peak_bytes(device: torch.device | None = None) -> int:
    """The most memory that this process has had resident, or has taken of a GPU's."""
    if device is not None and device.type != "cpu":
        return int(gpu.runtime(device).max_memory_reserved(device))
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource  # psutil knows the peak only on Windows.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Bandwidth:
    """Reads memory in the fastest way found. Call it between rounds: bandwidth drifts."""

    def __init__(self, nbytes: int = 1 << 30) -> None:
        self.nbytes = nbytes
        self._data = empty_in_large_pages([nbytes]).fill_(1)
        self._sum = torch.zeros(1, dtype=torch.int32)
        ways = [(streams, ahead) for streams in (1, 2, 3, 4, 6, 8) for ahead in (0, 1024)]
        self._way = min(ways, key=lambda way: statistics.median(self._read(*way) for _ in range(3)))

    def _read(self, streams: int, ahead: int) -> float:
        start = time.perf_counter()
        way = {"streams": streams, "prefetch_bytes": ahead}
        native.run("read_memory", data=self._data, bytes=self.nbytes, checksum=self._sum, **way)
        return time.perf_counter() - start

    def __call__(self) -> float:
        """Reads `nbytes` once, and returns bytes per second."""
        return self.nbytes / self._read(*self._way)


class GpuBandwidth:
    def __init__(self, device: torch.device, nbytes: int = 1 << 30) -> None:
        self._data = torch.ones(nbytes // 4, dtype=torch.float32, device=device)
        self()

    def __call__(self, times: int = 16) -> float:
        """Sums the data several times, since a launch takes as long as a few megabytes."""
        cuda, device = gpu.runtime(self._data.device), self._data.device
        cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(times):
            self._data.sum()
        cuda.synchronize(device)
        return times * self._data.nbytes / (time.perf_counter() - start)
