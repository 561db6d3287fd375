import math

import pytest
import torch

from fxlathe.formats import nuq, sfp
from fxlathe.kernels import native
from support.vectors import same_bits, vector

VECTORS = [
    *(
        (name, year)
        for name in ("normal", "uniform", "heavy", "degenerate")
        for year in (2024, 2025)
    ),
    ("ragged", 2025),
]


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)) * 0.05


def least_squared_error(values):
    """The textbook dynamic programme, in float64."""
    x = values.double().sort().values
    sums, squares = (torch.cat((x.new_zeros(1), v.cumsum(0))) for v in (x, x * x))
    counts = torch.arange(257) - torch.arange(257)[:, None]
    cost = squares - squares[:, None] - (sums - sums[:, None]) ** 2 / counts
    cost[counts <= 0] = math.inf
    best = cost[0]
    for _ in range(15):
        best = (best[:, None] + cost).amin(0)
    return best[256].item()


@pytest.mark.parametrize(("name", "year"), VECTORS)
def test_encodes_as_gemma_cpp(isa, name, year):
    stream = nuq.encode(vector(f"nuq-{name}.in.f32"), interleaved=year == 2025)
    assert torch.equal(stream, vector(f"nuq-{name}.{year}.nuq"))


@pytest.mark.parametrize(("name", "year"), VECTORS)
def test_decodes_as_gemma_cpp(name, year):
    expected = vector(f"nuq-{name}.{year}.out.f32")
    stream = vector(f"nuq-{name}.{year}.nuq")
    assert same_bits(nuq.decode(stream, expected.shape, interleaved=year == 2025), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_clustering_is_optimal_and_centres_are_means(interleaved, seed):
    values = noise(256, seed) * noise(256, seed + 9).mul(5 * seed).exp()
    stream = nuq.encode(values, interleaved=interleaved)
    clusters = torch.stack((stream[-128:] & 15, stream[-128:] >> 4), 1).flatten()
    means = torch.stack([values[clusters == k].double().mean() for k in range(16)])
    error = (values - means[clusters.long()]).square().sum().item()
    assert error == pytest.approx(least_squared_error(values), rel=1e-3)
    torch.testing.assert_close(sfp.decode(stream[:16]).double(), means, rtol=0.14, atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_instruction_set_gives_the_same_bytes(isa, interleaved):
    # A mean far over the spread makes the result depend on every rounding.
    values = torch.cat((noise(512), 1 + noise(1024) / 10))
    stream = nuq.encode(values, interleaved=interleaved)
    with native.forced_isa("portable"):
        assert torch.equal(stream, nuq.encode(values, interleaved=interleaved))


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 257, 601, 1280])
def test_sixteen_sfp_values_survive_at_any_length(count):
    levels = torch.arange(-8, 8) / 8
    values = levels[torch.randint(16, (count,), generator=torch.Generator().manual_seed(0))]
    stream = nuq.encode(values)
    assert len(stream) == 16 * math.ceil(count / 256) + math.ceil(count / 2)
    assert torch.equal(nuq.decode(stream, count), values)
    assert torch.equal(nuq.decode(stream)[:count], values)


def test_the_2024_layout_has_its_tables_first_and_padded():
    values = noise(1280).view(5, 256)
    stream = nuq.encode(values, interleaved=False)
    assert len(stream) == 128 + 640
    assert not stream[80:128].any()
    decoded = nuq.decode(stream, interleaved=False).view(5, 256)
    assert decoded[4, 3] == sfp.decode(stream[64 + (stream[128 + 512 + 1].item() >> 4)])
    assert (decoded - values).norm() < 0.11 * values.norm()


@pytest.mark.parametrize("bad", [1.9375, -3.0, 1e30, math.inf, math.nan])
def test_a_value_out_of_range_is_an_error(bad):
    with pytest.raises(ValueError, match="outside SFP's range"):
        nuq.encode(torch.cat((noise(300), torch.tensor([bad]))))


def test_wrong_sizes_are_named():
    with pytest.raises(ValueError, match="multiple of 256 values, not 300"):
        nuq.encode(noise(300), interleaved=False)
    with pytest.raises(ValueError, match="512 values take 288 bytes as NUQ, not 144"):
        nuq.decode(nuq.encode(noise(256)), (2, 256))
    with pytest.raises(ValueError, match="has 150 bytes"):
        nuq.decode(torch.zeros(150, dtype=torch.uint8))
