"""Finds a model's engine: one that is running, or else one on its cached or newly traced plan."""

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.compression.options import Options
from fxlathe.generation import fingerprint, plan_cache, sources
from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.probe import check_hooks
from fxlathe.generation.runner import Runner
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels import gpu, native
from fxlathe.kernels.torch_private import original_module

if TYPE_CHECKING:
    from fxlathe.generation.learnt_call import LearntCall

KV_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "int8": torch.int8}

_Look = tuple[int, torch.dtype | None, Callable[[], Engine | None]]
"""When a model was last looked over, for which type of cache, and the engine that was found."""

_lock = threading.RLock()  # A trace changes torch's flags for a while.
_untraceable: dict[str, tuple[str, sources.Sources]] = {}
_running: weakref.WeakValueDictionary[Any, Engine] = weakref.WeakValueDictionary()
_clock = itertools.count(1)
_last_looks: weakref.WeakKeyDictionary[nn.Module, _Look] = weakref.WeakKeyDictionary()
native.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def checked_kv_dtype(given: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = KV_DTYPES.get(str(given), given)
    if dtype is not None and dtype not in KV_DTYPES.values():
        raise ValueError(f"kv_dtype must be one of {', '.join(KV_DTYPES)}, not {given!r}.")
    return dtype


def plan_key(model: Any, options: Options, kv_dtype: torch.dtype | None) -> str:
    """`model` is its description, or the files that it is built from."""
    rank = None
    if options.mesh is not None:
        from fxlathe.backends.mesh.shard import rank_in  # Slow to import.

        rank = options.mesh.shape, rank_in(options.mesh)
    return fingerprint.digest(model, options, kv_dtype, rank)


def _kind_of_runner(plan: StepPlan) -> type[Runner]:
    if plan.device.type == "cpu":
        return Runner
    from fxlathe.generation.gpu.runner import GpuRunner  # Slow to import.

    return GpuRunner


def engine_on(plan: StepPlan, tensors: Mapping[str, Tensor], owner: Any, *models: Any) -> Engine:
    if plan.ranks is not None:
        from fxlathe.generation.ranks import RankRunner  # Slow to import.

        # Never shared: which threads meet in a step is chance, and would differ between ranks.
        return Engine(RankRunner(plan, tensors, owner, *models))
    if (engine := _running.get(owner)) is None:
        engine = Engine(_kind_of_runner(plan)(plan, tensors, owner, *models))
        if not plan.whole:  # Such a step may keep values in the model's buffers.
            _running[owner] = engine
    return engine


def kv_dtype_of(model: Any, given: Any) -> torch.dtype:
    # float16 is finer, but a bfloat16 model may need its own type's range.
    default = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float16
    return checked_kv_dtype(given) or default


def engine_for(model: nn.Module, kv_dtype: torch.dtype, call: "LearntCall") -> Engine:
    """For the steps after a prompt that the model reads itself. May raise `UntraceableError`."""
    with _lock:
        return _engine(original_module(model), compiled_options(model), kv_dtype, call)


def engine_of(model: nn.Module, kv_dtype: Any = None) -> Engine | str:
    """The model's engine for text, or else why it has none."""
    root = original_module(model)
    kv_dtype, asked = kv_dtype_of(root, kv_dtype), next(_clock)
    with _lock:
        # Looking a model over takes as long as several steps. One look serves all who had asked.
        began, looked_for, found = _last_looks.get(model, (0, None, lambda: None))
        if began > asked and looked_for == kv_dtype and (engine := found()):
            return engine
        try:
            began, engine = next(_clock), _engine(root, compiled_options(model), kv_dtype)
        except UntraceableError as error:
            return str(error)
        if _running.get(engine.runner.owner) is engine:
            _last_looks[model] = began, kv_dtype, weakref.ref(engine)
        return engine


def _engine(
    model: nn.Module, options: Options, kv_dtype: torch.dtype, call: "LearntCall | None" = None
) -> Engine:
    tensors = fingerprint.tensors_of(model)
    offloaded = hasattr(model, "hf_device_map")  # Such weights are fetched as they are needed.
    if not offloaded and (empty := next((n for n, t in tensors.items() if t.is_meta), None)):
        raise ValueError(f"{empty} is on the meta device. Load the model's weights first.")
    device, *others = {tensor.device for tensor in tensors.values()} or [torch.device("cpu")]
    if others:
        raise UntraceableError("it is on several devices")
    if device.type != "cpu" and (why := gpu.why_no_kernels(device)):
        raise UntraceableError(f"there are no kernels for {device}: {why}")
    if any(t.is_floating_point() and t.dtype not in native.DTYPES for t in tensors.values()):
        raise UntraceableError("it has tensors of a float type that the kernels do not take")
    check_hooks(model)
    key, plan = _plan(model, options, kv_dtype, call)
    # The same object for as long as the weights are alive and unchanged.
    weights = store.identities.get(None, list(tensors.values()), object)
    engine = engine_on(
        plan, tensors, owner := (key, *plan.sources["digests"].items(), weights), model
    )
    # Its CUDA graphs are slow to make. It goes with the buffers, which `model.to` replaces.
    if device.type != "cpu" and any(type(x) is Tensor for x in tensors.values()):
        store.bindings.get(key, list(tensors.values()), lambda: engine, state=owner)
    return engine


def _plan(
    model: nn.Module, options: Options, kv_dtype: torch.dtype, call: "LearntCall | None"
) -> tuple[str, StepPlan]:
    parts = fingerprint.parts_of(model)
    # What an earlier `model.generate` has left in a call's attributes is not read.
    described = fingerprint.describe(model, parts, call.attributes if call else frozenset())
    key = plan_key((described, call), options, kv_dtype)
    plan = plan_cache.find(key)
    if plan is not None and sources.unchanged(plan.sources, parts):
        return key, plan
    if key in _untraceable and sources.unchanged(_untraceable[key][1], parts):
        raise UntraceableError(_untraceable[key][0])
    recorder = sources.Recorder()
    from fxlathe.generation import tracing  # Slow to import.

    try:
        with sources.no_collections():  # Nearly all that a trace makes lives until its end.
            plan = tracing.trace_step(model, options, kv_dtype, recorder, call)
    except UntraceableError as error:
        _untraceable[key] = str(error), recorder.sources(model)
        raise
    plan_cache.keep(key, plan)
    return key, plan
