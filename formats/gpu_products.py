"""Runs packed weights on a GPU. Each function takes the aten definition that it must match."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxlathe.formats.gpu_packing import Packing, Tiling, made_up_weight, packing_of, tiling_for
from fxlathe.formats.layout import PANEL_ROWS, STEP_COLS, Layout
from fxlathe.kernels import gpu
from fxlathe.kernels.gpu_rows import ACTIVATIONS, normed, widened
from fxlathe.kernels.torch_private import address_of

Definition = Callable[..., Tensor]

_TRIED_EXPERTS = 3


def _slack(packing: Packing) -> float:
    """A tie in the rounding to int8 may fall either way."""
    return 5e-3 if packing.rounds_inputs else 1e-5


def _few(count: int, tiling: Tiling) -> int:
    """Inputs for a trial: a whole tile, and a ragged one."""
    return min(count, tiling.inputs + 1)


def _prepare(
    x: Tensor, count: int, datas: Any, outputs: Any, packing: Packing, tiling: Tiling, **rest: Any
) -> Any:
    """Each weight's form of `count` inputs, and their scales."""
    width, total = packing.steps * STEP_COLS, len(datas) * count
    is_exact = rest["NORM"] is None and rest["ACTIVATION"] is None and rest["factor"] is None
    floats = (
        torch.bfloat16
        if is_exact and x.dtype == torch.bfloat16 and tiling.inputs > 1
        else torch.float32
    )
    prepared = x.new_empty(total * width, dtype=torch.int8 if packing.rounds_inputs else floats)
    steps = x.new_empty(total * packing.input_scales, dtype=torch.float32)
    span = gpu.span_for(width)
    arguments = packing, span, x, datas, outputs, prepared, steps
    grid, warps = (count, len(datas)), gpu.warps_for(span)
    gpu.launch("inputs.prepare", x.device, grid, *arguments, **rest, num_warps=warps)
    return prepared, steps


class Layers(NamedTuple):
    """Layers of one input and format, between a norm and an activation, a gate or a residual."""

    x: Tensor
    datas: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    layouts: Sequence[Layout]
    dtype: torch.dtype
    norm: str | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    activation: str | None = None
    gate: bool = False
    residual: Tensor | None = None

    def defined(self, product: Definition) -> list[Tensor]:
        x = normed(self.x, self.norm, self.weight, self.bias, self.eps)
        weights = zip(self.datas, self.biases, map(str, self.layouts), strict=True)
        first, *others = (product(x, *each) for each in weights)
        first = ACTIVATIONS[self.activation](first)
        if self.residual is not None:
            first = first + self.residual.reshape(first.shape)
        return [first * others[0]] if self.gate else [first, *others]

    def empty_results(self) -> list[Tensor]:
        layouts, leading = self.layouts[:1] if self.gate else self.layouts, self.x.shape[:-1]
        return [self.x.new_empty((*leading, each.rows), dtype=self.dtype) for each in layouts]


def _launch_layers(call: Layers, packing: Packing, tiling: Tiling) -> list[Tensor]:
    count, ys = call.x.numel() // packing.cols, call.empty_results()
    datas, outputs = tuple(call.datas), tuple(each.rows for each in call.layouts)
    norm = {"NORM": call.norm, "weight": call.weight, "bias": call.bias, "epsilon": call.eps}
    plain = {"factor": None, "offsets": None, "repeats": 1, "ACTIVATION": None}
    prepared = _prepare(call.x, count, datas, outputs, packing, tiling, **norm, **plain)
    tiles = sum(-(-y.shape[-1] // tiling.rows) for y in ys) * -(-count // tiling.inputs)
    biases = None if call.biases[0] is None else tuple(call.biases)
    arguments = prepared, datas, outputs, biases, call.residual, tuple(ys), count, packing, tiling
    gpu.launch(
        "products.linear",
        call.x.device,
        (tiles,),
        *arguments,
        call.activation,
        num_warps=tiling.warps,
    )
    return ys


def linears(call: Layers, product: Definition) -> list[Tensor]:
    """Either all of the layers have a bias, of one type, or none has."""
    packing, device = packing_of(call.layouts[0]), call.x.device
    count = call.x.numel() // packing.cols
    tiling = tiling_for(packing, gpu.span_for(count, 128), call.gate)
    lists: Any = {name: [*map(gpu.dense, getattr(call, name))] for name in ("datas", "biases")}
    single = {name: gpu.dense(getattr(call, name)) for name in ("x", "weight", "bias", "residual")}
    call = call._replace(**lists, **single)

    def trial(random: torch.Generator) -> Any:
        weights = (made_up_weight(each, random, tiling.rows) for each in call.layouts)
        datas, layouts = zip(*weights, strict=True)

        small = call._replace(
            x=gpu.made_up_dense(call.x, random, _few(count, tiling), packing.cols),
            datas=[data.to(device) for data in datas],
            biases=[
                gpu.made_up_dense(x, random, each.rows)
                for x, each in zip(call.biases, layouts, strict=True)
            ],
            layouts=layouts,
            weight=gpu.made_up_dense(call.weight, random, packing.cols),
            bias=gpu.made_up_dense(call.bias, random, packing.cols),
            residual=gpu.made_up_dense(call.residual, random, _few(count, tiling), layouts[0].rows),
        )
        expected = Layers(*gpu.on_host(small)).defined(product)
        return _launch_layers(small, packing, tiling), expected, _slack(packing)

    types = [x if x is None else x.dtype for x in (call.biases[0], *single.values())]
    variant = *call.layouts, tiling, call.dtype, call.norm, call.activation, call.gate, *types
    if count and packing.block <= gpu.LONGEST_SPAN and gpu.passes("linear", device, variant, trial):
        return _launch_layers(call, packing, tiling)
    return [y.to(call.dtype) for y in call.defined(product)]


class Experts(NamedTuple):
    """Each row of `activation(x) * factor` comes `repeats` times, for the experts in `picks`."""

    x: Tensor
    data: Tensor | Sequence[Tensor]
    picks: Tensor
    layout: Layout
    dtype: torch.dtype
    repeats: int = 1
    activation: str | None = None
    factor: Tensor | None = None
    bias: Tensor | None = None

    def defined(self, product: Definition) -> Tensor:
        x, picks = ACTIVATIONS[self.activation](widened(self.x)), self.picks.flatten()
        x = x if self.factor is None else x * self.factor
        x = x.reshape(-1, self.layout.cols).repeat_interleave(self.repeats, 0)
        stack = self.data if isinstance(self.data, Tensor) else torch.stack([*self.data])
        y = product(x, stack, picks, str(self.layout))
        if self.bias is not None:
            held = picks.clamp(0, len(stack) - 1)
            y = y + self.bias[held] * (held == picks)[:, None]
        return y


def _launch_experts(call: Experts, packing: Packing, tiling: Tiling, span: int) -> Tensor:
    picks, stack, rows, device = call.picks, len(call.data), call.layout.rows, call.x.device
    count, held, data = len(picks), picks.clamp(0, stack - 1), call.data[0]
    if isinstance(call.data, Tensor):
        offsets = held * call.data.stride(0)
    else:
        apart = tuple(address_of(x) - address_of(data) for x in call.data)
        offsets = gpu.constant(apart, torch.int64, device)[held]
    gate = {"ACTIVATION": call.activation, "factor": call.factor, "repeats": call.repeats}
    plain = {"NORM": None, "weight": None, "bias": None, "epsilon": 0.0}
    prepared = _prepare(
        call.x, count, (data,), (rows,), packing, tiling, offsets=offsets, **gate, **plain
    )
    tiles, order, bounds = count, None, None
    if tiling.inputs > 1:
        ranked, order = picks.sort()
        bounds = torch.searchsorted(ranked, torch.arange(stack + 1, device=device))
        tiles = count // tiling.inputs + min(stack, count)
    y = call.x.new_zeros((count, rows), dtype=call.dtype)
    arguments = prepared, data, rows, offsets, picks, order, bounds, call.bias, y, count, stack
    grid, constants = (tiles, -(-rows // tiling.rows)), (packing, tiling, span)
    gpu.launch("products.experts", device, grid, *arguments, *constants, num_warps=tiling.warps)
    return y


def experts(call: Experts, product: Definition) -> Tensor:
    """As [picks, outputs]."""
    packing, device, stack = packing_of(call.layout), call.x.device, len(call.data)
    count, span = call.picks.numel(), gpu.span_for(stack, 1 << 30)
    # Sorting pays once most experts have several rows.
    tiling = tiling_for(packing, 1 if count <= 2 * stack else 16 if count <= 32 * stack else 64)
    data = gpu.dense(call.data) if isinstance(call.data, Tensor) else [*map(gpu.dense, call.data)]
    single = {name: gpu.dense(getattr(call, name)) for name in ("x", "factor", "bias")}
    call = call._replace(data=data, picks=gpu.dense(call.picks.flatten().long()), **single)

    def trial(random: torch.Generator) -> Any:
        kept, inputs = min(stack, _TRIED_EXPERTS), _few(count, tiling) + 1
        weights = (made_up_weight(call.layout, random, tiling.rows) for _ in range(kept))
        datas, layouts = zip(*weights, strict=True)

        picks = torch.randperm(2 * inputs, generator=random, device="cpu") % (kept + 1)
        small = call._replace(
            x=gpu.made_up_dense(call.x, random, inputs, packing.cols),
            data=torch.stack(datas).to(device),
            picks=picks.to(device),
            layout=layouts[0],
            repeats=2,
            factor=gpu.made_up_dense(call.factor, random, inputs, packing.cols),
            bias=gpu.made_up_dense(call.bias, random, kept, layouts[0].rows),
        )
        expected = Experts(*gpu.on_host(small)).defined(product)
        return [_launch_experts(small, packing, tiling, span)], [expected], _slack(packing)

    types = [x if x is None else x.dtype for x in single.values()]
    variant = call.layout, tiling, span, call.dtype, call.activation, *types
    if (
        count
        and packing.block <= gpu.LONGEST_SPAN
        and gpu.passes("experts", device, variant, trial)
    ):
        return _launch_experts(call, packing, tiling, span)
    return call.defined(product).to(call.dtype)


def rows(
    ids: Tensor | None, data: Tensor, layout: Layout, dtype: torch.dtype, definition: Definition
) -> Tensor:
    """Without `ids`, every row. One that is out of range gives NaN."""
    packing = packing_of(layout)
    span = max(gpu.span_for(layout.padded_cols, 256), layout.block)
    tile = min(max(4096 // span, 1), PANEL_ROWS)

    def run(ids: Tensor | None, data: Tensor, layout: Layout) -> Tensor:
        y = data.new_empty(
            (*((layout.rows,) if ids is None else ids.shape), layout.cols), dtype=dtype
        )
        count, warps = y.numel() // layout.cols, gpu.warps_for(tile * span)
        grid = -(-count // tile), -(-layout.padded_cols // span)
        arguments = ids, count, data, layout.rows, y, packing, tile, span
        gpu.launch("rows.unpack", data.device, grid, *arguments, num_warps=warps)
        return y

    def trial(random: torch.Generator) -> Any:
        codes, small = made_up_weight(layout, random, PANEL_ROWS)
        some = (
            None
            if ids is None
            else torch.tensor([0, small.rows - 1, small.rows // 2], device="cpu")
        )
        result = run(None if some is None else some.to(data.device), codes.to(data.device), small)
        return [result], [definition(some, codes, str(small), torch.float64)], 1e-5

    fits = (ids is None or ids.numel()) and span <= gpu.LONGEST_SPAN
    if fits and gpu.passes("unpack", data.device, (layout, dtype, ids is None), trial):
        return run(None if ids is None else gpu.dense(ids.long()), gpu.dense(data), layout)
    return definition(ids, data, str(layout), dtype)
