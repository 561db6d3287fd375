"""Packed linear layers against the machine's read bandwidth and against torch's float32 mm."""

import argparse
from collections.abc import Callable

import torch
from timing import Bandwidth, machine, medians

from fxlathe.compression.pack import pack
from fxlathe.kernels.layout import FORMATS, Layout
from fxlathe.kernels.linear import packed_linear

COLS, ROWS, TOKENS = 2048, 8192, 512


def layers(format: str, weight: torch.Tensor, nbytes: int) -> tuple[list[torch.Tensor], str]:
    """Enough separate copies of one packed layer to fill `nbytes`."""
    layout = Layout.choose(format, ROWS, COLS)
    data = pack(weight, str(layout))
    return [data.clone() for _ in range(max(nbytes // layout.nbytes, 1))], str(layout)


def calls(x: torch.Tensor, copies: list[torch.Tensor], layout: str) -> Callable[[], object]:
    return lambda: [packed_linear(x, data, None, layout) for data in copies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--batch", type=int, default=1, help="rows in the memory-bound case")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    weight, tokens = torch.randn(ROWS, COLS) / 8, torch.randn(TOKENS, COLS)
    bandwidth = Bandwidth()
    print(machine())
    print("format  matrix-vector GB/s  of bandwidth  512-row Gop/s  of f32 mm")
    for format in arguments.formats:
        copies, layout = layers(format, weight, bandwidth.nbytes)
        cases = {
            "read": bandwidth,
            "vector": calls(tokens[: arguments.batch], copies, layout),
            "mm": lambda: torch.mm(tokens, weight.T),
            "matrix": calls(tokens, copies[:1], layout),
        }
        seconds = medians(cases, arguments.rounds)
        rate = sum(data.nbytes for data in copies) / seconds["vector"]
        print(
            f"{format:6}  {rate / 1e9:18.1f}  {rate * seconds['read'] / bandwidth.nbytes:12.0%}  "
            f"{2e-9 * TOKENS * COLS * ROWS / seconds['matrix']:13.0f}  "
            f"{seconds['mm'] / seconds['matrix']:8.2f}x"
        )


if __name__ == "__main__":
    main()
