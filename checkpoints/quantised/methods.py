"""The quantisers that write Hugging Face folders: which tensors make up a weight, and how."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored, decoded_once
from fxlathe.formats.grids import Grid, evenly_spaced, regrouped
from fxlathe.formats.table import GRIDS

Settings = dict[str, Any]
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# Scales of activations and of the cache, which fxlathe rounds in its own way or not at all.
_UNUSED = re.compile(
    r"(\w+_)?(input|output|activation|q|k|v|kv)_(scale|global_scale|scale_ub|zero_point)"
)


@dataclasses.dataclass
class Layer:
    """The tensors of one module. A reader takes out those that it uses."""

    name: str
    tensors: dict[str, StoredTensor]
    settings: Settings
    module: nn.Module | None

    def take(self, *names: str) -> list[StoredTensor]:
        if lacking := [name for name in names if name not in self.tensors]:
            raise ValueError(f"it has no {lacking[0]}")
        return [self.tensors.pop(name) for name in names]


Reader = Callable[[Layer], dict[str, Tensor]]


def _weight(
    layer: Layer, kind: str, bits: float, shape: Any, decode: Callable[[], Tensor | Grid]
) -> dict[str, Tensor]:
    """`decode` gives the whole matrix, with a row for each output."""

    def read(start: int, stop: int) -> Tensor | Grid:
        try:
            whole = decoded_once(decode)
        except (RuntimeError, IndexError, KeyError, AssertionError) as error:
            raise ValueError(
                f"the tensors of {layer.name} do not fit each other ({error})"
            ) from None
        if tuple((whole.codes if isinstance(whole, Grid) else whole).shape) != tuple(shape):
            raise ValueError(f"the tensors of {layer.name} do not give the shape {tuple(shape)}")
        return whole.rows(slice(start, stop)) if isinstance(whole, Grid) else whole[start:stop]

    weight = LazyWeight.of(Stored(*shape, read, kind, bits), torch.float32)  # type: ignore[call-arg]
    is_transposed = hasattr(layer.module, "nf")  # transformers' Conv1D.
    return {"weight": weight.t() if is_transposed else weight}


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """The fields of each row, which is one little-endian stream of bits."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> at & (1 << bits) - 1 for at in range(0, 8, bits)], -1).flatten(
            -2
        )
    eights = torch.unflatten(data, -1, (-1, bits)).long() << torch.arange(0, 8 * bits, 8)
    fields = eights.sum(-1, keepdim=True) >> torch.arange(0, 8 * bits, bits) & (1 << bits) - 1
    return fields.byte().flatten(-2)


def _group_of(stated: int | None, cols: int, groups: int) -> int:
    """Single layers may have settings of their own, so their tensors come first."""
    stated = stated or -1
    if not (fits := stated > 0 and -(-cols // stated) == groups) and cols % groups:
        raise ValueError(f"its {groups} scales a row do not fit a group_size of {stated}")
    return int(stated) if fits else cols // groups


def _gptq(layer: Layer) -> dict[str, Tensor]:
    if "qweight" not in layer.tensors:
        return {}
    codes, zeros, scales = layer.take("qweight", "qzeros", "scales")
    groups, settings, rows = layer.tensors.pop("g_idx", None), layer.settings, scales.shape[1]
    bits = zeros.shape[1] * 8 * zeros.dtype.itemsize // rows
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"it has codes of {bits} bits, where 2, 3, 4 or 8 can be read")
    cols = codes.shape[0] * 8 * codes.dtype.itemsize // bits
    group = _group_of(settings.get("group_size"), cols, scales.shape[0])

    def decode() -> Grid:
        words, one_less = zeros.read(), _gptq_format(settings) == "gptq"
        # GPTQModel takes one from a word's zero points all at once, so a 0 borrows from the next.
        if one_less and bits != 3 and "gptqmodel" in str(settings.get("meta")):
            width, one_less = 8 * words.itemsize, False
            words += sum(1 << at for at in range(0, width, bits))
        points = (_unpacked(words, bits) + one_less & (1 << bits) - 1).T
        grid = evenly_spaced(_unpacked(codes.read().T, bits), bits, scales.read().T, group, points)
        return grid if groups is None else regrouped(grid, groups.read())

    # AutoGPTQ gave every layer a bias, whether or not the model has one.
    if "bias" in layer.tensors and not layer.tensors["bias"].read().any():
        del layer.tensors["bias"]
    return _weight(layer, f"GPTQ-{bits}", bits, (rows, cols), decode)


def _gptq_format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _awq(layer: Layer) -> dict[str, Tensor]:
    if "qweight" not in layer.tensors:
        return {}
    codes, scales = layer.take("qweight", "scales")
    zeros, cols, rows = layer.tensors.pop("qzeros", None), codes.shape[0], scales.shape[1]
    group = _group_of(layer.settings.get("group_size"), cols, scales.shape[0])

    def fields(words: StoredTensor) -> Tensor:
        eights = torch.unflatten(_unpacked(words.read(), 4), 1, (-1, 8))
        return eights[..., _AWQ_ORDER].flatten(1).T

    def decode() -> Grid:
        points = None if zeros is None else fields(zeros)
        return evenly_spaced(fields(codes), 4, scales.read().T, group, points)

    return _weight(layer, "AWQ", 4, (rows, cols), decode)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.uint8).double() - 127).exp2()


def _fp4(nibbles: Tensor, exponents: Tensor) -> Grid:
    """The grid's levels are twice E2M1's."""
    return Grid("fp4", _unpacked(nibbles, 4), (_powers_of_two(exponents) / 2).bfloat16(), 32)


def _mxfp4(layer: Layer) -> dict[str, Tensor]:
    def stack(name: str) -> Tensor:
        blocks, scales = layer.take(f"{name}_blocks", f"{name}_scales")
        count, rows, groups = scales.shape
        if blocks.shape != (*scales.shape, 16):
            raise ValueError(f"its blocks are {blocks.shape}, and their scales {scales.shape}")
        flat = [
            dataclasses.replace(t, shape=(count * rows, t.nbytes // count // rows))
            for t in (blocks, scales)
        ]

        def read(start: int, stop: int) -> Grid:
            return _fp4(*(each.rows(start, stop).read() for each in flat))

        stored = Stored(count * rows, 32 * groups, read, "MXFP4", 4.25)
        return LazyWeight.of(stored, torch.float32, (count, rows)).mT

    names = [name.removesuffix("_blocks") for name in layer.tensors if name.endswith("_blocks")]
    return {name: stack(name) for name in names}


def _fp8_weight(layer: Layer, codes: StoredTensor, scales: StoredTensor) -> Tensor:
    """A matrix, or a stack of experts. A scale covers a block, a row or all of one matrix."""
    *stack, rows, cols = codes.shape
    count, stated = math.prod(stack), layer.settings.get("weight_block_size") or (rows, cols)
    factors = scales.read()
    factors = (_powers_of_two(factors) if factors.itemsize == 1 else factors).float()
    if factors.dim() < len(codes.shape) and factors.numel() > count:
        raise ValueError(f"its scales are {scales.shape}, for a weight of {codes.shape}")
    factors = factors.view(count, *(factors.shape[-2:] if factors.numel() > count else (1, 1)))
    high, wide = map(_group_of, stated, (rows, cols), factors.shape[1:])
    flat = dataclasses.replace(codes, shape=(count * rows, cols))

    def read(start: int, stop: int) -> Tensor:
        at = torch.arange(start, stop)
        own = factors[at // rows, at % rows // high].repeat_interleave(wide, 1)[:, :cols]
        return flat.rows(start, stop).read().float().mul_(own)

    return LazyWeight.of(Stored(count * rows, cols, read, "FP8", 8), torch.float32, (*stack, rows))


def _fp8(layer: Layer) -> dict[str, Tensor]:
    weights = {}
    for name in [name for name, each in layer.tensors.items() if each.dtype in _FP8_TYPES]:
        scale = f"{name}_scale" if f"{name}_scale" in layer.tensors else f"{name}_scale_inv"
        weights[name] = _fp8_weight(layer, *layer.take(name, scale))
    return weights


def _bitsandbytes(layer: Layer) -> dict[str, Tensor]:
    if "SCB" in layer.tensors:
        codes, peaks = layer.take("weight", "SCB")
        if (order := layer.tensors.pop("weight_format", None)) and order.read().any():
            raise ValueError("it is in the order of one kind of GPU. Save it with a newer release")

        def rows() -> Grid:
            unsigned = codes.read().view(torch.uint8) ^ 0x80
            return evenly_spaced(unsigned, 8, peaks.read()[:, None] / 127, codes.shape[1])

        return _weight(layer, "LLM.int8", 8, codes.shape, rows)
    names = [name for name in layer.tensors if name.startswith("weight.")]
    if not names:
        return {}
    functional, [codes] = library("bitsandbytes.functional"), layer.take("weight")
    parts = dict(zip(names, layer.take(*names), strict=True))

    def state() -> Any:
        return functional.QuantState.from_dict({n: t.read() for n, t in parts.items()}, "cpu")

    def decode() -> Tensor | Grid:
        own, data = state(), codes.read().view(torch.uint8)
        is_nf4 = own.code.tolist() == torch.tensor(GRIDS["nf4"].grid).tolist()
        if not is_nf4 or own.shape[1] % own.blocksize:  # Blocks may cross rows.
            own.dtype = torch.float32
            values: Tensor = functional.dequantize_4bit(data, own)
            return values
        peaks = own.absmax
        if own.nested:
            peaks = functional.dequantize_blockwise(peaks, own.state2) + own.offset
        nibbles = torch.stack([data >> 4, data & 15], -1).view(own.shape)
        return Grid("nf4", nibbles, peaks.float().view(len(nibbles), -1), own.blocksize)

    described = state()
    return _weight(layer, described.quant_type.upper(), 4, described.shape, decode)


def _scheme_of(layer: Layer) -> Any:
    groups = layer.settings["config_groups"].values()
    by_target = {target: each for each in groups for target in each["targets"]}
    module = layer.module or nn.Linear(1, 1, device="meta")  # One expert of a stack has none.
    matched = library("compressed_tensors.utils").match_targets(layer.name, module, by_target)
    if not matched:
        raise ValueError("it has scales, but the quantization_config has no scheme for it")
    group, schemes = by_target[matched[0]], library("compressed_tensors.quantization")
    # The tensors tell the order, and the library no longer takes every name for it.
    weights = group["weights"] | {"actorder": None}
    format = group.get("format") or layer.settings["format"]
    return schemes.QuantizationScheme(targets=matched, weights=weights, format=format)


def _compressed_tensors(layer: Layer) -> dict[str, Tensor]:
    if "weight_scale" not in layer.tensors:
        return {}
    compressors, scheme = library("compressed_tensors.compressors"), _scheme_of(layer)
    args, format = scheme.weights, getattr(scheme.format, "value", scheme.format)
    names = [name for name in layer.tensors if name.startswith("weight")]
    if format == "dense":  # Its weights are rounded as it runs, from the dense ones that it holds.
        raise ValueError("it was saved without compression. Save it with save_compressed=True")
    parts = dict(zip(names, layer.take(*names), strict=True))
    codes = parts.get("weight_packed") or parts["weight"]
    shape = codes.shape[0], codes.shape[1] * (8 // args.num_bits if "fp4" in format else 1)
    if "weight_shape" in parts:
        shape = tuple(parts["weight_shape"].read().tolist())

    def decode() -> Tensor | Grid:
        own = {name: part.read() for name, part in parts.items()}
        if format == "mxfp4-pack-quantized":
            return _fp4(own["weight_packed"], own["weight_scale"])
        if args.type == "int" and args.strategy in ("group", "channel"):
            return _integers(own, args.num_bits, shape, args.group_size or shape[1])
        compressor = compressors.BaseCompressor.get_value_from_registry(format)
        if format in ("float-quantized", "int-quantized"):
            own["weight_scale"] = own["weight_scale"].float()  # It sets the result's type.
        values: Tensor = compressor.decompress(own, scheme)["weight"]
        return values

    family = format[:2].upper() * format.startswith(("mx", "nv"))
    kind = f"W{args.num_bits}" if args.type == "int" else f"{family}FP{args.num_bits}"
    return _weight(layer, kind, args.num_bits, shape, decode)


def _integers(own: dict[str, Tensor], bits: int, shape: Any, group: int) -> Grid:
    unpack = library("compressed_tensors.compressors").unpack_from_int32
    scales, zeros, codes = own["weight_scale"], own.get("weight_zero_point"), own.get("weight")
    if codes is None:
        codes = unpack(own["weight_packed"], bits, shape)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(zeros, bits, scales.shape, packed_dim=0)
    middle = 1 << bits - 1
    points = None if zeros is None else zeros.int() + middle
    group = group if group > 0 else shape[1]
    grid = evenly_spaced(codes.view(torch.uint8) + middle, bits, scales, group, points)
    groups = own.get("weight_g_idx")
    return grid if groups is None or groups.min() < 0 else regrouped(grid, groups)


_READERS: dict[str, Reader] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}


def _unsupported(method: str, settings: Settings) -> str | None:
    """A variant whose tensors have the usual names and another meaning."""
    if method == "gptq" and _gptq_format(settings) not in ("gptq", "gptq_v2"):
        return f"the format {_gptq_format(settings)}"
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if method == "awq" and (version, settings.get("bits", settings.get("w_bit", 4))) != ("gemm", 4):
        return f"the version {version}, or other than 4 bits"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse storage"
    extras = ("transform_config", "rotation", "adapter", "is_marlin_format")
    return next((f"a {name}" for name in extras if settings.get(name)), None)


def reader_for(settings: Settings) -> Reader:
    method = str(settings.get("quant_method", "gptq" if "desc_act" in settings else None)).lower()
    if method == "auto-round":  # It writes the tensors of another method.
        packing = str(settings.get("packing_format") or settings.get("backend"))
        method = {"auto_gptq": "gptq", "auto_awq": "awq"}.get(packing.rpartition(":")[2], method)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _READERS:
        raise ValueError(
            f"its quant_method is {method!r}, and fxlathe reads {', '.join(_READERS)} and GGUF. "
            "Start from one of those, or from the model's f32, bf16 or f16 weights"
        )
    if variant := _unsupported(method, settings):
        raise ValueError(f"it is {method} with {variant}. Start from a plain {method} model")
    return _READERS[method]


def decoded(
    reader: Reader, stored: dict[str, StoredTensor], settings: Settings, model: Any
) -> dict[str, Tensor]:
    """The quantised weights, under their dense names. Their parts leave `stored`."""
    by_module: dict[str, dict[str, StoredTensor]] = {}
    for name in list(stored):
        owner, dot, rest = name.partition(".weight.")  # bitsandbytes' state lies under the weight.
        owner, _, local = (owner, "", f"weight.{rest}") if dot else name.rpartition(".")
        tensor = stored.pop(name)
        if not _UNUSED.fullmatch(local):
            by_module.setdefault(owner, {})[local] = tensor
    modules, weights = dict(model.named_modules()), dict[str, Tensor]()
    for owner, tensors in by_module.items():
        module = modules.get(owner) or modules.get(f"{model.base_model_prefix}.{owner}")
        named = functools.partial("{}{}{}".format, owner, "." if owner else "")
        try:
            read = reader(Layer(owner, tensors, settings, module))
        except (ValueError, LookupError, RuntimeError, TypeError, AssertionError) as error:
            cause = " ".join(str(error).split())[:200]
            lead = "" if type(error) is ValueError else "its tensors or settings are wrong: "
            raise ValueError(f"{owner}: {lead}{cause}") from None
        weights |= {named(local): weight for local, weight in read.items()}
        stored |= {named(local): tensor for local, tensor in tensors.items()}
    if unscaled := [name for name, each in stored.items() if each.dtype in _FP8_TYPES]:
        raise ValueError(f"{unscaled[0]} is FP8, and has no scale that fxlathe knows")
    if reader is _awq:
        _fold_activation_scales(stored, weights)
    return weights


def _fold_activation_scales(stored: dict[str, StoredTensor], weights: dict[str, Tensor]) -> None:
    """Where an FFN has no gate, AWQ divides its activations. The next layer can do that instead."""
    for name in [name for name in stored if name.endswith(".scales")]:
        divisors, ffn = stored.pop(name).read().float(), name.rsplit(".", 2)[0]
        inside = (own for own in weights if own.startswith(f"{ffn}."))
        takers = [own for own in inside if weights[own].shape[1:] == divisors.shape]
        if len(takers) != 1:
            raise ValueError(f"no one layer takes the activations that {name} divides")
        if (divisors != 1).any():
            weights[takers[0]] = _divided(weights[takers[0]], divisors)


def _divided(weight: Tensor, divisors: Tensor) -> Tensor:
    rows, cols = weight.shape
    stored = Stored(rows, cols, lambda start, stop: weight[start:stop] / divisors, "scaled AWQ", 4)
    return LazyWeight.of(stored, torch.float32)
