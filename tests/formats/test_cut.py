import itertools
import mmap
import sys
from pathlib import Path

import pytest
import torch

from fxlathe.formats.cut import cut_layout, cut_packed
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import unpack
from fxlathe.formats.pack import pack
from fxlathe.formats.table import FORMATS
from fxlathe.kernels import mapped


@pytest.mark.parametrize("format", [name for name in FORMATS if not FORMATS[name].stream_group])
def test_a_cut_on_or_off_the_panels_holds_the_same_weights(format):
    layout = Layout.choose(format, 40, 171)
    data = pack(torch.randn(40, 171), str(layout))
    dense = unpack(data, str(layout), torch.float32)
    rows = [(0, 16), (16, 32), (16, 40), (0, 40), (3, 32), (16, 21)]
    for (top, bottom), (left, right) in itertools.product(rows, [(0, 171), (0, 64), (64, 171)]):
        corners = top, bottom, left, right
        part = cut_packed(data, str(layout), *corners)
        cut = unpack(part, str(cut_layout(layout, *corners)), torch.float32)
        assert torch.equal(cut, dense[top:bottom, left:right]), corners


@pytest.mark.parametrize(("cols", "columns"), [(171, []), (750, [(0, 256), (256, 750)])])
def test_nuq_is_cut_between_its_groups(cols, columns):
    layout = Layout("nuq", 40, cols)
    data = pack(torch.randn(40, cols), str(layout))
    dense = unpack(data, str(layout), torch.float32)
    for rows, (left, right) in itertools.product([(0, 16), (16, 40)], [(0, cols), *columns]):
        part = cut_packed(data, str(layout), *rows, left, right)
        cut = unpack(part, str(cut_layout(layout, *rows, left, right)), torch.float32)
        assert torch.equal(cut, dense[slice(*rows), left:right])
    for corners in [(3, 16, 0, cols), (0, 16, 0, 64)]:
        with pytest.raises(ValueError, match="need multiples of"):
            cut_packed(data, str(layout), *corners)


def resident_kilobytes(path):
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return int(mapping.partition("Rss:")[2].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems are not told")
def test_a_cut_lets_go_of_a_mapped_file_and_loses_nothing_else(tmp_path):
    layout, path = "int8:256x2048:h1024", tmp_path / "weight"
    data = pack(torch.randn(256, 2048), layout)
    before, expected = data.clone(), cut_packed(data, layout, 0, 256, 0, 1024)
    assert torch.equal(data, before)
    path.write_bytes(data.numpy().tobytes())
    file = torch.from_file(str(path), shared=False, size=len(data), dtype=torch.uint8)
    assert torch.equal(file, data) and resident_kilobytes(path) >= 512
    assert torch.equal(cut_packed(file, layout, 0, 256, 0, 1024), expected)
    assert resident_kilobytes(path) == 0
    for each in (file, data):
        each[300_000] += 1  # Now the only copy is in memory.
    cut_packed(file, layout, 0, 16, 0, 2048)
    assert torch.equal(file, data)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems are not told")
@pytest.mark.parametrize("columns", [slice(None), slice(7, 90), slice(7, 20_000)])
def test_just_the_pages_that_are_read_are_asked_for(monkeypatch, columns):
    data, asked = torch.empty(20, 22_000, dtype=torch.uint8), set()

    def pages(start, size):
        return range(start // mmap.PAGESIZE, -(-(start + size) // mmap.PAGESIZE))

    monkeypatch.setattr(
        mapped, "madvise", lambda: lambda at, size, _: asked.update(pages(at, size))
    )
    with mapped.reading(data, [part := data[3:17, columns]]):
        assert asked == {page for row in part for page in pages(row.data_ptr(), len(row))}
