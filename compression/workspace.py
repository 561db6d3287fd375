"""Where compression keeps what it has made, when that is not memory."""

import dataclasses
from pathlib import Path

from fxlathe.compression.calibration.journal import Journal


@dataclasses.dataclass(frozen=True)
class Workspace:
    """By default, memory. With a folder, the packed weights stay in files, as lazy tensors."""

    folder: Path | None = None
    """For files without names."""
    journal: Journal = dataclasses.field(default_factory=Journal)
