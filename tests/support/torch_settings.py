"""Fails if the backend needs an import, or if fxlathe changes a setting of torch.

The arguments are the modules to import.
"""

import importlib
import sys

import torch

_CONFIGS = ("_dynamo", "_inductor", "_functorch", "_export", "compiler")
_GETTERS = (
    *(torch.get_num_threads, torch.get_num_interop_threads, torch.is_grad_enabled),
    *(torch.get_default_dtype, torch.get_default_device, torch.get_float32_matmul_precision),
    *(torch.are_deterministic_algorithms_enabled, torch.is_anomaly_enabled),
    *(torch.backends.mha.get_fastpath_enabled, torch.backends.cuda.flash_sdp_enabled),
    torch.__future__.get_swap_module_params_on_conversion,
)


def settings():
    found = {getter.__name__: getter() for getter in _GETTERS}
    for name in (*(f"{each}.config" for each in _CONFIGS), "fx.experimental._config"):
        config = importlib.import_module(f"torch.{name}").get_config_copy()
        found |= {f"{name}.{key}": value for key, value in config.items()}
    return found | {
        "the generator": torch.get_rng_state().tolist(),
        "flushing of subnormals": (torch.tensor(1e-40) * 2).item(),
        "oneDNN": torch.backends.mkldnn.enabled,
        "Module's methods": dict(vars(torch.nn.Module)),
        "Tensor's methods": dict(vars(torch.Tensor)),
    }


def assert_unchanged(before, step):
    changed = [name for name, value in settings().items() if value != before[name]]
    assert not changed, f"{step} changed {changed}"


if __name__ == "__main__":
    layer, x = torch.nn.Linear(32, 8).requires_grad_(False), torch.randn(3, 32)
    torch.compile(layer, backend="eager")(x)  # Dynamo patches torch itself when it first runs.
    before = settings()
    assert "fxlathe.backends" not in sys.modules
    y = torch.compile(layer, backend="fxlathe", options={"weights": "int8"})(x)
    assert 0 < (y - layer(x)).abs().max() < 0.05
    assert_unchanged(before, "the backend")
    for module in sys.argv[1:]:
        importlib.import_module(module)
    assert_unchanged(before, "an import")
    importlib.import_module("fxlathe").compile(layer, weights="int8")(x)
    assert_unchanged(before, "fxlathe.compile")
