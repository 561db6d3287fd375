import math
import random

import pytest
import torch

from fxlathe.backends.gpu import ops
from fxlathe.kernels import gpu_cache, gpu_rows
from fxlathe.kernels.attention import attention, to_int8
from fxlathe.kernels.gpu_attention import Scattered
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from support.attention import MASK_STYLES, assert_matches, reference, styled

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check(device, q, k, v, clean=None, **options):
    expected = reference(q, *(clean or (k, v)), 0.25, **options)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    assert_matches(attention(*(x.to(device) for x in (q, k, v)), 0.25, **options).cpu(), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_float64(device, seed):
    rng = random.Random(seed)
    batch, kv_heads, group = rng.choice([(1, 2, 3), (2, 1, 1), (1, 1, 7)])
    queries, keys, width = (
        rng.choice([1, 1, 2, 23]),
        rng.choice([1, 31, 65, 150]),
        rng.choice([8, 40]),
    )
    q = torch.randn(batch, queries, kv_heads * group, width).transpose(1, 2).to(FLOATS[seed % 3])
    k, v = (
        torch.randn(batch, kv_heads, keys, n).to(q.dtype if seed < 9 else torch.half)
        for n in (width, 24)
    )
    shown = torch.rand(rng.choice([1, batch]), 1, queries, keys) < rng.choice([0.02, 0.7])
    masks = [{"mask": styled(shown, style)} for style in MASK_STYLES]
    masks += [{}, {"mask": ~shown, "true_hides": True, "fill": -1e9}, {"mask": shown, "fill": -2.0}]
    extras = {
        "bias": torch.randn(kv_heads * group, queries, keys),
        "diagonal": rng.randint(-1, keys),
        "softcap": rng.choice([1.5, 50.0]),
        "sinks": torch.randn(kv_heads * group, 1, 1),
    }
    check(device, q, k, v, **masks[seed % 6], **dict(rng.sample([*extras.items()], 2)))


@pytest.mark.parametrize("queries", [1, 70])
def test_slots_that_no_query_sees_may_hold_anything(device, queries):
    q, (k, v) = torch.randn(1, 1, queries, 16), torch.randn(2, 1, 1, 200, 16)
    shown = (torch.arange(200) >= 70) & (torch.arange(200) <= 80 + torch.arange(queries)[:, None])
    spoiled = [x.masked_fill(~shown.any(0)[:, None], math.nan) for x in (k, v)]
    check(device, q, *spoiled, clean=(k, v), mask=shown)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_scattered_rows_are_written_and_read_where_they_lie(device, dtype):
    """Three rows with lengths of their own, of which the last only fills the batch."""
    lengths, width, is_int8 = [70, 3, 0], 16, dtype == torch.int8
    q, new = torch.randn(3, 4, 1, width), torch.randn(2, 3, 2, 1, width)
    angles = torch.randn(3, 1, 1, width // 2).repeat(1, 1, 1, 2)
    turned = torch.view_as_real(
        torch.complex(*new[0].chunk(2, -1)) * torch.polar(torch.ones(()), angles[..., :8])
    )
    entries = new[0] if is_int8 else turned.mT.flatten(-2), new[1]
    pasts = [torch.randn(2, 1, 2, n + 5, width) for n in lengths[:2]]

    def stored(x, side):
        return to_int8(x, rotate=not side) if is_int8 else (x.to(dtype), None)

    held = [
        [[x if x is None else x.to(device) for x in stored(past[side], side)] for past in pasts]
        for side in (0, 1)
    ]

    def scattered(rows):
        if rows[0] is None:
            return None
        addresses = torch.tensor([*(x.data_ptr() for x in rows), 0], device=device)
        return Scattered(rows[0], addresses, torch.tensor([75, 8, 0], device=device))

    caches, counts = (
        [[*map(scattered, zip(*side, strict=True))] for side in held],
        torch.tensor(lengths, device=device),
    )
    tables = [None] * 2 if is_int8 else [angles.cos().to(device), angles.sin().to(device)]
    gpu_cache.store(*caches[0], new[0].to(device), counts, True, *tables)
    gpu_cache.store(*caches[1], new[1].to(device), counts, False, None, None)
    mask = torch.rand(3, 1, 1, 128) < 0.8
    (k, k_scales), (v, v_scales) = caches
    given = (
        q.to(device),
        k,
        v,
        0.25,
        mask.to(device),
        None,
        None,
        0.0,
        None,
        False,
        k_scales,
        v_scales,
        None,
        128,
    )
    y = ops.DIRECT[ops.attend](*given, lengths=counts).cpu()
    for row, (past, n) in enumerate(zip(pasts, lengths, strict=False)):
        past[:, 0, :, n - 1] = torch.stack([each[row, :, 0] for each in entries])
        (k, k_scales), (v, v_scales) = (stored(past[side, :, :, :n], side) for side in (0, 1))
        options = {"mask": mask[row, ..., -n:], "k_scales": k_scales, "v_scales": v_scales}
        assert_matches(
            y[row], DEFINITIONS[attention](q[row, None].double(), k, v, 0.25, **options)[0]
        )
    assert not y[2].any()


@pytest.mark.parametrize(
    ("past", "padding", "is_torchs"), [(0, 0, True), (9, 0, True), (0, 1, False)]
)
def test_a_causal_prompt_goes_to_torchs_attention(device, monkeypatch, past, padding, is_torchs):
    calls, on_gpu, length = [], ops.on_gpu, 64 + past
    monkeypatch.setattr(
        ops, "on_gpu", lambda *args, **named: calls.append(1) or on_gpu(*args, **named)
    )
    q, (k, v) = torch.randn(1, 2, 64, 16).half(), torch.randn(2, 1, 1, 80, 16).half()
    mask = torch.ones(1, 1, 64, length, dtype=torch.bool).tril(past) & (
        torch.arange(length) >= padding
    )
    on_device = [x.to(device) for x in (q, k, v, mask)]
    y = ops.attend(
        *on_device[:3], 0.25, on_device[3], None, None, 0.0, None, False, None, None, None, length
    )
    expected = reference(q, k[:, :, :length], v[:, :, :length], 0.25, mask)
    # torch's flash attention rounds its weights to 16 bits.
    assert (y.cpu() - expected).abs().max() < 4 * torch.finfo(torch.half).eps * v.abs().max()
    assert bool(calls) != is_torchs and y.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("width", "block", "signed", "inverse"),
    [(2048, 2048, False, False), (100, 32, True, True), (6, 2, True, False)],
)
def test_the_hadamard_transform_matches_its_definition(device, width, block, signed, inverse):
    x = torch.randn(3, width)
    y = hadamard(x.to(device), block, signed, inverse).cpu()
    assert_matches(y, DEFINITIONS[hadamard](x.double(), block, signed, inverse))


def test_a_norm_of_rows_wider_than_a_program(device):
    x, (weight, bias) = (torch.randn(2, 16500) + 3).bfloat16(), torch.randn(2, 16500)
    y = gpu_rows.norm(x.to(device), "layer", weight.to(device), bias.to(device), 0.1, torch.float32)
    assert_matches(
        y.cpu(), torch.layer_norm(x.double(), (16500,), weight.double(), bias.double(), 0.1)
    )
