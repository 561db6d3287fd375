"""A container's CPU quota, which neither the CPU count nor the affinity mask shows."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

# The files that give a quota and then its period, for cgroup v2 and v1.
_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _groups(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroups for the CPU, and of those above them."""
    memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind != "cgroup2" and not (kind == "cgroup" and "cpu" in options.split(",")):
            continue
        for _, controllers, name in memberships:
            if ("cpu" if kind == "cgroup" else "") in controllers.split(","):
                # A container may have only its own group mounted, under the host's name for it.
                own = Path(name).relative_to(root) if Path(name).is_relative_to(root) else Path()
                yield from (mount / folder for folder in (own, *own.parents))


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The CPUs' worth of time that the process may use, rounded up. None if there is no limit."""
    limits = []
    with contextlib.suppress(OSError):
        for group in _groups(process):
            for names in (names for names in _FILES if (group / names[0]).exists()):
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if quota.isdecimal():
                    limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)
