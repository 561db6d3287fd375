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

from fxlathe.checkpoints.manifest import INDEX, MANIFEST
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.compression.options import Options
from fxlathe.generation import plan_cache, sources
from fxlathe.generation.engine import Engine
from fxlathe.generation.planning import engine_on, plan_key
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels import torch_private


def checkpoint_key(checkpoint: Checkpoint, kv_dtype: torch.dtype | None, mesh: Any = None) -> str:
    paths = (checkpoint.folder / name for name in (MANIFEST, INDEX, "config.json"))
    files = [path.read_bytes() for path in paths if path.exists()]
    return plan_key(files, Options(mesh=mesh), kv_dtype)


def keep(key: str, plan: StepPlan, model: nn.Module, imported: Collection[str]) -> None:
    """`imported` are the modules that there were before `model` was built."""
    if (home := type(model).__module__) in imported:
        return
    # Any of transformers' code may have had a part in building it.
    modules = [m for name, m in sys.modules.copy().items() if name.startswith("transformers.")]
    files = sources.stamps(str(vars(module).get("__file__")) for module in modules)
    noted = sources.with_unpatched(plan.sources, imported) | {"home": home, "files": files}
    plan_cache.keep(key, dataclasses.replace(plan, sources=noted))


def stored_engine(checkpoint: Checkpoint, key: str) -> Engine | None:
    plan = plan_cache.find(key)
    if plan is None or torch_private.has_global_forward_hooks():
        return None
    noted = plan.sources
    if noted["home"] in sys.modules or sources.stamps(noted["files"]) != noted["files"]:
        return None
    tensors = {
        f"{name}_packed" if checkpoint.entries[name].layout else name: tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return engine_on(plan, tensors, object()) if sources.unchanged(noted, {}) else None
