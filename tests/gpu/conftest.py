"""These tests run on a GPU, or with TRITON_INTERPRET=1 on a simulated one. See `make test`."""

import contextlib
import gc
import importlib.util
import os
from unittest import mock

import pytest
import torch

from fxlathe.formats import gpu_products
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.linear import packed_linear, unpack
from fxlathe.generation import sources

if _IS_SIMULATED := os.environ.get("TRITON_INTERPRET") == "1":
    from support import interpreter, simulated_gpu

    DEVICE = simulated_gpu.DEVICE
    # A trace takes note of all Python that runs, and would count the simulation as the model's.
    _SIMULATION, _is_machinery = (
        (interpreter.__name__, simulated_gpu.__name__, "numpy"),
        sources._is_machinery,
    )
    sources._is_machinery = lambda module: module.startswith(_SIMULATION) or _is_machinery(module)
else:
    DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else None


def pytest_ignore_collect(collection_path):
    if collection_path.name == "test_machine_code.py":
        return _IS_SIMULATED or importlib.util.find_spec("triton") is None or None
    return (DEVICE is None and collection_path.name.startswith("test_")) or None


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture
def leave_free():
    """Gives a context in which the device has only so many more bytes."""

    @contextlib.contextmanager
    def limited(nbytes):
        gc.collect()
        if _IS_SIMULATED:
            with mock.patch.object(
                simulated_gpu.state, "capacity", simulated_gpu.state.used + nbytes
            ):
                yield
            return
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1]
        )
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    return limited


@pytest.fixture
def quick_products(monkeypatch):
    """In a test of more than the kernels, the CPU's stand in for the slowest to interpret."""
    stand_ins = {
        "linears": lambda call, _: [y.to(call.dtype) for y in call.defined(packed_linear)],
        "experts": lambda call, _: call.defined(packed_experts).to(call.dtype),
        "rows": lambda ids, data, layout, dtype, _: unpack(data, str(layout), dtype)[
            ... if ids is None else ids
        ],
    }
    for name, function in stand_ins.items() if _IS_SIMULATED else ():
        monkeypatch.setattr(gpu_products, name, simulated_gpu.as_one_kernel(function))


def pytest_collection_modifyitems(items):
    """A kernel that fails its own trial gives way to its definition, with which tests compare."""
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.filterwarnings("error:fxlathe"), append=False)
