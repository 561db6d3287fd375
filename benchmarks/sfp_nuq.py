"""Speed of the SFP and NUQ encoders, beside `Tensor.to(bfloat16)`.

To hold both sides to AVX2, set FXLATHE_ISA=avx2 and ATEN_CPU_CAPABILITY=avx2.
"""

import torch
from timing import machine, medians

from fxlathe.formats import nuq, sfp


def main() -> None:
    print(machine())
    for count in (1 << 18, 1 << 26):
        x = torch.randn(count) * 0.05
        cases = {"bf16": lambda x=x: x.to(torch.bfloat16), "sfp": lambda x=x: sfp.encode(x)}
        seconds = medians(cases, repeats=max((1 << 24) // count, 1))
        print(
            f"{count:>9} weights: SFP {count / seconds['sfp'] / 1e9:.2f} G/s, "
            f"to(bfloat16) {count / seconds['bf16'] / 1e9:.2f} G/s, "
            f"ratio {seconds['bf16'] / seconds['sfp']:.2f}"
        )
    x = torch.randn(1 << 20) * 0.05
    cases = {
        "interleaved": lambda: nuq.encode(x),
        "2024": lambda: nuq.encode(x, interleaved=False),
    }
    for name, taken in medians(cases, rounds=3).items():
        print(f"NUQ, {name}: {len(x) / taken / 1e6 / torch.get_num_threads():.1f} M/s a thread")


if __name__ == "__main__":
    main()
