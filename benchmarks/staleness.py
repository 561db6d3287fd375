"""What a compiled call spends on checking that its packed weights are current."""

import torch
from timing import machine, medians

from fxlathe.backends.store import WeightCache

PARAMETERS = 272  # As in SmolLM2-135M.


def lookup(inference: bool):
    with torch.inference_mode(inference):
        weights = [torch.nn.Parameter(torch.randn(64, 64)) for _ in range(PARAMETERS)]
    cache = WeightCache()
    return lambda: cache.get("graph", weights, list)


if __name__ == "__main__":
    print(f"{machine()}; {PARAMETERS} parameters")
    cases = {"ordinary weights": lookup(False), "weights made in inference mode": lookup(True)}
    for name, seconds in medians(cases, repeats=50).items():
        print(f"{name:32}{seconds * 1e6:8.0f} us a call")
