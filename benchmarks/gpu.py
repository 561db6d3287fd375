"""Times fxlathe's int4 on a GPU beside its peers, on Llama-3-8B's shape with random weights.

    python benchmarks/gpu.py               the peers, side by side
    python benchmarks/gpu.py --profile     the kernels of a decode step and of a prompt
    python benchmarks/gpu.py --tune        each product's time with other tilings

The peers are transformers' model in bf16: eager; compiled, with a static cache and CUDA graphs; and
the same with torch's int4 kernel in each linear layer. A peer's decode feeds each token back on the
device, while ours also hands it to the host, as `fxlathe.stream` does.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import fxlathe
from fxlathe.formats import gpu_products
from fxlathe.formats.gpu_packing import packing_of, tiling_for
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.formats.pack import pack
from fxlathe.generation.gpu.capture import Captured
from fxlathe.generation.inputs import generation_config
from fxlathe.generation.opened import Opened
from fxlathe.generation.planning import engine_of
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.sequence import capacity_for
from fxlathe.kernels import gpu
from fxlathe.kernels.library import DEFINITIONS
from fxlathe.kernels.machine import GpuBandwidth, machine
from fxlathe.passes.driver import Declined

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PROMPT, GROUP = 16, 128
Rate = Callable[[], float]


def dense_model(arguments: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_3_8B | arguments.sizes, eos_token_id=None)
    with arguments.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class TorchInt4(nn.Module):
    """Random codes, since only its speed is of interest."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        rows, cols = layer.weight.shape
        codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, device=layer.weight.device)
        scales = layer.weight.new_zeros(cols // GROUP, rows, 2)
        scales[..., 0] = 0.004
        self.codes = nn.Parameter(torch._convert_weight_to_int4pack(codes, 8), requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, GROUP, self.scales)
        return y.unflatten(0, x.shape[:-1])


def with_torchs_int4(model: nn.Module) -> nn.Module:
    for parent in [*model.modules()]:
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, TorchInt4(child))
    return model


def seconds(device: torch.device, run: Callable[[], object]) -> float:
    gpu.runtime(device).synchronize(device)
    start = time.perf_counter()
    run()
    gpu.runtime(device).synchronize(device)
    return time.perf_counter() - start


def prompt(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def our_decode(model: Any, batch: int, count: int) -> Rate:
    def rate() -> float:
        tokens = fxlathe.stream(model, prompt(model, batch, PROMPT), count + 1)
        next(tokens)
        return batch * count / seconds(model.device, lambda: [*tokens])

    return rate


def our_prefill(model: Any, length: int) -> Rate:
    """On the engine, as `fxlathe bench` has it: `generate` would first look the model over."""
    opened = Opened(
        engine_of(model), lambda: model, generation_config(model), 0, None, None, model.device
    )
    ids = prompt(model, 1, length)
    return lambda: length / seconds(model.device, lambda: [*opened.stream(ids, max_new_tokens=1)])


def peer_decode(model: Any, batch: int, count: int, compiled: bool) -> Rate:
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + count)

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        logits = model(ids, position_ids=positions, cache=cache, logits_to_keep=1).logits
        return logits.argmax(-1)

    quick = (
        torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=False)
        if compiled
        else step
    )
    positions = torch.arange(PROMPT + count, device=model.device)[None]

    def decode(ids: Tensor) -> None:
        for at in range(PROMPT, PROMPT + count):
            ids = quick(ids.clone(), positions[:, at, None].clone())

    def rate() -> float:
        cache.reset()
        ids = step(prompt(model, batch, PROMPT), positions[:, :PROMPT])
        return batch * count / seconds(model.device, lambda: decode(ids))

    return rate


def peer_prefill(model: Any, length: int, compiled: bool) -> Rate:
    def read(ids: Tensor) -> Tensor:
        return model(ids, logits_to_keep=1, use_cache=False).logits.argmax(-1)

    quick = (
        torch.compile(read, mode="reduce-overhead", fullgraph=True, dynamic=False)
        if compiled
        else read
    )
    ids = prompt(model, 1, length)
    return lambda: length / seconds(model.device, lambda: quick(ids))


def compare(arguments: argparse.Namespace, ours: Any) -> None:
    device, count, length = arguments.device, arguments.decode, arguments.prefill
    cuda, tensors = gpu.runtime(device), {id(x): x for x in (*ours.parameters(), *ours.buffers())}
    stored = sum(x.nbytes for x in tensors.values())
    table = ours.get_input_embeddings().weight_packed.nbytes  # A step reads only a row of it.
    work = {
        "decode, batch 1": lambda model, *how: (peer_decode if how else our_decode)(
            model, 1, count, *how
        ),
        "decode, batch 16": lambda model, *how: (peer_decode if how else our_decode)(
            model, 16, count, *how
        ),
        f"prefill of {length}": lambda model, *how: (peer_prefill if how else our_prefill)(
            model, length, *how
        ),
    }
    cases = {(name, "fxlathe int4"): make(ours) for name, make in work.items()}
    cuda.empty_cache()
    cuda.reset_peak_memory_stats(device)
    for rate in cases.values():
        rate()
    peak, footprint = (
        cuda.max_memory_reserved(device),
        Footprint.of(engine_of(ours).runner.plan.form),
    )
    state = max(16 * footprint(PROMPT + 256), footprint(capacity_for(length)))
    print(
        f"memory: {stored / 1e9:.2f} GB of weights, and {(peak - stored) / 1e9:.2f} GB more, "
        f"of which the state takes up to {state / 1e9:.2f}"
    )

    # At once, since the peers take minutes to compile.
    bandwidth = GpuBandwidth(device)
    for (name, who), rate in cases.items():
        print(f"{name}, {who}: {rate():.0f} tokens/s, beside reads of {bandwidth() / 1e9:.0f} GB/s")

    dense = dense_model(arguments)
    peers = {"eager bf16": (lambda: dense, False), "compiled bf16": (lambda: dense, True)}
    peers["torch's int4"] = lambda: with_torchs_int4(dense_model(arguments)), True
    for peer in arguments.peers:
        model = peers[peer][0]()
        for name, make in work.items():
            if peer == "torch's int4" and name != "decode, batch 1":
                continue  # Each takes a minute to compile.
            try:
                rate = make(model, peers[peer][1])
                print(f"{name}, {peer}: {max(rate() for _ in range(3)):.0f} tokens/s, warming up")
                cases[name, peer] = rate
            except Exception as error:  # The others' figures still count.
                print(f"{name}, {peer}: failed with {error!r}")
    reads = []
    rates: dict[tuple[str, str], list[float]] = {case: [] for case in sorted(cases)}
    for _ in range(arguments.rounds):
        for case, found in rates.items():
            found.append(cases[case]())
        reads.append(bandwidth())
        print("round:", *(f"{found[-1]:.0f}" for found in rates.values()))
    print(f"\n{machine(device)} reads {(read := statistics.median(reads)) / 1e9:.0f} GB/s")
    for (name, who), found in rates.items():
        rate, own = statistics.median(found), statistics.median(rates[name, "fxlathe int4"])
        print(
            f"{name:18} {who:14} {rate:8.0f} tokens/s ({min(found):.0f} - {max(found):.0f}); "
            f"ours is {own / rate:.2f}x"
        )
    share = statistics.median(rates["decode, batch 1", "fxlathe int4"]) * (stored - table) / read
    print(f"our decode at batch 1 reads its weights at {share:.0%} of that bandwidth")


def profile(arguments: argparse.Namespace, ours: Any) -> None:
    for rate in (
        our_decode(ours, 1, 64),
        our_decode(ours, 16, 64),
        our_prefill(ours, arguments.prefill),
    ):
        rate()
        with torch.profiler.profile() as seen:
            print(f"{rate():.0f} tokens/s")
        print(seen.key_averages().table(sort_by="self_device_time_total", row_limit=14))


def tune(arguments: argparse.Namespace) -> None:
    """Each product runs in one CUDA graph on several weights in turn, so that none stays cached."""
    device, sizes = arguments.device, LLAMA_3_8B | arguments.sizes
    width, hidden = sizes["hidden_size"], sizes["intermediate_size"]
    shapes = (width, width, False), (hidden, width, True), (width, hidden, False)
    for (rows, cols, gate), count in itertools.product(shapes, (1, 16, arguments.prefill)):
        layout, x = (
            Layout.choose("int4", rows, cols),
            torch.randn(count, cols, device=device).bfloat16(),
        )
        data, each = pack(torch.randn(rows, cols), str(layout)).to(device), 1 + gate
        calls = [
            gpu_products.Layers(
                x,
                [data.clone() for _ in range(each)],
                [None] * each,
                [layout] * each,
                x.dtype,
                gate=gate,
            )
            for _ in range(16)
        ]
        usual = tiling_for(packing_of(layout), gpu.span_for(count, 128), gate)
        if count == 1:
            others = [
                {"steps": steps, "warps": steps // per} for steps in (16, 32, 128) for per in (4, 8)
            ]
        elif usual.slices > 1:
            others = [
                {"rows": n, "slices": slices, "warps": slices}
                for n in (16, 32, 64)
                for slices in (2, 4)
            ]
        else:
            others = [
                {"rows": n, "inputs": m, "warps": w}
                for n, m, w in ((128, 64, 4), (128, 128, 8), (256, 64, 8), (64, 128, 4))
            ]
        for tiling in dict.fromkeys(dataclasses.replace(usual, **other) for other in ({}, *others)):

            def run(calls: Any = calls) -> Tensor:
                return [gpu_products.linears(call, DEFINITIONS[packed_linear]) for call in calls][
                    -1
                ][0]

            with mock.patch.object(gpu_products, "tiling_for", return_value=tiling):
                try:
                    graph = Captured(run, device, None)
                except Declined:  # A warning has said why.
                    continue
            spent = min(seconds(device, graph) for _ in range(arguments.rounds)) / len(calls)
            rates = f"{each * layout.nbytes / spent / 1e9:.0f} GB/s, "
            rates += f"{2e-12 * each * count * rows * cols / spent:.0f} Top/s"
            print(f"{count} x {layout}{', gated' * gate}: {spent * 1e6:.1f} us, {rates}, {tiling}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", type=gpu.checked_device, default="cuda")
    parser.add_argument(
        "--sizes",
        type=json.loads,
        default={},
        help='other than the 8B\'s, as {"num_hidden_layers": 4}',
    )
    parser.add_argument(
        "--peers", nargs="*", default=["eager bf16", "compiled bf16", "torch's int4"]
    )
    for flag, default in (("--decode", 128), ("--prefill", 2048), ("--rounds", 5)):
        parser.add_argument(flag, type=int, default=default)
    for flag in ("--profile", "--tune"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    with torch.no_grad():
        if arguments.tune:
            return tune(arguments)
        ours = fxlathe.compress(dense_model(arguments), weights="int4")
        (profile if arguments.profile else compare)(arguments, ours)


if __name__ == "__main__":
    main()
