"""Each of torch's private names means what fxlathe takes it to."""

import contextlib
import copy
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxlathe.kernels import torch_private as private
from fxlathe.passes.values import expression

aten = torch.ops.aten


def test_the_tables_are_the_modules_own():
    module, weight, buffer = nn.Linear(2, 2, bias=False), nn.Parameter(torch.ones(1)), torch.ones(1)
    assert private.parameters_of(module) == {"weight": module.weight, "bias": None}
    private.parameters_of(module)["weight"] = weight
    private.buffers_of(module)["buffer"] = buffer
    private.children_of(module)["child"] = child = nn.ReLU()
    assert module.weight is weight and module.buffer is buffer and module.child is child
    private.non_persistent_of(module).add("buffer")
    assert list(module.state_dict()) == ["weight"]
    keys = (private.PARAMETERS, private.BUFFERS, private.CHILDREN)
    assert [next(iter(vars(module)[key])) for key in keys] == ["weight", "buffer", "child"]


def test_a_tensors_origins_are_its_attributes():
    assert {*dir(torch.Tensor), "const_data_ptr"} >= private.TENSOR_ORIGINS  # 2.11 lacks that one.


def test_hooks_are_found():
    module, hooks = nn.ReLU(), [lambda *_: None for _ in range(4)]
    module.register_forward_hook(hooks[1], with_kwargs=True)
    module.register_forward_pre_hook(hooks[0])
    module.register_full_backward_hook(hooks[3])
    module.register_full_backward_pre_hook(hooks[2])
    assert (private.hooks_of(module), private.hooks_of(module, backward=True)) == (hooks[:2], hooks)
    for when in ("forward", "forward_pre"):
        assert not private.has_global_forward_hooks()
        with getattr(nn.modules.module, f"register_module_{when}_hook")(hooks[0]):
            assert private.has_global_forward_hooks()


def test_the_compiled_call_stands_in_front_of_hooks_and_forward():
    module = nn.Identity()
    module.register_forward_hook(lambda module, inputs, y: -y)
    assert getattr(module, private.COMPILED_CALL) is None
    setattr(module, private.COMPILED_CALL, str)
    assert (module(1), private.call_uncompiled(module, 1)) == ("1", -1)


@pytest.mark.parametrize(
    ("method", "action"),
    [
        ("_apply", nn.Module.double),
        ("_save_to_state_dict", nn.Module.state_dict),
        ("_load_from_state_dict", lambda module: module.load_state_dict({})),
    ],
)
def test_torch_calls_the_methods_that_compressed_modules_override(method, action):
    calls = []
    action(nn.Sequential(type("Child", (nn.Module,), {method: lambda *_: calls.append(1)})()))
    assert calls == [1]


def test_the_backend_is_known_while_dynamo_traces():
    def backend(gm, inputs):
        output = private.dynamo().symbolic_convert.InstructionTranslator.current_tx().output
        found.append(private.backend_of(output.compiler_fn))
        return gm

    found = []
    torch.compile(lambda x: -x, backend=backend)(torch.ones(1))
    assert found == [(backend, None)]


def test_the_tracers_state_includes_gradients_and_autocast():
    unchanged = private.tracer_state()
    for mode in (torch.no_grad, lambda: torch.autocast("cpu")):
        with mode():
            assert not unchanged()
        assert unchanged()


def test_a_request_for_logs_is_seen():
    torch._logging.set_logs(side_effects=True)
    asked = private.dynamo_logs()
    torch._logging.set_logs()
    assert asked and not private.dynamo_logs()


def test_what_a_module_was_compiled_with():
    def backend(gm, inputs, options):
        return gm

    module, options = nn.ReLU(), {"a": 1}
    assert private.compiled_backend(module) == (None, None)
    wrapped = torch.compile(module, backend=backend, options=options)
    assert private.original_module(wrapped) is getattr(wrapped, private.ORIGINAL_MODULE) is module
    assert private.dynamo_is_loaded()
    module.compile(backend=backend, options=options)
    assert private.compiled_backend(wrapped) == (backend, options)
    assert private.compiled_backend(module) == (backend, options)


def test_a_twin_runs_the_graphs_of_a_compiled_call_on_its_own_weights():
    graphs, x = [], torch.ones(2)
    module, twin = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    call = private.compile_apart(
        types.MethodType(lambda self, x: self[0](x), module),
        recompile_limit=8,
        backend=lambda gm, _: graphs.append(gm) or gm,
    )
    assert not torch.equal(call(x), twin(x))
    assert torch.equal(private.compiled_call_for(call, twin)(x), twin(x)) and len(graphs) == 1
    leaves, spec = private.tree_flatten({"a": (x, 1)})
    assert private.tree_unflatten(leaves[::-1], spec) == {"a": (1, x)}


def test_views_and_writes():
    x = torch.zeros(4)
    view, before = x[1:], private.version_of(x)
    assert private.base_of(view) is private.base_of(x) is x
    assert private.shares_memory(view, x) and not private.shares_memory(x.clone(), x)
    view += 1
    assert private.version_of(x) == before + 1
    with torch.inference_mode():
        assert private.version_of(torch.zeros(1).add_(1)) == 0
    assert private.tensors_on(x.untyped_storage()) == 2


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("moved_in_inference", [False, True])
def test_a_tensor_moves_to_other_memory(made_in_inference, moved_in_inference):
    with torch.inference_mode(made_in_inference):
        x = nn.Parameter(torch.zeros(0).set_(torch.zeros(6).untyped_storage(), 1, (2,), (3,)))
    version, address = private.version_of(x), x.untyped_storage().data_ptr()
    with torch.inference_mode(moved_in_inference):
        left = private.move_to(x, torch.arange(6.0).untyped_storage())
    assert x.tolist() == [1, 4] and left.data_ptr() == address
    assert (private.version_of(x), x.is_inference()) == (version, made_in_inference)
    assert x.requires_grad and private.tensors_on(x.untyped_storage()) == 1


def test_the_address_to_read_is_that_to_write():
    x = torch.zeros(4, 4, dtype=torch.float16)
    for tensor in (x, x[1:, 2:], x.view(torch.uint8)[3], torch.zeros(0), x.to("meta")):
        assert private.address_of(tensor) == tensor.data_ptr()


def test_a_read_keeps_the_copy_on_write_mark_and_a_write_clears_it():
    x = torch.zeros(4)
    private.mark_copy_on_write(x)
    address = private.address_of(x)
    assert x.sum() == 0 and private.is_copy_on_write(x)
    x.data[0] = 1
    assert not private.is_copy_on_write(x) and x.data_ptr() == address


def test_a_wrapper_has_no_plain_storage_and_its_torch_function_can_be_passed():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)
        __torch_function__ = classmethod(lambda *_: "answered")

    wrapper, plain = private.new_wrapper(Wrapper, (2, 3)), torch.ones(1)
    assert wrapper.numel() == "answered"
    with private.without_torch_function():
        assert wrapper.numel() == 6 and not private.has_plain_storage(wrapper)
    assert private.has_plain_storage(plain) and not private.has_plain_storage(plain.to_sparse())


def test_the_public_grouped_product_reaches_a_subclass_by_its_private_name():
    class Seeing(torch.Tensor):
        __torch_function__ = classmethod(lambda cls, function, *_: function)

    x = torch.ones(2, 2)
    assert nn.functional.grouped_mm(x, x.as_subclass(Seeing)) is private.grouped_mm


def test_a_function_that_is_dispatched_again_shows_the_ops_inside_it():
    class Seeing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.tensordot:
                return private.redispatch(function, types, args, kwargs)
            if function.__name__ == "tensordot":
                return "the op"
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(2, 2)
    assert torch.tensordot(x, x.as_subclass(Seeing), dims=1) == "the op"


def test_schemas_and_what_an_op_writes():
    a, b, c = torch.zeros(3, 1)
    assert [each.name for each in private.schema_of(aten.mm.default).arguments] == ["self", "mat2"]
    assert private.written_by(aten.add.Tensor, (a, b), {}) == []
    for op, args, kwargs, expected in (
        (aten.add.out, (a, b), {"out": c}, [c]),
        (aten._foreach_add_.Scalar, ([a, b], 1), {}, [a, b]),
    ):
        assert list(map(id, private.written_by(op, args, kwargs))) == list(map(id, expected))


def test_erased_nodes_and_a_graphs_calling_convention():
    graph, codegen = fx.Graph(), fx.graph.CodeGen()
    kept, erased = graph.placeholder("x"), graph.placeholder("y")
    graph.erase_node(erased)
    graph.set_codegen(codegen)
    assert private.is_erased(erased) and not private.is_erased(kept)
    assert private.codegen_of(graph) is codegen


def test_the_nodes_with_which_dynamo_switches_modes():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode():
            return x + 1

    targets = set()

    def backend(gm, inputs):
        targets.update(node.target for node in gm.graph.nodes)
        return gm

    torch.compile(function, backend=backend, fullgraph=True)(torch.ones(1))
    assert targets >= {private.set_grad_enabled, private.enter_autocast, private.exit_autocast}
    assert targets >= {private.enter_inference_mode, private.exit_inference_mode}


@pytest.mark.parametrize("enabled", [False, True])
def test_dynamo_reads_its_own_graph_where_it_is_said_to(enabled):
    def function(x):
        with torch.autocast("cpu") if enabled else contextlib.nullcontext():
            return x @ x

    x = torch.ones(2, 2)
    (gm,) = while_compiling(lambda gm: gm, function, x)
    assert private.dynamo_can_read(gm.graph) or enabled
    if private.dynamo_can_read(gm.graph):
        gm.recompile()
        assert torch.compile(gm.forward, backend="eager")(x)[0].dtype == function(x).dtype


def test_modes():
    x, seen = torch.ones(2, 2), []
    with torch.autocast("cpu"):
        assert private.autocasts()
        with private.without_autocast():
            assert (x @ x).dtype == torch.float32 and not private.autocasts()
    with forward_ad.dual_level():
        assert private.in_forward_mode()
    torch.vmap(lambda row: seen.append(private.in_func_transform()) or row)(x)
    assert seen == [True] and not private.in_func_transform() and not private.in_forward_mode()
    with private.shapes_only():
        assert torch.compiler.is_compiling() and isinstance(x + 1, private.FakeTensor)
        assert isinstance(copy.deepcopy(x), private.FakeTensor)
    assert not torch.compiler.is_compiling()


def test_dispatch_keys_are_taken_away_and_put_back():
    x, callers_keys = torch.ones(1, requires_grad=True), private.saved_dispatch_keys()
    with private.below_autograd():
        assert not (x * 2).requires_grad
        with callers_keys():
            assert (x * 2).requires_grad


def test_a_groups_cpu_backend_is_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert isinstance(private.cpu_backend_of(dist.group.WORLD), dist.ProcessGroupGloo)
    finally:
        dist.destroy_process_group()


def test_fake_tensors_have_shapes_that_the_python_dispatcher_keeps_symbolic():
    mode = private.FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.ones(3, 5), static_shapes=False)
    with mode, private.enable_python_dispatcher():
        y, alias = x @ x.T, private.fast_detach(mode, x)
    assert isinstance(y, private.FakeTensor) and isinstance(y.shape[0], torch.SymInt)
    assert alias is not x and alias.untyped_storage() is x.untyped_storage()
    with private.as_if_compiling():
        assert torch.compiler.is_compiling()


@pytest.mark.parametrize("tracing", [private.as_if_compiling, private.as_if_exporting])
def test_a_trace_keeps_its_hub_kernels_from_other_threads(tracing):
    layer = pytest.importorskip("kernels._internals.layer.layer")
    with tracing(), ThreadPoolExecutor(1) as pool:
        token = layer._ACTIVE_KERNEL_FUNCS.set({})
        seen = pool.submit(layer._ACTIVE_KERNEL_FUNCS.get).result()
    layer._ACTIVE_KERNEL_FUNCS.reset(token)
    assert seen is None and layer._ACTIVE_KERNEL_FUNCS.get() is None


def test_a_dispatch_mode_sees_overloads_and_their_nested_arguments():
    class Doubling(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert isinstance(op, private.OpOverload) and len(private.tree_leaves(args)) == 2
            return op(*private.tree_map_only(torch.Tensor, lambda x: 2 * x, args))

    x = torch.ones(1)
    with Doubling():
        y = torch.cat([x, x])
        assert private.has_active_mode()
    with torch.overrides.BaseTorchFunctionMode():
        assert private.has_active_mode()
    with torch.device("cpu"):
        assert not private.has_active_mode()
    assert y.tolist() == [2, 2]
    assert private.tree_map(max, (1, [4]), (2, [3])) == (2, [4])


def test_an_autograd_kernel_takes_the_keys_first():
    library = torch.library.Library("fxlathe_test", "FRAGMENT")
    op = getattr(torch.ops.fxlathe_test, library.define("times(Tensor x, int n) -> Tensor")).default

    def remember(ctx, inputs, output):
        ctx.n = inputs[1]

    kernel = private.autograd_kernel(op, remember, lambda ctx, grad: (grad * ctx.n + 1, None))
    library.impl("times", torch.mul, "CPU")
    library.impl("times", kernel, "Autograd", with_keyset=True)
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(op(x, 3), x) == (4,)


def while_compiling(observe, function, *args, **settings):
    """What `observe` makes of each graph, when Dynamo calls it as a backend would be."""
    seen = []

    def backend(gm, inputs):
        seen.append(observe(gm))
        return gm

    torch.compiler.reset()
    torch.compile(function, backend=backend, **settings)(*args)
    return seen


def targets(gm):
    return {node.target for node in gm.graph.nodes}


@torch.no_grad()
def test_the_nodes_of_a_fused_encoder_layer_and_of_logged_usage():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()

    def function(x):
        torch._C._log_api_usage_once("fxlathe")
        return layer(x)

    (found,) = while_compiling(targets, function, torch.ones(1, 2, 4))
    assert found >= {private.fused_encoder_layer, private.log_api_usage}


def test_graph_breaks_have_a_line_and_a_reason():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    with private.collected_graph_breaks() as breaks:
        reason, last = while_compiling(private.graph_break_after, function, torch.ones(1))
    assert "graph_break" in reason and last is None
    assert set(breaks) == {(f"{__file__}:{function.__code__.co_firstlineno + 2}", reason)}


def test_dynamo_skips_what_is_never_compiled_and_all_that_it_calls():
    def inner(x):
        return x + 1

    def outer(x):
        return inner(x) + 1

    private.never_compiled(outer)
    assert while_compiling(targets, outer, torch.ones(1)) == []
    assert len(while_compiling(targets, inner, torch.ones(1))) == 1


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factor = nn.Linear(2, 2), 0.5

    def forward(self, x):
        return self.linear(x) * self.factor


def test_a_backend_holds_the_lock_and_finds_its_module_and_its_inputs_sources():
    def observe(gm):
        with ThreadPoolExecutor() as other:
            assert not other.submit(private.compile_lock().acquire, blocking=False).result()
        frame, inputs = private.PendingFrame.current(), gm.graph.find_nodes(op="placeholder")
        settled = {private.source_of(node): frame.is_settled_float(node) for node in inputs}
        return private.compiled_modules(), settled

    module = Scaling()
    ((modules, settled),) = while_compiling(observe, module, torch.ones(2), dynamic=True)
    assert modules == [module] and private.compiled_modules() == []
    assert [source for source in settled if settled[source]] == ["L['self'].factor"]
    assert "L['self']._modules['linear']._parameters['weight']" in settled
    assert private.PendingFrame.current() is None


def test_a_tensor_check_compares_what_dynamo_would_guard():
    x, y = torch.ones(2, 2), torch.ones(2, 2)
    check = private.tensor_check([x, y])
    assert check(y, x) and not any(check(x, other) for other in (x, y.T, y[:1], y.double()))


def test_pending_guards_are_read_replaced_and_added():
    module, path, passes = Scaling(), (None, "_modules", "linear", None, "_parameters", "bias"), [1]

    def backend(gm, inputs):
        frame = private.PendingFrame.current()
        guards = {guard.path: guard for guard in frame.guards()}
        bias, factor = guards[path], guards[None, "factor"]
        assert (bias.kind, bias.is_static) == ("TENSOR_MATCH", True)
        assert graphs or factor.kind == "CONSTANT_MATCH"
        assert "forward" in {guard.attribute for guard in frame.guards()}
        assert frame.takes_other_guards() and frame.value_of(bias.root) is module
        frame.replace([factor], lambda root: lambda other: other is root and bool(passes), "why")
        frame.guard_hooks()
        frame.skip_no_guards()
        graphs.append(gm)
        return gm

    torch.compiler.reset()
    graphs, compiled = [], torch.compile(module, backend=backend)

    def graphs_after_a_call():
        compiled(torch.ones(2))
        return len(graphs)

    assert graphs_after_a_call() == 1
    module.factor = 2.0
    assert graphs_after_a_call() == 1
    with module.linear.register_forward_hook(lambda *_: None):
        assert graphs_after_a_call() == 2
    passes.clear()
    with pytest.raises(Exception, match="Guard failed on the same frame"):
        graphs_after_a_call()


def test_symbolic_sizes_keep_their_range_and_take_assumptions():
    mode = private.symbolic_mode()
    known = mode.shape_env
    size = private.new_size(known, "size", 5, 3, 9)
    with mode, private.as_if_exporting():
        x = torch.empty(size)
        assert torch.compiler.is_exporting() and 3 <= size <= 9
        sizes = max(size, 4), min(size, 6), x[size - 2 :].shape[0], (size + 1) // 2
        found = x.nonzero().shape[0]
        private.assume(found > 0)
        assert found and private.size_hint(found) > 0 and private.size_hint(2 * size) == 10
        exec("assert found != 2")  # Which pytest does not rewrite.
        private.mark_as_parameter(x)
    assert not known.guards and known.num_deferred_runtime_asserts >= 2
    assert isinstance(x, nn.Parameter) and isinstance(max, types.BuiltinFunctionType)
    evaluate = private.as_function([sympy.sympify(expression(each)) for each in sizes])
    assert evaluate({size.node.expr: 7}) == [7, 6, 2, 4]


def test_an_inner_compiled_function_starts_no_step_and_keeps_marked_inputs_in_place():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    kinds, x, step = [], torch.ones(2), CUDAGraphTreeManager.get_curr_generation

    def backend(gm, inputs):
        kinds.append(next(iter(gm.graph.nodes)).meta["tensor_dict"]["_dynamo_static_input_type"])
        return gm

    inner = torch.compile(lambda x: x + 1, backend=backend)
    private.mark_static_address(x)
    inner(x)
    before = step()
    private.within_this_step()
    inner(x)
    assert step() == before and kinds == ["unguarded"]


def test_tensors_are_copied_together():
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_each([], [])
    private.copy_each(targets, [torch.ones(2), torch.full((1,), 2.0)])
    assert torch.cat(targets).tolist() == [1, 1, 2]
