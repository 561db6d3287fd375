import collections
import copy
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxlathe
from fxlathe.compression.calibration.budget import Budget
from fxlathe.compression.discover import find_weights
from fxlathe.compression.modules import bits_per_weight, packed_weights
from fxlathe.formats.panels import disassemble

pytestmark = pytest.mark.filterwarnings("ignore:int4 without calibration")

WIDTH = 64


def inputs(count=4, tokens=96, width=WIDTH):
    """Correlated channels of uneven size, as a trained model's activations are."""
    random = torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=random) / torch.arange(1, width + 1)[:, None]
    sizes = torch.randn(width, generator=random).exp()
    return [torch.randn(2, tokens // 2, width) @ mixing * sizes for _ in range(count)]


def error(model, dense, x):
    with torch.no_grad():
        return float((model(x) - dense(x)).float().norm() / dense(x).float().norm())


def compressed(dense, calibration=None, **options):
    options = options if "bits" in options else {"weights": "int4", **options}
    return fxlathe.compress(copy.deepcopy(dense), calibration, **options)


def same_bytes(first, second):
    pairs = zip(packed_weights(first).values(), packed_weights(second).values(), strict=True)
    return all(torch.equal(a.data, b.data) for a, b in pairs)


class Gated(nn.Module):
    def __init__(self, width=WIDTH, hidden=96):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x, attention_mask=None):
        return self.down(F.silu(self.gate(x), inplace=True) * self.up(x))


class RawWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(WIDTH, 171) / 8)
        self.second = nn.Parameter(torch.randn(33, 171) / 8)

    def forward(self, x):
        return torch.einsum("btk,nk->btn", (x @ self.first).tanh(), self.second)


class RowBias(Gated):
    def forward(self, x):
        return super().forward(x) + F.linear(self.up(x), self.down.weight, x / 100)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.split, self.join = (nn.Parameter(torch.randn(WIDTH, 4, 16) / 8) for _ in range(2))

    def forward(self, x):
        heads = torch.einsum("btk,knd->btnd", x, self.split).tanh()
        return torch.einsum("btnd,knd->btk", heads, self.join)


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)

    def forward(self, x):
        for _ in range(3):
            x = x + self.shared(x)
        return self.out(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(3, 48, WIDTH) / 8)

    def forward(self, x):
        y, picks = x.new_zeros(*x.shape[:-1], 48), x[..., :3].argmax(-1)
        for expert in picks.unique():
            y[picks == expert] = F.linear(x[picks == expert], self.stack[expert])
        return y


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        memory = x[:, :40] * 0.5
        return self.attention(x, memory, memory)[0]


@pytest.mark.parametrize(
    "build", [Gated, RawWeights, RowBias, Heads, Repeated, Experts, CrossAttention]
)
@pytest.mark.filterwarnings("error:cannot differentiate")
def test_it_beats_rounding_to_nearest_on_new_inputs(build):
    dense, (held_out, *batches) = build(), inputs(9)
    nearest = compressed(dense, example_inputs=held_out)
    assert error(compressed(dense, batches), dense, held_out) < 0.7 * error(
        nearest, dense, held_out
    )


@pytest.mark.parametrize("format", ["int5", "int6", "int8"])
def test_wider_formats_gain_too(format):
    dense, (held_out, *batches) = Gated(), inputs(9)
    calibrated, nearest = (compressed(dense, given, weights=format) for given in (batches, None))
    assert error(calibrated, dense, held_out) < 0.9 * error(nearest, dense, held_out)


@pytest.mark.parametrize(
    "given",
    [
        lambda xs: (x for x in xs),
        lambda xs: [(x,) for x in xs],
        lambda xs: [{"x": x} for x in xs],
        lambda xs: DataLoader(TensorDataset(torch.cat(xs)), batch_size=2),
    ],
)
def test_every_form_of_inputs_gives_the_same_model(given):
    dense, batches = Gated(), inputs()
    assert same_bytes(compressed(dense, given(batches)), compressed(dense, batches))


class Padded(nn.Module):
    """Its linears see the tokens in another order than the mask's."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 96, batch_first=True)

    def forward(self, x, attention_mask):
        return self.layer(x, src_key_padding_mask=attention_mask == 0)


@pytest.mark.parametrize("build", [Gated, Padded])
def test_padded_positions_are_left_out(build):
    dense, batches = build(), inputs(6)
    mask = torch.arange(48) < torch.tensor([[48], [20]])

    def filled(value):
        return [{"x": x.where(mask[..., None], value), "attention_mask": mask} for x in batches]

    noise = 30 * torch.randn(WIDTH)
    assert same_bytes(compressed(dense, filled(0.0)), compressed(dense, filled(noise)))


def test_linears_with_one_input_share_their_prefix():
    packed = packed_weights(compressed(Gated(hidden=WIDTH), inputs(), overrides={"up.*": "int6"}))
    gate, up, down = (disassemble(w.layout, w.data).channels for w in packed.values())
    assert torch.equal(gate, up) and not torch.equal(gate, down)


DEGENERATE = {
    "one token": lambda x: x[:1, :1],
    "zeros": torch.zeros_like,
    "empty": lambda x: x[:0],
    "NaN": lambda x: x * torch.nan,
    "one infinite token": lambda x: x[:, :8].index_fill(1, torch.tensor(3), torch.inf),
    "huge": lambda x: x * 1e30,
    "dead channels": lambda x: x * (torch.arange(WIDTH) % 2),
    "rank one": lambda x: x[..., :1].expand_as(x),
    "one token repeated": lambda x: x[:1, :1].expand_as(x),
}


@pytest.mark.parametrize("kind", DEGENERATE)
@pytest.mark.parametrize("options", [{}, {"bits": 6}])
def test_poor_data_warns_and_stays_near_plain_rounding(kind, options):
    dense, (held_out, *batches) = Gated(), inputs(3)
    with pytest.warns(UserWarning, match="Pass more batches, or more varied ones"):
        model = compressed(dense, [DEGENERATE[kind](x) for x in batches], **options)
    assert error(model, dense, held_out) < 2 * error(compressed(dense), dense, held_out)


def test_a_layer_that_never_runs_is_still_packed():
    dense = Gated()
    dense.spare = nn.Linear(WIDTH, 8)
    with pytest.warns(UserWarning, match=r"spare\.weight"):
        model = compressed(dense, inputs())
    assert error(model.spare, dense.spare, inputs()[0]) < 0.15


class NoGradient(Gated):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class ThroughNumpy(Gated):
    def forward(self, x):
        return torch.from_numpy(super().forward(x).numpy())


@pytest.mark.parametrize("build", [NoGradient, ThroughNumpy])
def test_a_model_without_gradients_is_calibrated_with_a_warning(build):
    dense, (held_out, *batches) = build(), inputs(9)
    with pytest.warns(UserWarning, match="cannot differentiate"):
        model = compressed(dense, batches, bits=6)
    assert error(model, dense, held_out) < 0.5 * error(compressed(dense), dense, held_out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.filterwarnings("error:cannot differentiate")
def test_other_float_types_under_inference_mode(dtype):
    dense = Gated().to(dtype)
    model, nearest = copy.deepcopy(dense), compressed(dense)
    with torch.inference_mode():
        held_out, *batches = (x.to(dtype) for x in inputs(9))
        fxlathe.compress(model, batches, weights="int4")
    assert error(model, dense, held_out) < 0.7 * error(nearest, dense, held_out)


def test_a_compiled_model_is_calibrated_as_an_eager_one():
    dense, batches = Gated(), inputs()
    model = fxlathe.compress(fxlathe.compile(copy.deepcopy(dense)), batches, weights="int4")
    assert same_bytes(model, compressed(dense, batches))


def test_it_leaves_no_other_trace():
    model = nn.Sequential(nn.Linear(WIDTH, 96), nn.BatchNorm1d(48), nn.Linear(96, 8))
    threads, batches = threading.active_count(), inputs()
    state = torch.get_rng_state()
    fxlathe.compress(model, batches)
    assert model[1].training and model[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())
    assert threading.active_count() == threads and torch.equal(state, torch.get_rng_state())


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_waiting_batch_holds_one_thread_however_many_cores_there_are():
    model, batches, counts = Gated(hidden=512), inputs(16, tokens=256), []
    model.down.register_forward_pre_hook(
        lambda *_: counts.append(len([*Path("/proc/self/task").iterdir()]))
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        fxlathe.compress(model, batches)
    finally:
        torch.set_num_threads(threads)
    assert max(counts) - counts[0] < 2 * len(batches)


@pytest.mark.parametrize("format", ["bf16", "sfp", "nuq"])
def test_calibration_that_cannot_apply_is_reported(format):
    with pytest.warns(UserWarning, match="changes nothing"):
        compressed(Gated(), inputs(), weights=format)


@pytest.mark.parametrize("fault", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [1, 7])
def test_a_failure_leaves_the_model_as_it_was(fault, after):
    model, calls = Gated(), iter(range(after))

    def fail(*_):
        if next(calls, None) is None:
            raise fault

    model.down.register_forward_pre_hook(fail)
    before, threads = dict(model.named_parameters()), threading.active_count()
    with pytest.raises(fault):
        fxlathe.compress(model, inputs(), weights="int4")
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert not packed_weights(model) and threading.active_count() == threads


class Lopsided(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud = nn.Linear(256, 128), nn.Linear(256, 128)

    def forward(self, x):
        return self.quiet(x) + 30 * self.loud(x)


@pytest.mark.parametrize("bits", [3.0, 3.9, 5.6, 6.6])
def test_a_budget_is_met_and_spent_where_it_matters(bits):
    model = compressed(Lopsided(), inputs(width=256), bits=bits)
    quiet, loud = (weight.layout for weight in packed_weights(model).values())
    assert bits - 0.45 < bits_per_weight(model) <= bits
    assert loud.nbytes > quiet.nbytes


def test_overrides_pin_layers_within_a_budget():
    model = compressed(Lopsided(), inputs(width=256), bits=6.6, overrides={"quiet.*": "int8"})
    assert [w.layout.format for w in packed_weights(model).values()] == ["int8", "int4t"]
    assert bits_per_weight(model) <= 6.6


def test_without_rotation_a_budget_clips_no_outliers():
    dense, batches = Lopsided(), inputs(width=256)
    with torch.no_grad():
        dense.loud.weight[torch.arange(128), torch.arange(128)] = 0.5
    model = compressed(dense, batches, bits=5.3, hadamard=None)
    assert (model.loud.weight.diagonal() - 0.5).abs().mean() < 0.025


def test_a_budget_too_small_names_one_that_works():
    with pytest.raises(ValueError, match=r"takes ([\d.]+) bits") as raised:
        compressed(Lopsided(), inputs(width=256), bits=2)
    least = float(str(raised.value).split("takes ")[1].split()[0])
    assert bits_per_weight(compressed(Lopsided(), inputs(width=256), bits=least)) <= least


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("self", "causal language model"),
        ("text.txt", "Tokenise"),
        (["a b"], "not str"),
        ([], "no batch"),
    ],
)
def test_unusable_calibration_says_what_to_pass(calibration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compressed(Gated(), calibration)


def test_a_budget_asks_for_each_loss_only_a_few_times():
    class Losses(collections.Counter):
        def __getitem__(self, weight):
            self.update([weight])
            return 1.0

    model, losses = nn.Sequential(*(nn.Linear(256, 64, device="meta") for _ in range(40))), Losses()
    layouts = Budget(model, 6, find_weights(model), {}, True).allocate(losses)
    assert len({layout.format for layout in layouts.values()}) > 1
    assert max(losses.values()) < 40
