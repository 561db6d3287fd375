import gc
import os

import hypothesis
import pytest
import torch

from fxlathe.kernels import _native, native
from support.emulation import RUNNERS, Emulator

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# So that a test with five threads gets five, on a machine with fewer CPUs.
_native.set_largest_team(64)

# Tracing makes millions of objects, and each full collection walks all that torch has imported.
gc.set_threshold(50_000, 20, 100)

ISAS = ("portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "neon", "neon_i8mm")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """A test of what gets freed then walks only the objects that its own file has made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_plan_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXLATHE_CACHE", str(tmp_path_factory.mktemp("plans")))
        yield


@pytest.fixture(scope="session")
def _emulators():
    emulators = {name: Emulator(name) for name in RUNNERS}
    yield emulators
    for emulator in emulators.values():
        emulator.close()


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch, _emulators):
    """Runs the test's kernels on each instruction set.

    FXLATHE_EMULATE=missing emulates those that the host lacks, and =all every one that can be.
    """
    name, emulate = request.param, os.environ.get("FXLATHE_EMULATE")
    on_host = name in native.available_isas()
    if name == "neon_i8mm" and request.path.stem not in (
        "test_linear",
        "test_grids",
        "test_experts",
    ):
        pytest.skip("its other kernels are NEON's")
    if name in RUNNERS and (emulate == "all" or (emulate and not on_host)):
        monkeypatch.setattr(native, "launch", _emulators[name].launch)
        yield name
    elif on_host:
        with native.forced_isa(name):
            yield name
    else:
        pytest.skip(f"this CPU lacks {name}; .ci/run emulates Arm and AVX-512")
