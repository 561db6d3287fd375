"""Gives Triton's interpreter what it lacks for our kernels, and makes it stricter than a GPU.

It learns two PTX instructions and bfloat16, and works in the simulated device's memory. Any access
outside a live tensor, or that is not aligned, is an error. So is a launch that no trial covers.
"""

import re
import sys

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from fxlathe.kernels import gpu
from support import simulated_gpu

_tried, _trials = set(), []
_bounds = np.zeros(0, np.uint64)


def _bytes(words, dtype):
    return np.ascontiguousarray(words).view(dtype).reshape(*words.shape, 4)


def _prmt(a, b, selectors):
    """Each of four nibbles picks one of eight bytes. Its top bit asks for that byte's sign."""
    nibbles = selectors[..., None] >> np.arange(0, 16, 4) & 15
    both = np.concatenate([_bytes(a, np.int8), _bytes(b, np.int8)], -1)
    picked = np.take_along_axis(both, nibbles & 7, -1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.int32)[..., 0]


def _dp4a(a, b, c):
    return c + (_bytes(a, np.int8).astype(np.int32) * _bytes(b, np.int8)).sum(-1, dtype=np.int32)


def _inline_asm(self, text, constraints, values, types, *_):
    instruction = re.fullmatch(r"(\S+) \$0, \$1, \$2, \$3;", text)[1]
    assert constraints == "=r,r,r,r"
    run = {"prmt.b32": _prmt, "dp4a.s32.s32": _dp4a}[instruction]
    result = TensorHandle(run(*(value.data for value in values)), tl.int32)
    return type("Call", (), {"get_result": lambda _, index: result})()


def _widened(x):
    if x.dtype != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(self, x, to, cast=InterpreterBuilder.cast_impl):
    """Its own conversion to bfloat16 truncates."""
    if to.scalar != tl.bfloat16:
        return cast(self, _widened(x), to)
    rounded = torch.from_numpy(x.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(self, a, b, *rest, dot=InterpreterBuilder.create_dot):
    return dot(self, _widened(a), _widened(b), *rest)


def _checked(access, mask_at):
    def checked(self, pointers, *rest):
        addresses = pointers.data[rest[mask_at].data.astype(bool)]
        assert (np.searchsorted(_bounds, addresses, "right") % 2).all(), "outside every tensor"
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        assert not (addresses % np.uint64(size)).any(), "misaligned"
        return access(self, pointers, *rest)

    return checked


def _launch(self, *args, launch=GridExecutor.__call__, **kwargs):
    def run():
        global _bounds
        ranges = sorted((x.data_ptr(), x.nbytes()) for x in simulated_gpu.storages.values())
        _bounds = np.array([(start, start + size) for start, size in ranges], np.uint64).ravel()
        _patched.clear()
        tracer = sys.gettrace()
        sys.settrace(None)  # Under the engine's, it would take many times as long.
        try:
            with np.errstate(all="ignore"):
                launch(self, *hosts, **named)
        finally:
            sys.settrace(tracer)

    leaves = simulated_gpu.tree_leaves((args, kwargs))
    tensors = [x.tensor for x in leaves if isinstance(x, gpu.Address)]
    assert all(map(simulated_gpu.is_ours, tensors)), "a kernel was given a CPU tensor"
    hosts, named = simulated_gpu.tree_map_only(
        gpu.Address, lambda x: simulated_gpu.on_host(x.tensor), (args, kwargs)
    )
    if simulated_gpu.state.graph is not None:
        simulated_gpu.state.graph.record(run, tensors)
    run()


def _trial(trial, run=gpu._fault_in):
    _trials.append(trial)
    try:
        return run(trial)
    finally:
        _trials.pop()


def _run(self, *args, run=interpreter.InterpretedFunction.run, **kwargs):
    """A kernel may run only in a form, as Triton would compile it, that has had a trial."""
    plain, form = self.kwargs["do_not_specialize"] or (), [self.fn, kwargs.get("num_warps")]
    given = dict(zip(self.arg_names, args, strict=False)) | kwargs
    for name, x in ((name, given[name]) for name in self.arg_names):
        if self.fn.__annotations__[name] is not tl.constexpr:
            x = native_specialize_impl(BaseBackend, x, False, name not in plain, True)
        form.append(repr(x))
    _tried.update([tuple(form)] if _trials else [])
    assert tuple(form) in _tried, f"no trial has run {form}"
    return run(self, *args, **kwargs)


_patched = set()


def _patch_once(function, patch=interpreter._patch_lang):
    """It would otherwise go through all of `tl` at each call of one kernel function by another."""
    spaces = frozenset(name for name in ("tl", "core") if name in function.__globals__)
    if spaces not in _patched:
        _patched.add(spaces)
        scope = patch(function)
        tl.tensor.__index__ = lambda x: int(x.handle.data.item())  # NumPy's rules have changed.
        return scope
    return None


def _np_dtype(dtype, known={}, find=interpreter._get_np_dtype):  # noqa: B006
    return known.get(name := dtype.scalar.name) or known.setdefault(name, find(dtype))


# These three only save time.
interpreter._patch_lang, interpreter._get_np_dtype = _patch_once, _np_dtype
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
gpu._fault_in, interpreter.InterpretedFunction.run, GridExecutor.__call__ = _trial, _run, _launch
GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
GridExecutor._restore_args_dev = lambda *_: None
InterpreterBuilder.create_inline_asm = _inline_asm
InterpreterBuilder.cast_impl = _cast
InterpreterBuilder.create_dot = _dot
InterpreterBuilder.create_masked_load = _checked(InterpreterBuilder.create_masked_load, 0)
InterpreterBuilder.create_masked_store = _checked(InterpreterBuilder.create_masked_store, 1)
