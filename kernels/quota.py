"""A container's limits on CPU time and memory, which the machine's own figures do not show."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

# The files that give a quota and then its period, for cgroup v2 and v1.
_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = ("memory.max", "memory.limit_in_bytes")


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes())  # Some of these files hold paths.


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups for a controller, and of those above them."""
    memberships = [line.split(":", 2) for line in _text(process / "cgroup").splitlines()]
    for line in _text(process / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options.split(",")):
            continue
        for _, controllers, name in memberships:
            if (controller if kind == "cgroup" else "") in controllers.split(","):
                # A container may have only its own group mounted, under the host's name for it.
                own = Path(name).relative_to(root) if Path(name).is_relative_to(root) else Path()
                yield from (mount / folder for folder in (own, *own.parents))


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The CPUs' worth of time that the process may use, rounded up. None if there is no limit."""
    limits = []
    with contextlib.suppress(OSError):
        for group in _groups(process, "cpu"):
            for names in (names for names in _FILES if (group / names[0]).exists()):
                quota, period = " ".join(_text(group / name) for name in names).split()
                if quota.isdecimal():
                    limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)


def memory_limit(process: Path = Path("/proc/self")) -> int:
    """The bytes that the process may have resident."""
    import psutil  # Only the server needs it.

    limits: list[int] = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        paths = (group / name for group in _groups(process, "memory") for name in _MEMORY_FILES)
        texts = [_text(path).strip() for path in paths if path.exists()]
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
