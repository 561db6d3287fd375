"""Every private name of torch that fxlathe uses, so that an upgrade has one stop.

Dynamo is slow to import, so only the functions that need it import it.
"""

import contextlib
import inspect
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._library import autograd
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_impls import fast_detach as fast_detach
from torch._subclasses.fake_tensor import FakeCopyMode
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_C: Any = torch._C

# Modules. The tables are a module's own, not copies, and hold None for a name without a value.

parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
non_persistent_of: Callable[[nn.Module], set[str]]
non_persistent_of = operator.attrgetter("_non_persistent_buffers_set")

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
"""The keys of those tables in `vars(module)`."""

TENSOR_ORIGINS = {"_base", "_is_view", "_version", "_cdata", "is_inference", "is_leaf", "grad"}
TENSOR_ORIGINS |= {"data_ptr", "const_data_ptr", "storage", "untyped_storage", "is_set_to"}
"""The attributes that tell where a tensor came from, or where it lies."""

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `module(...)` calls in place of its hooks and `forward`, unless it is None."""

ORIGINAL_MODULE = "_orig_mod"
"""The child in which `torch.compile(module)` keeps `module`."""


def hooks_of(module: nn.Module, *, backward: bool = False) -> list[Callable[..., Any]]:
    """A module's own hooks: those before `forward`, those after it and, if asked, backward's."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if backward:
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    return hooks


def has_global_forward_hooks() -> bool:
    modules = nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def call_uncompiled(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's hooks and `forward`."""
    return self._call_impl(*args, **kwargs)


# Tensors.

grouped_mm = torch._grouped_mm
new_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
shares_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor


def _const_data_ptr(tensor: Tensor) -> int:
    """For torch 2.11, which lacks the method."""
    start: int = _C._data_address(tensor)
    return start and start + int(tensor.storage_offset()) * tensor.itemsize


address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _const_data_ptr)
"""`data_ptr`, for code that only reads."""


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken of; any other as it is."""
    return tensor if tensor._base is None else tensor._base


def has_plain_storage(tensor: Tensor) -> bool:
    """Not if it is sparse, or a subclass that answers ops itself."""
    python = _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
    return tensor.layout == torch.strided and not python


def mark_copy_on_write(tensor: Tensor) -> None:
    """Copies nothing. Memory that torch did not allocate, or shares, stays without a mark."""
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())


def tensors_on(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Less the Python object.


def move_to(tensor: Tensor, memory: torch.UntypedStorage) -> torch.UntypedStorage:
    """Moves a tensor that is alone on its storage, and returns the memory that it has left."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(memory)
        return memory
    # torch 2.11 can only give the tensor another storage.
    with torch.inference_mode(tensor.is_inference()):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        tensor.data = empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return storage


# Ops and graphs.

schema_of: Callable[[Any], torch.FunctionSchema] = operator.attrgetter("_schema")
is_erased: Callable[[fx.Node], bool] = operator.attrgetter("_erased")
codegen_of: Callable[[fx.Graph], Any] = operator.attrgetter("_codegen")

# The targets of nodes that Dynamo and export write.
fused_encoder_layer = torch._transformer_encoder_layer_fwd
set_grad_enabled = _C._set_grad_enabled
log_api_usage = _C._log_api_usage_once
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast: Callable[..., None] = torch.amp.autocast_mode._exit_autocast
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode
exit_inference_mode = torch.autograd.grad_mode._exit_inference_mode


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of `op` writes to."""
    if not op._schema.is_mutable:
        return []
    given = [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(op._schema.arguments)
        if formal.is_write
    ]
    return [each for each in tree_leaves(given) if each is not None]


def autograd_kernel(op: Any, setup_context: Any, backward: Any) -> Callable[..., Any]:
    """The kernel that `torch.library.register_autograd` makes. It takes a key set first."""
    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def mark_as_parameter(fake: Any) -> None:
    """Has a fake tensor pass for an `nn.Parameter`."""
    fake._is_param = True


def symbolic_mode() -> FakeTensorMode:
    """Fake tensors as export has them. An `assert` on a size that depends on data is put off."""
    from torch._functorch import config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Sizes(ShapeEnv):
        def _get_user_frame(self) -> Any:
            """Torch's own imports 400 modules, to learn the names of their files."""
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "torch":
                frame = frame.f_back
            return frame

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=Sizes(trace_asserts=True), allow_non_fake_inputs=True)
    mode.cache_enabled = False  # With symbolic sizes, filling it costs more than it saves.
    return mode


def new_size(shape_env: Any, name: str, example: int, least: int, most: int | None) -> Any:
    """A `SymInt` with a symbol of its own."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = shape_env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    shape_env.constrain_symbol_range(symbol, least, most or shape_env.var_to_range[symbol].upper)
    return shape_env.create_symintnode(symbol, hint=example)


def size_hint(size: Any) -> int:
    """A size in the traced example, or a guess if it depends on data. This adds no guard."""
    from torch.fx.experimental import symbolic_shapes

    shapes: Any = symbolic_shapes
    if hasattr(shapes, "optimization_hint"):
        return int(shapes.optimization_hint(size))
    return int(shapes.size_hint(size, fallback=8192))  # torch 2.11, with the later ones' guess.


def as_function(expressions: Sequence[Any]) -> Callable[[Mapping[Any, int]], list[Any]]:
    """Evaluates torch's sympy expressions for given values of the symbols, and quickly."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    text = ", ".join(PythonPrinter().doprint(each) for each in expressions)
    code, scope = compile(f"[{text}]", "<sizes>", "eval"), dict(SYMPY_INTERP)
    return lambda values: eval(code, scope, {x.name: value for x, value in values.items()})


assume: Callable[[Any], None] = torch._check
"""Tells a trace what holds of a size that depends on data. Its graph then asserts that."""


def cpu_backend_of(process_group: Any) -> Any:
    """None if it has none, as a group for NCCL alone."""
    cpu = torch.device("cpu")
    return process_group._get_backend(cpu) if cpu in process_group._device_types else None


# Modes.

autocasts: Callable[[], bool] = _C._is_any_autocast_enabled
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
below_autograd = _C._AutoDispatchBelowADInplaceOrView
without_autocast = _C._DisableAutocast
without_torch_function = _C.DisableTorchFunctionSubclass


def _redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """For torch 2.11, which lacks it: a copy of the Python function, blind to overrides."""
    blind = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    scope = function.__globals__ | blind
    return FunctionType(function.__code__, scope, None, function.__defaults__)(*args, **kwargs)


redispatch: Callable[..., Any] = getattr(torch.overrides, "redispatch_function", _redispatch)
"""From `__torch_function__`, runs a function's own code, whose calls can be overridden again."""


def has_active_mode() -> bool:
    """Whether a mode, such as a counter of operations, is to see each op of this thread."""
    functions = (_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack()))
    watching = any(type(mode).__name__ != "DeviceContext" for mode in functions)
    return watching or _C._len_torch_dispatch_stack() > 0


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def saved_dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes contexts in which just those dispatch keys are excluded that are excluded now."""
    excluded = _C._dispatch_tls_local_exclude_set()
    return lambda: _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def _hub_kernels_for_each_thread() -> Iterator[None]:
    """Under the process's flag for compiling, Hugging Face's `kernels` shares one variable among
    all threads, which breaks a model that another is running. Only Dynamo needs that.
    """
    names = getattr(sys.modules.get("kernels._internals.layer.layer"), "__dict__", {})
    shared: Any = names.get("_ACTIVE_KERNEL_FUNCS")
    if not hasattr(shared, "context_var"):
        yield
        return
    names["_ACTIVE_KERNEL_FUNCS"] = shared.context_var
    try:
        yield
    finally:
        names["_ACTIVE_KERNEL_FUNCS"] = shared


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Has code take the paths that it would take for a compiler."""
    compiler: Any = torch.compiler
    with _hub_kernels_for_each_thread():
        before, compiler._is_compiling_flag = compiler._is_compiling_flag, True
        try:
            yield
        finally:
            compiler._is_compiling_flag = before


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    """As for export, `max`, `min`, an index and a convolution assume nothing of symbolic sizes."""
    from torch._export import non_strict_utils, utils

    with contextlib.ExitStack() as stack:
        backend: Any
        for backend in (torch.backends.mkldnn, torch.backends.nnpack):
            stack.callback(backend.set_flags, *backend.set_flags(False))
        stack.enter_context(_hub_kernels_for_each_thread())
        stack.enter_context(utils._compiling_state_context())
        stack.enter_context(non_strict_utils._override_builtin_ops())
        stack.enter_context(non_strict_utils._NonStrictTorchFunctionHandler())
        yield


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Runs code on fake tensors, as for a compiler. A deep copy of a real one is fake too."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with as_if_compiling(), mode, FakeCopyMode(mode):
        yield


# Dynamo.


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def dynamo() -> Any:
    """The package itself, for the hooks in `backends/dynamo/`, which use its tracer's objects."""
    import torch._dynamo.symbolic_convert

    return torch._dynamo


def dynamo_can_read(graph: fx.Graph) -> bool:
    """On torch 2.11 it fails on the nodes that switch autocast, though it writes them itself."""
    switches = graph.find_nodes(op="call_function", target=enter_autocast)
    return not switches or torch.__version__ >= "2.13"


def within_this_step() -> None:
    """Call it before a compiled function that another one runs.

    Each call of one starts a new step for Inductor's CUDA graphs, which then reuse the memory of
    earlier results. After a graph break those are still needed.
    """
    from torch._dynamo.mutation_guard import GenerationTracker

    GenerationTracker.generation -= 1


def mark_static_address(tensor: Tensor) -> None:
    """Or else a CUDA graph copies the tensor at each call."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch on a GPU."""
    if targets:
        torch._foreach_copy_(targets, sources)


def dynamo_logs() -> bool:
    """Whether `TORCH_LOGS`, `TORCH_TRACE` or `set_logs` asks for anything."""
    logs = torch._logging._internal
    state = logs.log_state
    return bool(state.log_qname_to_level or state.artifact_names or os.getenv(logs.TRACE_ENV_VAR))


def tracer_state() -> Callable[[], bool]:
    """A test that the modes which Dynamo guards, such as gradients and autocast, are as now."""
    check: Callable[[], bool] = _C._dynamo.guards.GlobalStateGuard().check
    return check


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """While one thread holds it, Dynamo compiles on no other."""
    from torch._dynamo import convert_frame

    return convert_frame.compile_lock


def never_compiled(function: Callable[..., Any]) -> None:
    """Has Dynamo run `function` and all that it calls as it is, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def original_module(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile(module)` returns; any other module as it is."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    while eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def _is_compile_wrapper(code: Any) -> bool:
    """Whether this is the code of the functions that `torch.compile` returns."""
    return bool(code.co_qualname == "_TorchDynamoContext.__call__.<locals>.compile_wrapper")


def compiled_modules() -> list[nn.Module]:
    """The module whose compiled call is running, or else those that the compiled function sees."""
    frame = inspect.currentframe()
    while frame is not None and not _is_compile_wrapper(frame.f_code):
        frame = frame.f_back
    if frame is None:
        return []
    called = frame.f_locals
    function = inspect.unwrap(called["fn"], stop=lambda each: hasattr(each, "__self__"))
    candidates: list[Any] = [getattr(function, "__self__", function)]
    if inspect.isfunction(function):
        scope = inspect.getclosurevars(function)
        for values in (called["kwargs"], scope.nonlocals, scope.globals):
            candidates += values.values()
        candidates += called["args"]
    modules = (each for each in candidates if isinstance(each, nn.Module))
    return list({id(module): module for module in map(original_module, modules)}.values())


def compiled_backend(module: nn.Module) -> tuple[Any, Any]:
    """The backend and the options that `module` was compiled with, or two Nones."""
    call: Any = module.forward if ORIGINAL_MODULE in module._modules else module._compiled_call_impl
    while inspect.isfunction(call) and not _is_compile_wrapper(call.__code__):
        call = getattr(call, "__wrapped__", None) or getattr(call, "compiled", None)
    scope = inspect.getclosurevars(call).nonlocals if inspect.isfunction(call) else {}
    return backend_of(getattr(scope.get("self"), "callback", None))


def backend_of(wrapper: Any) -> tuple[Any, Any]:
    """The same, from one of the wrappers that Dynamo puts around a backend."""
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "compiler_fn", None), getattr(wrapper, "kwargs", {}).get("options")


def compile_apart(function: Callable[..., Any], recompile_limit: int, **settings: Any) -> Any:
    """`torch.compile`, with a limit on recompiles that other compiled functions do not use up.

    torch 2.11 counts them all together, so there only Dynamo's much higher overall limit holds.
    """
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings.update(isolate_recompiles=True, recompile_limit=recompile_limit)
        return torch.compile(function, **settings)
    call, config = torch.compile(function, **settings), dynamo().config
    if call is not function:  # As it is when Dynamo is switched off.
        context = inspect.getclosurevars(call).nonlocals["self"]
        converter = context.callback._torchdynamo_orig_backend

        class Unlimited(type(converter)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                with config.patch(recompile_limit=config.accumulated_recompile_limit):
                    return super().__call__(*args, **kwargs)

        converter.__class__ = Unlimited
    return call


def compiled_call_for(call: Any, twin: nn.Module) -> Any:
    """A module's compiled `call`, for its twin. The two share their graphs."""
    while inspect.isfunction(call) and not _is_compile_wrapper(call.__code__):
        call = getattr(call, "__wrapped__", None)
    if inspect.isfunction(call):
        scope = inspect.getclosurevars(call).nonlocals
        return scope["self"](
            compiled_call_for(inspect.unwrap(scope["fn"], stop=inspect.ismethod), twin)
        )
    return call and call.__func__.__get__(twin)


@contextlib.contextmanager
def collected_graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """A list that, after the block, has the file and line and the reason of each break in it."""
    from torch._dynamo.utils import graph_break_reasons

    known, found = len(graph_break_reasons), list[tuple[str, str]]()
    yield found
    for each in graph_break_reasons[known:]:
        lines = [f"{frame.filename}:{frame.lineno}" for frame in each.user_stack] or ["unknown"]
        found.append((lines[-1], _first_line(each.reason)))


def graph_break_after(gm: fx.GraphModule) -> str | None:
    """The reason for the graph break that ends one of Dynamo's graphs, if one does."""
    ending: Any = getattr(gm, "compile_subgraph_reason", None)
    return _first_line(ending.reason) if ending and ending.graph_break else None


def _first_line(reason: object) -> str:
    return str(reason).strip().partition("\n")[0]


def source_of(node: fx.Node) -> str:
    """Where Dynamo found an input of its graph, as in `L['self'].weight`; else the node's name."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return str(source.name) if source else node.name


def tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments are distinct, and like `tensors` in all that Dynamo guards."""
    check: Callable[..., bool] = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


Path = tuple[str | None, ...]
"""From one value to another: None takes an object's `__dict__`, and a string takes an item."""


class PendingGuard(NamedTuple):
    """A guard that Dynamo has collected and not yet built."""

    root: Any
    """Dynamo's name for the value from which `path` leads to the one that is guarded."""
    path: Path
    kind: str
    attribute: str | None
    is_static: bool
    """Whether it is on a tensor whose sizes and strides are all fixed."""
    original: Any


def _without_dict_tags(builder: Any, _: Any) -> None:
    """Dynamo settles whether to skip a tensor's guards when it first lays the path to it."""
    builder.guard_manager.find_tag_safe_roots = lambda: None
    with torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False):
        for guard in sorted(builder.check_fn_manager.output_graph.guards):
            if guard.create_fn_name() == "TENSOR_MATCH":
                builder.get_guard_manager(guard)


class PendingFrame:
    """The frame for which Dynamo is calling a backend."""

    def __init__(self, output: Any) -> None:
        self._output, self._sources = output, torch._dynamo.source

    @classmethod
    def current(cls) -> "PendingFrame | None":
        tracing = sys.modules.get("torch._dynamo.symbolic_convert")
        translator = tracing and getattr(tracing.tls, "current_tx", None)
        return cls(translator.output) if translator and not translator.output.export else None

    def takes_other_guards(self) -> bool:
        """Not if Dynamo is to pickle them."""
        return not (torch._dynamo.config.caching_precompile or self._output.package is not None)

    def skip_no_guards(self) -> None:
        """By dict tags, torch 2.11 skips the guards on weights and modules in an intact dict."""
        if torch.__version__ < "2.13" or torch._dynamo.config.use_recursive_dict_tags_for_guards:
            first = self._sources.LocalSource("")  # Guards are built from the shortest name on.
            self._output.guards.add(first.make_guard(_without_dict_tags))

    def is_settled_float(self, node: fx.Node) -> bool:
        """Whether a graph's input is a module's float that has never had another value."""
        from torch._dynamo import pgo

        argument = node.meta.get("grapharg")
        if not (argument and argument.pass_arg_as_tensor and argument.source):
            return False
        if not argument.source.guard_source.is_unspecialized_nn_module():
            return False
        seen = pgo.get_code_state()[pgo.CodeId.make(self._output.root_tx.f_code)].automatic_dynamic
        return argument.source.name in seen and type(seen[argument.source.name].scalar) is float

    def guards(self) -> Iterator[PendingGuard]:
        for guard in self._output.guards:
            form = self._output.input_source_to_sizes_strides.get(guard.originating_source)
            static = bool(form) and all(type(n) is int for n in (*form["size"], *form["stride"]))
            attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
            root, path = self._split(guard.originating_source, ())
            yield PendingGuard(root, path, guard.create_fn_name(), attribute, static, guard)

    def _split(self, source: Any, path: Path) -> tuple[Any, Path]:
        kinds = self._sources
        if isinstance(source, kinds.NNModuleSource):
            return self._split(source.base, path)
        if isinstance(source, kinds.AttrSource):
            return self._split(source.base, (None, source.member, *path))
        is_item = type(source) in (kinds.GetItemSource, kinds.DictGetItemSource)
        if is_item and type(source.index) is str:
            return self._split(source.base, (source.index, *path))
        return source, path

    def value_of(self, root: Any) -> Any:
        """That of a variable, or of an item of a tuple such as a decorator's `*args`; else None."""
        if type(root) is self._sources.LocalSource:
            return self._output.local_scope.get(root.local_name)
        if type(root) is self._sources.GetItemSource and type(root.index) is int:
            items = self.value_of(root.base)
            return items[root.index] if type(items) is tuple else None
        return None

    def guard_hooks(self) -> None:
        """Requires that a table of hooks that is empty stays so. By default Dynamo assumes it."""
        from torch._dynamo.guards import GuardBuilder

        guards = self._output.guards
        assumed = [g for g in guards if g.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]
        switches = self._output.graph.find_nodes(op="call_function", target=set_grad_enabled)
        gradients = torch.is_grad_enabled() or any(node.args[0] for node in switches)
        # Each table costs every call a cache miss. A hook that takes keywords is in these too.
        names: tuple[str, ...] = ("_forward_hooks", "_forward_pre_hooks")
        names += ("_backward_hooks", "_backward_pre_hooks") if gradients else ()
        tables = [guard.originating_source for guard in assumed if guard.name.endswith(names)]
        if assumed:
            module = self._output.root_tx.import_source("torch.nn.modules.module")
            tables += [self._sources.AttrSource(module, f"_global{name}") for name in names]
        for guard in assumed:
            guards.inner.discard(guard)
        for table in tables:
            guards.add(table.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)

    def replace(
        self, guards: Sequence[PendingGuard], build: Callable[[Any], Any], reason: str
    ) -> None:
        """Drops `guards` for one test of the root that they share. `reason` explains a recompile.

        `build` makes the test from the root's value, when Dynamo builds its own.
        """

        def flat_check(builder: Any, guard: Any) -> None:
            test = build(builder.get(guard))
            builder.get_guard_manager(guard).add_lambda_guard(test, [reason], None)

        for guard in guards:
            self._output.guards.inner.discard(guard.original)
        self._output.guards.add(guards[0].root.make_guard(flat_check))
