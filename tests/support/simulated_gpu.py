"""A device called "sim", whose memory is the host's but which keeps CUDA's rules.

Its tensors mix with no others, have no NumPy array and start as NaN. Its graphs replay fixed
addresses and numbers, and refuse whatever waits for the host. Importing this changes torch for the
whole process.
"""

import contextlib
import types
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule as Backend
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
state = types.SimpleNamespace(capacity=1 << 40, used=0, peak=0, graph=None, replays=0)
storages, _generators = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPIES = (aten._copy_from.default, aten._copy_from_and_resize.default)
_TAKES_HOST_INDICES = (aten.index.Tensor, aten.index.Tensor_out, aten._index_put_impl_.default)


class Graph:
    def __init__(self):
        self.calls, self.own, self.borrowed = [], [], []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        state.graph = self

    def capture_end(self):
        state.graph = None
        for storage in self.own:  # A real capture runs nothing.
            storage.host.fill_(255)

    def record(self, call, tensors):
        self.calls.append(call)
        self.borrowed += [weakref.ref(x.untyped_storage()) for x in tensors if is_ours(x)]

    def replay(self):
        assert all(each() is not None for each in self.borrowed), "the graph reads freed memory"
        state.replays += 1
        for call in self.calls:
            call()


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Module(Backend):
    """What `torch.cuda` has."""

    CUDAGraph, Stream, current_stream = Graph, Stream, Stream
    stream = device = contextlib.nullcontext
    graph_pool_handle = object
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda saved, device=None: torch.set_rng_state(saved))

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_current_stream_capturing(self):
        return state.graph is not None

    def synchronize(self, device=None):
        _wait()

    def mem_get_info(self, device=None):
        return state.capacity - state.used, state.capacity

    def max_memory_reserved(self, device=None):
        return state.peak

    def get_device_name(self, device=None):
        return "a simulated GPU"

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass


_setup_privateuseone_for_python_backend("sim", Module())
DEVICE = torch.device("sim", 0)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls, "cpu")
        if torch.device(device).type == DEVICE.type:
            _generators[self._cdata] = self
        return self


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


torch.Generator = _AnyGenerator("Generator", (Generator,), {})


def is_ours(x):
    return isinstance(x, torch.Tensor) and x.device == DEVICE


def _wait():
    if state.graph is not None:
        raise RuntimeError("operation not permitted when stream is capturing")


def _free(size):
    state.used -= size


def _storage_over(host):
    if state.used + (size := host.nbytes()) > state.capacity:
        raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, size)
    storage.host, storages[id(storage)] = host, storage
    state.used += size
    state.peak = max(state.peak, state.used)
    weakref.finalize(storage, _free, size)
    if state.graph is not None:
        state.graph.own.append(storage)
    return storage


def _point(x, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, x, storage, *place)


def on_device(host):
    empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(empty, _storage_over(host.untyped_storage()), host)


def on_host(x):
    """The same memory, as a CPU tensor."""
    if not is_ours(x):
        return x
    empty = torch.empty(0, dtype=x.dtype, device="cpu")
    host = _point(empty, getattr(x.untyped_storage(), "host", empty.untyped_storage()), x)
    return host.conj() if x.is_conj() else host


def _check(op, args, leaves):
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    strays = [x for x in tensors if not is_ours(x) and (x.dim() or op in _COPIES)]
    if strays and not (op in _COPIES or (op in _TAKES_HOST_INDICES and is_ours(args[0]))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    for each in leaves:
        if isinstance(each, torch.Generator) and each._cdata not in _generators:
            raise RuntimeError(f"Expected a 'sim' device type for generator, in {op}")
    masks = op in _TAKES_HOST_INDICES and any(
        x is not None and x.dtype == torch.bool for x in args[1]
    )
    sized = torch.Tag.dynamic_output_shape in op.tags and op not in _TAKES_HOST_INDICES
    if strays or masks or sized or torch.Tag.data_dependent_output in op.tags:
        _wait()


def _as_tensor(x, formal):
    """The dispatcher unwraps a number, which only arithmetic takes back."""
    is_bitwise = isinstance(formal.type, torch.TensorType) and isinstance(x, int)
    return torch.tensor(x, device="cpu") if is_bitwise else x


@torch.utils._python_dispatch._disable_current_modes()
def _run_on_host(op, *args, **kwargs):
    _check(op, args, leaves := tree_leaves((args, kwargs)))
    hosts = {id(x): on_host(x) if is_ours(x) else x for x in leaves}
    if state.graph is not None:
        numbers = (x for x in leaves if isinstance(x, torch.Tensor) and not is_ours(x))
        hosts |= {id(x): x.clone() for x in numbers}
    given, named = tree_map(lambda x: hosts[id(x)], (args, kwargs))
    if "device" in named:
        named["device"] = "cpu"
    if op in _COPIES:
        op, given = aten.copy_.default, (given[1], given[0])
    given = [_as_tensor(x, formal) for x, formal in zip(given, op._schema.arguments, strict=False)]
    try:
        result = op(*given, **named)
    except IndexError as error:
        raise SystemError("a device-side assert, after which CUDA refuses all calls") from error
    passed = {id(hosts[id(x)]): x for x in leaves if isinstance(x, torch.Tensor)}

    def back(host):
        if (x := passed.get(id(host))) is None:
            return on_device(host)
        if is_ours(x) and x.shape != host.shape:  # An `out` that was resized.
            _point(x, _storage_over(host.untyped_storage()), host)
        return x

    def again():
        for old, new in zip(tree_leaves(result), tree_leaves(op(*given, **named)), strict=True):
            if old is not new:
                old.copy_(new)

    if state.graph is not None:
        state.graph.record(again, leaves)
    return tree_map_only(torch.Tensor, back, result)


def as_one_kernel(function):
    """Runs a function of CPU tensors on the device's, where it is too slow to interpret."""

    @torch.utils._python_dispatch._disable_current_modes()
    def run(*args):
        hosts = tree_map(on_host, args)
        result = function(*hosts)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(function(*hosts)), strict=True):
                old.copy_(new)

        if state.graph is not None:
            state.graph.record(again, tree_leaves(args))
        return tree_map(on_device, result)

    return run


def _allocating(make):
    @torch.utils._python_dispatch._disable_current_modes()
    def allocate(*sizes, device=None, pin_memory=None, **options):
        host = make(*sizes, device="cpu", **options)
        host.untyped_storage().fill_(255)
        return on_device(host)

    return allocate


def _resize(x, size, memory_format=None):
    host = on_host(x).resize_(size, memory_format=memory_format)
    if host.untyped_storage().nbytes() == x.untyped_storage().nbytes():
        return _point(x, x.untyped_storage(), host)
    return _point(x, _storage_over(host.clone().untyped_storage()), host)


_library = torch.library.Library("aten", "IMPL")
_library.impl(aten.empty.memory_format, _allocating(torch.empty), "PrivateUse1")
_library.impl(aten.empty_strided.default, _allocating(torch.empty_strided), "PrivateUse1")
_library.impl(aten.resize_.default, _resize, "PrivateUse1")
for _op in (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset),
):
    _library.impl(_op, lambda *a, op=_op, **k: op.redispatch(_CPU, *a, **k), "PrivateUse1")
for _op in (aten.convolution.default, aten.convolution_backward.default, *_COPIES):
    _library.impl(_op, lambda *a, op=_op: _run_on_host(op, *a), "PrivateUse1")


def _histc(x, *args, **kwargs):
    """CUDA's takes integers."""
    return _run_on_host(aten.histc.default, x.float(), *args, **kwargs).to(x.dtype)


def _flash(q, k, v, dropout_p=0.0, is_causal=False, *, scale):
    """As torch.nn.attention.bias calls it. It has more results, for the backward pass."""
    assert is_causal and q.itemsize == 2 and q.shape[3] % 8 == 0
    mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    y = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=scale, enable_gqa=True
    )
    return y, y, y, y, 0, 0, y, y, y


_library.impl(aten._scaled_dot_product_flash_attention.default, _flash, "PrivateUse1")
_library.impl(aten.histc.default, _histc, "PrivateUse1")
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run_on_host, "PrivateUse1")
