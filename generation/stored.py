"""Starts a checkpoint from its stored plan, with no model built and its class never imported.

Code that is not imported cannot be looked at, but nor can it have been patched. So a plan is kept
for such a start only by a process that had not imported that code before it built the model, and
holds while the files are as they were.
"""

import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints.manifest import MANIFEST
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.generation import fingerprint, plan_cache, sources
from fxlathe.generation.decoder import PlannedDecoder, rank_of
from fxlathe.generation.program import Program
from fxlathe.kernels import torch_private


def checkpoint_key(checkpoint: Checkpoint, kv_dtype: torch.dtype | None, mesh: Any = None) -> str:
    files = (checkpoint.folder / name for name in (MANIFEST, "config.json"))
    return fingerprint.digest(
        [path.read_bytes() for path in files if path.exists()], kv_dtype, rank_of(mesh)
    )


def keep(key: str, program: Program, model: nn.Module, imported: Collection[str]) -> None:
    """`imported` are the modules that there were before `model` was built."""
    if (home := type(model).__module__) in imported:
        return
    # Any of transformers' code may have had a part in building it.
    modules = [m for name, m in sys.modules.copy().items() if name.startswith("transformers.")]
    facts = program.facts | {
        "home": home,
        "files": sources.stamps(str(vars(module).get("__file__")) for module in modules),
        "sources": sources.with_unpatched(program.facts["sources"], imported),
    }
    plan_cache.keep(key, dataclasses.replace(program, facts=facts))


def stored_decoder(checkpoint: Checkpoint, key: str) -> PlannedDecoder | None:
    program = plan_cache.find(key)
    if program is None or torch_private.has_global_forward_hooks():
        return None
    home, files, noted = (program.facts[name] for name in ("home", "files", "sources"))
    if home in sys.modules or sources.stamps(files) != files or not sources.unchanged(noted, {}):
        return None
    tensors = {
        f"{name}_packed" if checkpoint.entries[name].layout else name: tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return PlannedDecoder(program, tensors, object())
