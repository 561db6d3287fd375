"""What a compiled call spends on checking that its packed weights are current."""

import torch
from timing import machine, medians

from fxlathe.backends.store import WeightCache

MATRICES = 211  # As in SmolLM2-135M.

if __name__ == "__main__":
    weights = [torch.nn.Parameter(torch.randn(64, 64)) for _ in range(MATRICES)]
    cache = WeightCache()
    seconds = medians({"check": lambda: cache.get("graph", weights, list)}, repeats=50)["check"]
    print(f"{machine()}; {MATRICES} matrices: {seconds * 1e6:.0f} us a call")
