"""Where `fxlathe compress` works, and which earlier work it may take up."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from fxlathe.checkpoints.outline import outline_of
from fxlathe.checkpoints.state import attributes_of
from fxlathe.compression.calibration.journal import journal_in
from fxlathe.compression.lazy import rows_of
from fxlathe.compression.workspace import Workspace
from fxlathe.generation import fingerprint
from fxlathe.kernels.machine import machine
from fxlathe.kernels.memory import memory_of


@contextlib.contextmanager
def workspace_beside(output: Path, key: str | None) -> Iterator[Workspace]:
    """Beside the output, whose disk has to have room anyway. A temporary folder may be memory."""
    output = output.resolve()
    folder = next(filter(Path.exists, output.parents))
    if key is None:
        yield Workspace(folder)
        return
    with journal_in(output.with_name(f"{output.name}.fxlathe-resume"), key) as journal:
        yield Workspace(folder, journal)


def resume_key(
    model: nn.Module, origin: Path, batches: list[Any], options: Any, device: torch.device
) -> str:
    """A digest of all that the packed bytes depend on, the software's own files included."""
    values, forms = xxhash.xxh3_128(), []
    for name, (*_, tensor) in attributes_of(model).items():
        if tensor is not None:
            forms.append((name, tensor.shape, tensor.dtype, tensor.device))
            matrix = torch.atleast_2d(tensor.detach().cpu()).flatten(0, -2)
            for band in map(Tensor.contiguous, rows_of(matrix)):
                values.update(memory_of(band))
    configs = [path.read_bytes() for path in sorted(origin.glob("*config.json"))]
    described = sorted(outline_of(model).items()), configs, forms, values.digest()
    # These decide the order in which floats are added.
    sums = machine(), machine(device), torch.get_num_threads()
    return fingerprint.digest(described, fingerprint.setting((batches, options), {}), sums)
