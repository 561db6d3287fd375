"""Makes a command one of the processes that `torchrun` started."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def _keep_to_own_cores(threads: int) -> None:
    """If the ranks use every core, gloo's threads would otherwise wait behind another rank."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    rank, count = (int(os.environ.get(name, "0")) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if count > 1 and count * threads == len(cores):
        os.sched_setaffinity(0, cores[rank * threads :][:threads])


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Any]:
    """A mesh of all the processes, or None for a lone one. Only the first writes to stdout."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
        yield None
        return
    from torch.distributed.device_mesh import init_device_mesh

    from fxlathe.sharding_prop.groups import timeout

    _keep_to_own_cores(torch.get_num_threads())
    backend = "gloo"
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    try:
        dist.init_process_group(backend, timeout=timeout())
    except RuntimeError as error:
        raise ConnectionError(
            f"the ranks did not meet within {timeout().total_seconds():g} s: {error} Check that "
            "all have started, and set GLOO_SOCKET_IFNAME to the interface that joins them."
        ) from error
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if dist.get_rank():
            nowhere = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
        yield init_device_mesh(device.type, (dist.get_world_size(),))


def is_first(mesh: Any) -> bool:
    return mesh is None or mesh.get_rank() == 0


def from_first(mesh: Any, lines: Iterator[str]) -> Iterator[str]:
    """What the first rank reads, on every rank. No line is empty."""
    if mesh is None:
        yield from lines
        return
    from fxlathe.backends.mesh.checks import broadcast
    from fxlathe.backends.mesh.shard import rank_in

    groups = rank_in(mesh).groups
    while True:
        line = next(lines, "") if is_first(mesh) else ""
        if not (line := os.fsdecode(broadcast(groups, os.fsencode(line), patient=True))):
            return
        yield line
