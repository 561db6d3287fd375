"""Attention as an online softmax. `kernels/attention.py` defines it, and `A` is an `Attending`.

A tile's rows are the queries of all heads that share a key/value head. With few tiles, several
programs take a share of the keys each, and `merge` joins their results.
"""

import triton
import triton.language as tl
from fxlathe.kernels.triton.rows import head_of, row_of
from fxlathe.kernels.triton.rowwise import tanh


@triton.jit
def _shown(mask: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if mask.dtype.is_floating():
        shown = ~(mask.to(tl.float32) <= (-65504.0 if mask.dtype == tl.float16 else -5e8))
    else:
        shown = mask == 0 if A.true_hides else mask != 0
    return shown


@triton.jit
def _span_shown(
    masks: tl.tensor, end: tl.tensor, last: tl.tensor, fill: tl.tensor, A: tl.constexpr
) -> tl.tuple:
    """The keys from the first to the last that a row sees. A row that sees none may weigh all."""
    firsts, ends = tl.zeros((A.rows, A.keys), tl.int32) + end, tl.zeros((A.rows, A.keys), tl.int32)
    for start in range(0, end, A.keys):
        key = start + tl.arange(0, A.keys)[None, :]
        shown = _shown(tl.load(masks + key, key < end, 0), A) & (key <= last) & (key < end)
        firsts, ends = (
            tl.where(shown, tl.minimum(firsts, key), firsts),
            tl.where(shown, key + 1, ends),
        )
    ends = tl.max(ends, 1)
    skips = tl.min(ends) > 0
    if not masks.dtype.element_ty.is_floating():
        skips = (skips & (fill < -1000)) | (fill == float("-inf"))
    return tl.where(skips, tl.min(firsts) // A.keys * A.keys, 0), tl.where(skips, tl.max(ends), end)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        total = tl.dot(a, b.to(tl.float32), total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _finished(total: tl.tensor, top: tl.tensor, weight: tl.tensor, sink: tl.tensor) -> tl.tensor:
    if sink is not None:
        weight += tl.exp(tl.load(sink).to(tl.float32) - tl.where(weight == 0, 0.0, top))
    return total / tl.where(weight == 0, 1.0, weight)


@triton.jit(do_not_specialize=["queries", "keys", "diagonal"])
def attend(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    k_scales: tl.tuple,
    v_scales: tl.tuple,
    mask: tl.tuple,
    bias: tl.tuple,
    sinks: tl.tuple,
    y: tl.tensor,
    shares: tl.tensor,
    lengths: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    diagonal: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    fill: tl.tensor,
    A: tl.constexpr,
) -> None:
    """With `lengths`, a row of the batch holds only the last so many of the `keys`."""
    tiles = tl.cdiv(queries * A.group, A.rows)
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    batch, kv_head = pair // A.kv_heads, pair % A.kv_heads
    # The last queries see the most keys, so they start first.
    row = (tiles - 1 - tl.program_id(0) % tiles) * A.rows + tl.arange(0, A.rows)[:, None]
    exists, row = row < queries * A.group, tl.minimum(row, queries * A.group - 1)
    query, head = row // A.group, kv_head * A.group + row % A.group
    held = keys if lengths is None else tl.load(lengths + batch).to(tl.int32)
    absent = keys - held
    last = query + diagonal - absent
    start, end = tl.full((), 0, tl.int32), tl.minimum(held, tl.max(last) + 1)
    if mask is not None:
        masks = row_of(mask, batch, head, query.to(tl.int64)) + absent
        if shares is None:
            start, end = _span_shown(masks, end, last, fill, A)
    if shares is not None:
        each = tl.cdiv(tl.maximum(end, 0), tl.num_programs(1) * A.keys) * A.keys
        start = tl.program_id(1) * each
        end = tl.minimum(end, start + each)

    across, along = tl.arange(0, A.key_span)[None, :], tl.arange(0, A.value_span)[None, :]
    asked = tl.load(row_of(q, batch, head, query.to(tl.int64)) + across, across < A.key_width, 0.0)
    if asked.dtype != k[0].dtype.element_ty:
        asked = asked.to(tl.float32)
    k_start, k_stride = head_of(k, batch, kv_head, A.key_width)
    v_start, v_stride = head_of(v, batch, kv_head, A.value_width)
    top, weight = tl.full((A.rows, 1), float("-inf"), tl.float32), tl.zeros((A.rows, 1), tl.float32)
    total = tl.zeros((A.rows, A.value_span), tl.float32)
    for tile in range(tl.cdiv(end - start, A.keys)):  # From `start`, Triton 3.7 loads narrowly.
        slot = start + tile * A.keys + tl.arange(0, A.keys)
        key, down = slot[None, :], slot[:, None].to(tl.int64)
        entries = tl.load(
            k_start + down * k_stride + across, (down < end) & (across < A.key_width), 0
        )
        values = tl.load(
            v_start + down * v_stride + along, (down < end) & (along < A.value_width), 0
        )
        if k_scales is not None:
            at, apart = head_of(k_scales, batch, kv_head, 1)
            entries = entries.to(tl.float32) * tl.load(at + down * apart, down < end, 0.0)
            at, apart = head_of(v_scales, batch, kv_head, 1)
            values = values.to(tl.float32) * tl.load(at + down * apart, down < end, 0.0)
        reached = (key <= last) & (key < end)
        shown = reached
        if mask is not None:
            given = tl.load(masks + key, key < end, 0)
            shown &= _shown(given, A)
        if A.has_unused_slots:
            used = tl.max(shown.to(tl.int32), 0)[:, None] > 0
            entries = tl.where(used | (tl.abs(entries.to(tl.float32)) < float("inf")), entries, 0)
            values = tl.where(used | (tl.abs(values.to(tl.float32)) < float("inf")), values, 0)
        scores = _product(asked, tl.trans(entries), None) * scale
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        if bias is not None:
            biases = row_of(bias, batch, head, query.to(tl.int64)) + absent
            scores += tl.load(biases + key, key < end, 0.0).to(tl.float32)
        if mask is not None:
            if given.dtype.is_floating():
                scores += given.to(tl.float32)
            else:
                scores = tl.where(shown, scores, fill)
        scores = tl.where(reached, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        odds, kept = tl.exp(scores - base), tl.exp(top - base)
        top, weight = higher, weight * kept + tl.sum(odds, 1, keep_dims=True)
        rounded = odds.to(asked.dtype)
        total = _product(rounded, values, total * kept)
        if asked.dtype != tl.float32:
            total = _product((odds - rounded.to(tl.float32)).to(asked.dtype), values, total)

    place, live = (batch * queries + query) * (A.kv_heads * A.group) + head, along < A.value_width
    if shares is None:
        sink = None if sinks is None else row_of(sinks, batch, head, query)
        tl.store(
            y + place * A.value_width + along, _finished(total, top, weight, sink), exists & live
        )
    else:
        share = shares + (place * tl.num_programs(1) + tl.program_id(1)) * (A.value_span + 4)
        tl.store(share + along, total, exists)
        tl.store(share + A.value_span, top, exists)
        tl.store(share + A.value_span + 1, weight, exists)


@triton.jit(do_not_specialize=["queries", "count"])
def merge(
    shares: tl.tensor,
    sinks: tl.tuple,
    y: tl.tensor,
    queries: tl.tensor,
    count: tl.tensor,
    A: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """One program for each query and head, whose `count` shares it joins."""
    place, each = tl.program_id(0).to(tl.int64), tl.arange(0, MOST)[:, None]
    share, along = shares + (place * count + each) * (A.value_span + 4), tl.arange(0, A.value_span)
    tops = tl.load(share + A.value_span, each < count, float("-inf"))
    top = tl.max(tops)
    kept = tl.exp(tops - tl.where(top == float("-inf"), 0.0, top))
    weight = tl.sum(kept * tl.load(share + A.value_span + 1, each < count, 0.0))
    total = tl.sum(kept * tl.load(share + along[None, :], each < count, 0.0), 0)
    heads: tl.constexpr = A.kv_heads * A.group
    query = place // heads
    sink = (
        None if sinks is None else row_of(sinks, query // queries, place % heads, query % queries)
    )
    tl.store(
        y + place * A.value_width + along,
        _finished(total, top, weight, sink),
        along < A.value_width,
    )
