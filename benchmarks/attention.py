"""Times the attention operator beside torch's CPU SDPA: `python benchmarks/attention.py [PART]`.

Every call goes through torch's dispatcher, as in a graph. `FXLATHE_ISA` picks the instruction set.

Decode cycles through 512 MB of caches, so that keys come from memory, as in a model. Its speed-up
is over the faster of SDPA with `enable_gqa` and SDPA with a key/value head's queries stacked as
rows, and its share of bandwidth is of a plain read in the same rounds. `slots` decodes from 32
used slots of a small and a large cache, `depth` takes steps of several sizes at the end of a long
text, and `memory` gives the growth of peak resident memory in one prefill.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from timing import Bandwidth, interleaved, machine, medians
from torch import Tensor

from fxlathe.kernels import native
from fxlathe.kernels.attention import attention, kernel_arguments, to_int8
from fxlathe.kernels.machine import peak_bytes

WIDTH = 64
SCALE = WIDTH**-0.5
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# A model's layers push each other's keys out of the processor's caches, and so do this many bytes.
ALL_LAYERS_BYTES = 512 << 20

sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def for_each(
    layers: Iterable[tuple[Tensor, ...]], call: Callable[..., Tensor]
) -> Callable[[], object]:
    return lambda: [call(*layer) for layer in layers]


def on_int8(q: Tensor, k: Tensor, k_scales: Tensor, v: Tensor, v_scales: Tensor) -> Tensor:
    return attention(q, k, v, SCALE, k_scales=k_scales, v_scales=v_scales)


def stacked_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With a KV head's queries as rows, which is faster than `enable_gqa` for one token."""
    return sdpa(q.view(1, k.shape[1], -1, WIDTH), k, v)


def decode() -> None:
    bandwidth = Bandwidth(ALL_LAYERS_BYTES)
    table("Heads", "Cache", "Ours, µs", "SDPA", "Stacked SDPA", "Speed-up", "GB/s", "Of bandwidth")
    for (heads, kv_heads), name in itertools.product(((9, 3), (32, 32)), (*DTYPES, "int8")):
        q = torch.randn(1, heads, 1, WIDTH).to(DTYPES.get(name, torch.float32))
        k, v = torch.randn(2, 1, kv_heads, 4096, WIDTH).to(q.dtype)
        cache = (k, v) if name in DTYPES else (*to_int8(k, rotate=True), *to_int8(v, rotate=False))
        nbytes = sum(x.nbytes for x in cache)
        layers = [(q, *(x.clone() for x in cache)) for _ in range(ALL_LAYERS_BYTES // nbytes)]
        calls: dict[str, Callable[..., Tensor]] = {"ours": on_int8}
        if name in DTYPES:
            ours = functools.partial(attention, scale=SCALE)
            calls = {"ours": ours, "sdpa": sdpa, "stacked": stacked_sdpa}
        cases = {key: for_each(layers, call) for key, call in calls.items()}
        seconds = medians(cases | {"read": bandwidth}, rounds=7)
        speed = nbytes * len(layers) / seconds["ours"]
        times = [f"{seconds[key] / len(layers) * 1e6:.0f}" for key in calls]
        ratio = [""] * 3
        if name in DTYPES:
            ratio = [f"{min(seconds['sdpa'], seconds['stacked']) / seconds['ours']:.2f}"]
        share = speed / (bandwidth.nbytes / seconds["read"])
        row(f"{heads}/{kv_heads}", name, *times, *ratio, f"{speed / 1e9:.0f}", f"{share:.0%}")


def prefill() -> None:
    table("Case", "Type", "Ours, ms", "SDPA", "Speed-up")
    for title, batch, heads, kv_heads, length, width, causal, names in (
        ("causal 2048, 9/3 heads", 1, 9, 3, 2048, 64, True, DTYPES),
        ("causal 2048, 32/32 heads", 1, 32, 32, 2048, 64, True, DTYPES),
        ("causal 512, 9/3 heads", 1, 9, 3, 512, 64, True, ["f32"]),
        ("ViT-base: 197 tokens, 12 heads", 1, 12, 12, 197, 64, False, ["f32"]),
        ("MiniLM: 16 x 64 tokens, 12 heads of 32", 16, 12, 12, 64, 32, False, ["f32"]),
    ):
        for name in names:
            q, k, v = (
                torch.randn(batch, length, count, width).to(DTYPES[name]).transpose(1, 2)
                for count in (heads, kv_heads, kv_heads)
            )
            diagonal = 0 if causal else None
            cases = {
                "ours": functools.partial(attention, q, k, v, width**-0.5, diagonal=diagonal),
                "sdpa": functools.partial(sdpa, q, k, v, is_causal=causal),
            }
            ours, theirs = medians(
                cases, rounds=5, repeats=1 + 2**20 // length**2 // batch
            ).values()
            row(title, name, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}")


def encoder() -> None:
    table("Case", "In f32, ms", "In 16-bit integers", "SDPA", "Speed-up")
    for title, heads, length in (("whisper-tiny", 6, 1500), ("SigLIP-base", 12, 1024)):
        q, k, v, out = torch.randn(4, 1, length, heads, WIDTH).transpose(2, 3)
        given = kernel_arguments(out, q, k, v, SCALE)
        cases = {
            "f32": functools.partial(native.run, "attention", **given),
            "i16": functools.partial(native.run, "attention", **given | {"coarse": True}),
            "sdpa": functools.partial(sdpa, q, k, v),
        }
        seconds = medians(cases, rounds=9)
        times = (f"{each * 1e3:.2f}" for each in seconds.values())
        row(
            f"{title}: {length} tokens, {heads} heads",
            *times,
            f"{seconds['sdpa'] / seconds['i16']:.2f}",
        )


def depth() -> None:
    keys, heads = 8000, 32
    k, v = torch.randn(2, 1, heads, keys, WIDTH)
    (k_codes, k_scales), (v_codes, v_scales) = to_int8(k, rotate=True), to_int8(v, rotate=False)
    caches = {
        "f16": {"k": k.half(), "v": v.half()},
        "int8": {"k": k_codes, "v": v_codes, "k_scales": k_scales, "v_scales": v_scales},
    }
    table(f"Queries on {keys} keys, {heads}/{heads} heads", "f16 cache, ms", "int8 cache")
    for queries, coarse in (*((n, False) for n in (1, 4, 8, 16, 512)), (512, True)):
        q, out = torch.randn(2, 1, heads, queries, WIDTH)
        given = functools.partial(kernel_arguments, out, q, scale=SCALE, diagonal=keys - queries)
        cases = {
            name: functools.partial(native.run, "attention", **given(**cache) | {"coarse": coarse})
            for name, cache in caches.items()
        }
        times = (f"{each * 1e3:.2f}" for each in medians(cases, rounds=7).values())
        row(f"{queries}, in 16-bit integers" if coarse else queries, *times)


def slots() -> None:
    table("Mask", "Ours in 128, µs", "In 8192", "Ratio", "SDPA in 128", "In 8192")
    q = torch.randn(1, 9, 1, WIDTH)
    for name in ("bool", "f32"):
        ours, theirs = {}, {}
        for size in (128, 8192):
            k, v = torch.randn(2, 1, 3, size, WIDTH)
            mask = (torch.arange(size) < 32).view(1, 1, 1, size)
            mask = mask if name == "bool" else ~mask * torch.finfo(torch.float32).min
            ours[str(size)] = functools.partial(attention, q, k, v, SCALE, mask)
            theirs[str(size)] = functools.partial(sdpa, q, k, v, mask)
        small, large = interleaved(ours, rounds=41, repeats=200).values()
        ratio = statistics.median(b / a for a, b in zip(small, large, strict=True))
        times = (*map(statistics.median, (small, large)), *medians(theirs, repeats=10).values())
        cells = [f"{seconds * 1e6:.1f}" for seconds in times]
        row(name, *cells[:2], f"{ratio:.2f}", *cells[2:])


def memory() -> None:
    length = 16384
    q, k, v = (torch.randn(1, heads, length, WIDTH) for heads in (3, 1, 1))
    before = peak_bytes()
    result = attention(q, k, v, SCALE, diagonal=0)
    table("Causal prefill", "Peak memory grew, MB", "The result", "The scores of one head would be")
    sizes = (peak_bytes() - before, result.nbytes, 4 * length**2)
    row(f"{length} tokens, 3/1 heads", *(f"{size / 1e6:.1f}" for size in sizes))


# Memory is first, because a process's peak never falls again.
PARTS = {part.__name__: part for part in (memory, decode, slots, prefill, encoder, depth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="one part only")
    chosen = parser.parse_args().part
    print(machine())
    with torch.inference_mode():
        for name in [chosen] if chosen else PARTS:
            PARTS[name]()
