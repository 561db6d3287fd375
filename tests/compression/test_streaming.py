"""What calibration holds at once, and what it says of its progress."""

import functools
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import fxlathe
from fxlathe.compression.calibration import progress
from fxlathe.compression.calibration.journal import journal_in
from fxlathe.compression.compress import compress_model
from fxlathe.compression.discover import find_weights
from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.spill import Spill, release_free_memory
from fxlathe.compression.workspace import Workspace
from fxlathe.generation import own_text
from support.checkpoints import tiny_hf

pytestmark = pytest.mark.filterwarnings("ignore:.*says little")


def lazy_model(layers, width):
    """Each read makes its rows anew, as one from a file does."""
    values, model = torch.randn(width, width) * 2 / width**0.5, nn.Sequential()
    for _ in range(layers):
        model.extend([nn.Linear(width, width, bias=False, device="meta"), nn.SiLU()])
        stored = Stored(width, width, lambda start, stop: values[start:stop].clone())
        model[-2].weight = nn.Parameter(LazyWeight.of(stored, torch.float32))
    return model


def calibrate(model, x, journal, folder=None):
    compress_model(model, [x], None, {}, None, Workspace(folder, journal))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_times_the_layers_take_no_more_memory(tmp_path):
    x, peaks = torch.randn(1024, 512), []
    for layers in (1, 2, 20):  # The first pays for imports.
        model = lazy_model(layers, 512)
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        with journal_in(tmp_path / "state", "key") as journal:
            calibrate(model, x, journal, tmp_path)
        peaks.append(resident("VmHWM") - before)
        assert [type(w.data) for w in packed_weights(model).values()] == [LazyWeight] * layers
    # The 18 more layers save over 100 MB for the backward pass. The heap's slack varies by 10.
    assert peaks[2] - peaks[1] < 30e6


def test_gradients_from_spilled_activations_are_autograds_own(tmp_path):
    x = torch.randn(2, 5, 3, 8, requires_grad=True)

    def gradient():
        q, k = x.transpose(1, 2).chunk(2, -1)
        y = nn.functional.scaled_dot_product_attention(q, k, k * x[0, 0, 0, :4], is_causal=True)
        return torch.autograd.grad(y.relu()[x[:, 0, :, 0] > 0].square().sum(), x)[0]

    expected, spill = gradient(), Spill(tmp_path)
    with spill.saving_for_backward():
        assert torch.equal(gradient(), expected)
    assert spill.keep(x).offset > x.nbytes


def test_the_bar_goes_to_its_end_and_recalled_work_is_not_timed(tmp_path, monkeypatch):
    bars, shares = [], []

    class Bar(progress.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            bars.append(self)

        def update(self, n):
            super().update(n)
            shares.append(self.n / self.total)

    monkeypatch.setattr(progress, "tqdm", Bar)
    x, models = torch.randn(256, 64), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(lazy_model(4, 64))
        with pytest.raises(InterruptedError), journal_in(tmp_path, "key") as journal:
            calibrate(models[-1], x, journal, tmp_path)
            raise InterruptedError
        assert (
            len(shares) > 2
            and shares == sorted(shares)
            and bars[-1].n == pytest.approx(bars[-1].total)
        )
        shares.clear()
    assert bars[0].initial < 0.01 * bars[0].total and bars[1].initial > 0.8 * bars[1].total


def test_a_bar_that_is_turned_off_stops_nothing(monkeypatch):
    """As TQDM_DISABLE does, which tqdm reads when it is imported."""
    monkeypatch.setattr(progress, "tqdm", functools.partial(progress.tqdm, disable=True))
    model = fxlathe.compress(nn.Linear(64, 16), [torch.randn(256, 64)], weights="int3")
    assert [weight.layout.format for weight in packed_weights(model).values()] == ["int3"]


def test_the_samplers_file_goes_as_soon_as_the_text_is_written(tmp_path, monkeypatch):
    files, model = [], tiny_hf("llama", num_hidden_layers=1, max_position_embeddings=16)
    make = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **k: files.append(make(**k)) or files[-1])
    own_text.sample_text(model, find_weights(model), 1, tmp_path)
    assert [file.closed for file in files] == [True]
