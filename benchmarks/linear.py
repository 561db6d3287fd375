"""Packed linear layers against the machine's read bandwidth and against torch's float32 mm.

One row times a 1 GiB weight takes turns with a plain read of as much memory, and with the few rows
that speculation verifies. 512 x 2048 times 2048 x 8192, with its rotation and rounding, takes turns
with mm. A figure is the median of the rounds' ratios. Expect lower ratios on a machine where mm
comes nearer to its peak.
"""

import argparse
import dataclasses
from collections.abc import Callable
from statistics import median

import torch
from timing import Bandwidth, interleaved, machine

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS
from fxlathe.kernels.memory import empty_in_large_pages

COLS, ROWS, TOKENS = 2048, 8192, 512
FEW = (4, 8, 16)


def tall(data: torch.Tensor, layout: Layout, nbytes: int) -> tuple[torch.Tensor, Layout]:
    """One weight of about `nbytes`, whose rows repeat those of `data`."""
    times = nbytes // layout.nbytes
    codes, scales, channels = data.tensor_split([layout.scales_offset, layout.channels_offset])
    sections = [codes] * times + [scales] * (times if layout.is_integer else 1) + [channels]
    whole = dataclasses.replace(layout, rows=times * layout.rows)
    return torch.cat(sections, out=empty_in_large_pages([whole.nbytes])), whole


def product(x: torch.Tensor, data: torch.Tensor, layout: Layout) -> Callable[[], object]:
    return lambda: packed_linear(x, data, None, str(layout))


def ratio(first: list[float], second: list[float]) -> float:
    return median(a / b for a, b in zip(first, second, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    weight, tokens = torch.randn(ROWS, COLS) / 8, torch.randn(TOKENS, COLS)
    bandwidth = Bandwidth()
    print(machine())
    heading = "format  matrix-vector GB/s  of bandwidth  512-row Gop/s  of f32 mm"
    print(heading + "".join(f"  {rows:2} rows / 1" for rows in FEW))
    for format in arguments.formats:
        layout = Layout.choose(format, ROWS, COLS)
        data = pack(weight, str(layout))
        large = tall(data, layout, bandwidth.nbytes)
        cases = {
            "read": bandwidth,
            "vector": product(tokens[:1], *large),
            **{str(rows): product(tokens[:rows], *large) for rows in FEW},
            "mm": lambda: torch.mm(tokens, weight.T),
            "matrix": product(tokens, data, layout),
        }
        seconds = interleaved(cases, arguments.rounds)
        size = large[1].nbytes
        share = ratio(seconds["read"], seconds["vector"]) * size / bandwidth.nbytes
        print(
            f"{format:6}  {size / median(seconds['vector']) / 1e9:18.1f}  {share:12.0%}  "
            f"{2e-9 * TOKENS * COLS * ROWS / median(seconds['matrix']):13.0f}  "
            f"{ratio(seconds['mm'], seconds['matrix']):8.2f}x"
            + "".join(f"{ratio(seconds[str(rows)], seconds['vector']):13.2f}" for rows in FEW)
        )


if __name__ == "__main__":
    main()
