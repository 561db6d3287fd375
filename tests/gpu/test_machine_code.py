"""Compiles each kernel for Ampere and Hopper, which needs no GPU, and reads what comes out."""

import itertools
import os
import re

import pytest
import torch

from fxlathe.backends.gpu import ops
from fxlathe.formats import gpu_products
from fxlathe.formats.layout import Layout
from fxlathe.formats.table import FORMATS
from fxlathe.kernels import gpu_cache, gpu_rows, torch_private
from fxlathe.kernels.gpu_attention import Scattered
from support.ahead_of_time import MOST_SHARED_BYTES, compiling_for

WIDTH, HIDDEN = 4096, 14336
GRIDS = {"q4": "q4:{}x{}:g128:f16:zeros:ordered", "nf4": "nf4:{}x{}:g64:f32"}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(format, rows, cols):
    layout = (
        Layout.parse(GRIDS[format].format(rows, cols))
        if format in GRIDS
        else Layout.choose(format, rows, cols)
    )
    return empty(layout.nbytes, dtype=torch.uint8), layout


def layers(format, count, rows=(WIDTH,), cols=WIDTH, **fused):
    datas, layouts = zip(*(weight(format, each, cols) for each in rows), strict=True)
    call = gpu_products.Layers(
        empty(count, cols), datas, [None] * len(rows), layouts, torch.bfloat16, **fused
    )
    return lambda: gpu_products.linears(call, None)


def experts(count):
    (data, layout), x = weight("int4", 1536, 2048), empty(count, 2048)
    picks = empty(count, dtype=torch.long)
    call = gpu_products.Experts(
        x, data.repeat(8, 1), picks, layout, x.dtype, 1, "silu", x, empty(8, 1536)
    )
    return lambda: gpu_products.experts(call, None)


def attention(queries, dtype, sinks=None, softcap=0.0):
    table, new = empty(2, dtype=torch.long), empty(2, 8, queries, 128)
    cache, scales = empty(2, 8, 4096, 128, dtype=dtype), empty(2, 8, 4096, dtype=torch.float32)
    if queries == 1:
        cache, scales = (Scattered(x, table, table) for x in (cache, scales))
    scales, angles = (scales, None) if dtype == torch.int8 else (None, new)
    q, mask = empty(2, 32, queries, 128), empty(2, 1, queries, 4096, dtype=torch.bool)
    given = (
        q,
        cache,
        cache,
        0.1,
        mask,
        None,
        None,
        softcap,
        None,
        False,
        scales,
        scales,
        sinks,
        4096,
    )

    def run():
        gpu_cache.store(cache, scales, new, table if queries == 1 else 4096, True, angles, angles)
        ops.DIRECT[ops.attend](*given, lengths=table if queries == 1 else None)

    return run


def rows():
    gpu_products.rows(empty(3, dtype=torch.long), *weight("int8", 999, WIDTH), torch.bfloat16, None)
    gpu_products.rows(None, *weight("nf4", WIDTH, WIDTH), torch.float16, None)
    gpu_rows.norm(empty(3, WIDTH), "layer", empty(WIDTH), empty(WIDTH), 1e-5, torch.bfloat16)
    gpu_rows.rotate_blocks(empty(3, WIDTH), 128, None)


GATED = {"norm": "rms", "weight": empty(WIDTH), "activation": "silu", "gate": True}
CASES = {
    "siblings": layers("int4", 1, (WIDTH, 1024, 1024), HIDDEN, norm="rms", weight=empty(HIDDEN)),
    "residual at batch 16": layers("int4", 16, cols=HIDDEN, residual=empty(16, WIDTH)),
    "gated prefill": layers("int4", 2048, (HIDDEN, HIDDEN), **GATED),
    "int5": layers("int5", 2048),
    "the widest trellis": layers("int5t", 1),
    "one row, groups of 64": layers("int4", 4, (1,), 576),
    "nuq": layers("nuq", 16, norm="layer", activation="gelu"),
    "q4": layers("q4", 16),
    "sorted experts": experts(512),
    "decode": attention(1, torch.bfloat16, sinks=empty(32, 1, 1)),
    "prefill": attention(512, torch.bfloat16, softcap=30.0),
    "rows": rows,
}
if os.environ.get("FXLATHE_EXHAUSTIVE"):
    CASES |= {"experts": experts(2), "int8 cache": attention(1, torch.int8)}
    for format, count in itertools.product((*FORMATS, *GRIDS), (1, 16, 32, 2048)):
        CASES[f"{format} at batch {count}"] = layers(format, count)


@pytest.mark.parametrize("capability", MOST_SHARED_BYTES)
@pytest.mark.parametrize("case", CASES)
def test_kernels_fit_and_neither_spill_nor_load_narrowly_in_their_loops(case, capability):
    with compiling_for(capability) as kernels:
        CASES[case]()
    assert kernels
    for kernel in kernels:
        assert kernel.shared <= MOST_SHARED_BYTES[capability], kernel.name
        assert not [name for name in kernel.in_loops if name.startswith(("LDL", "STL"))], (
            kernel.name
        )
        names, hot = " ".join(kernel.instructions), " ".join(kernel.in_loops)
        if kernel.name.startswith("products") or kernel.name == "attention.attend":
            # A grid's prompt has tiles of one step, which are 8 bytes for each thread.
            wide = "64" if case.endswith(tuple(f"{x} at batch 2048" for x in GRIDS)) else "128"
            assert re.search(rf"LDG\S*\.{wide}", names), "its loads are narrow"
        if kernel.name == "attention.attend":
            assert re.search(r"LDG\S*\.128", hot), "it reads its cache in narrow loads"
        if kernel.name.startswith("products") and "IDP.4A" in hot:
            assert "BAR.SYNC" not in hot, "a vector's threads wait for each other"
        if kernel.name.startswith("products"):
            assert "LDS.U8" not in hot, "weights pass through shared memory a byte at a time"
    if capability == 90 and "prefill" in case:
        assert any("GMMA" in name for name in kernels[-1].instructions), (
            "Hopper's own tensor cores are idle"
        )


def test_a_launch_is_no_write_to_its_operands():
    x, weight = torch.ones(1, 64), torch.ones(64)
    torch_private.mark_copy_on_write(weight)
    with compiling_for(90):
        gpu_rows.norm(x, "rms", weight, None, 1e-5, x.dtype)
    assert torch_private.is_copy_on_write(weight)
