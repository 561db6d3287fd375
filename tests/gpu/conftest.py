"""These tests run on a GPU, or with TRITON_INTERPRET=1 on a simulated one. See `make test`."""

import os

import pytest
import torch

from fxlathe.generation import sources

if os.environ.get("TRITON_INTERPRET") == "1":
    from support import interpreter, simulated_gpu

    DEVICE = simulated_gpu.DEVICE
    # A trace takes note of all Python that runs, and would count the simulation as the model's.
    _SIMULATION, _is_machinery = (interpreter.__name__, simulated_gpu.__name__, "numpy"), sources._is_machinery
    sources._is_machinery = lambda module: module.startswith(_SIMULATION) or _is_machinery(module)
else:
    DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else None
    collect_ignore_glob = [] if DEVICE else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return DEVICE


def pytest_collection_modifyitems(items):
    """A kernel that fails its own trial gives way to its definition, with which tests compare."""
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.filterwarnings("error:fxlathe"), append=False)
