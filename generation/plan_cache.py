"""Keeps plans in memory and on disk. A file that is damaged or cannot be written costs time."""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.files import cache_folder
from fxlathe.generation.calls import decode, encode
from fxlathe.generation.plans import Plan
from fxlathe.generation.step_plan import StepPlan

_MOST_IN_MEMORY, _MOST_ON_DISK = 32, 128
_in_memory: dict[str, Plan] = {}


def _checksum(key: str, text: str, constants: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256((key + text).encode())
    for name, tensor in sorted(constants.items()):
        total.update(repr((name, tensor.dtype, tensor.shape)).encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _read(key: str, kind: type[Plan]) -> Plan | None:
    try:
        path = cache_folder() / f"{key}.plan"
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata()
            constants = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        if header["checksum"] != _checksum(key, header["plan"], constants):
            return None
        fields = decode(json.loads(header["plan"]))
        constants = {name: x.to(fields["constants"][name]) for name, x in constants.items()}
        plan = kind(**fields | {"constants": constants})
    except Exception:  # Missing or damaged in whatever way, it is traced again.
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return plan


def _remember(key: str, plan: Plan) -> None:
    _in_memory[key] = plan
    for oldest in list(_in_memory)[:-_MOST_IN_MEMORY]:
        _in_memory.pop(oldest, None)


def find(key: str, kind: type[Plan] = StepPlan) -> Any:
    plan = _in_memory.get(key) or _read(key, kind)
    if plan is not None:
        _remember(key, plan)
    return plan


def keep(key: str, plan: Plan) -> None:
    _remember(key, plan)
    try:
        places = {name: tensor.device for name, tensor in plan.constants.items()}
        text = json.dumps(encode(vars(plan) | {"constants": places}), separators=(",", ":"))
        constants = {name: tensor.to("cpu", copy=True) for name, tensor in plan.constants.items()}
        header = {"plan": text, "checksum": _checksum(key, text, constants)}
        with replacing(cache_folder() / f"{key}.plan") as path:
            path.write_bytes(safetensors.torch.save(constants, header))
    except (OSError, RuntimeError, ValueError) as error:
        warnings.warn(
            f"fxlathe cannot store its plan, so the next process will trace again: {error} "
            "(FXLATHE_CACHE chooses the folder.)",
            stacklevel=2,
        )
    with contextlib.suppress(OSError, RuntimeError):
        ours = cache_folder().glob("[0-9a-f]" * len(key) + ".plan")
        for stale in sorted(ours, key=lambda path: path.stat().st_mtime)[:-_MOST_ON_DISK]:
            stale.unlink()
