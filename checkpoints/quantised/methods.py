"""The quantisers that write Hugging Face folders: which tensors make up a weight, and how."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.files import errors_as
from fxlathe.checkpoints.quantised.libraries import library
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored, decoded_once
from fxlathe.formats.grids import Grid, evenly_spaced, regrouped
from fxlathe.formats.table import GRIDS

Settings = dict[str, Any]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# Scales of activations and of the cache, which fxlathe rounds in its own way or not at all.
_UNUSED = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"),
    *("activation_scale", "output_scale", "output_zero_point", "k_scale", "v_scale", "q_scale"),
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


def _group_of(layer: Layer, cols: int, groups: int) -> int:
    """Single layers may have settings of their own, so their tensors come first."""
    stated = layer.settings.get("group_size") or -1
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
    group = _group_of(layer, cols, scales.shape[0])

    def decode() -> Grid:
        words, one_less = zeros.read(), _gptq_format(settings) == "gptq"
        # GPTQModel takes one from a word's zero points all at once, so a 0 borrows from the next.
        if one_less and bits != 3 and "gptqmodel" in str(settings.get("meta")):
            width, one_less = 8 * words.itemsize, False
            words += sum(1 << at for at in range(0, width, bits))
        points = (_unpacked(words, bits) + one_less & (1 << bits) - 1).T
        grid = evenly_spaced(_unpacked(codes.read().T, bits), bits, scales.read().T, group, points)
        return grid if groups is None else regrouped(grid, groups.read())

    _drop_empty_bias(layer)
    return _weight(layer, f"GPTQ-{bits}", bits, (rows, cols), decode)


def _gptq_format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _drop_empty_bias(layer: Layer) -> None:
    """AutoGPTQ gave every layer a bias, whether or not the model has one."""
    unwanted = layer.module is not None and getattr(layer.module, "bias", None) is None
    if unwanted and "bias" in layer.tensors and not layer.tensors["bias"].read().any():
        del layer.tensors["bias"]


def _awq(layer: Layer) -> dict[str, Tensor]:
    if "qweight" not in layer.tensors:
        return {}
    codes, scales = layer.take("qweight", "scales")
    zeros, cols, rows = layer.tensors.pop("qzeros", None), codes.shape[0], scales.shape[1]
    group = _group_of(layer, cols, scales.shape[0])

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


def _fp8(layer: Layer) -> dict[str, Tensor]:
    name = next((n for n in ("weight_scale_inv", "weight_scale") if n in layer.tensors), None)
    if name is None:
        return {}
    codes, scales = layer.take("weight", name)
    if not codes.dtype.is_floating_point or len(codes.shape) != 2:
        raise ValueError(f"its weight is {codes.dtype} of shape {codes.shape}, not a matrix of FP8")

    def decode() -> Tensor:
        values, factors = codes.read().float(), torch.atleast_2d(scales.read())
        factors = _powers_of_two(factors) if factors.itemsize == 1 else factors
        stated = layer.settings.get("weight_block_size") or codes.shape
        for axis, (size, count) in enumerate(zip(codes.shape, factors.shape, strict=True)):
            block = _group_of(
                dataclasses.replace(layer, settings={"group_size": stated[axis]}), size, count
            )
            factors = factors.float().index_select(axis, torch.arange(size) // block)
        return values.mul_(factors)

    return _weight(layer, "FP8", 8, codes.shape, decode)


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
    config = library("compressed_tensors.quantization").QuantizationConfig
    groups = config.model_validate(layer.settings | {"kv_cache_scheme": None}).config_groups
    by_target = {target: each for each in groups.values() for target in each.targets}
    module = layer.module or nn.Linear(1, 1, device="meta")  # One expert of a stack has none.
    matched = library("compressed_tensors.utils").match_targets(layer.name, module, by_target)
    if not matched:
        raise ValueError("it has scales, but the quantization_config has no scheme for it")
    return by_target[matched[0]]


def _compressed_tensors(layer: Layer) -> dict[str, Tensor]:
    if "weight_scale" not in layer.tensors:
        return {}
    compressors, scheme = library("compressed_tensors.compressors"), _scheme_of(layer)
    args, format = scheme.weights, getattr(scheme.format, "value", scheme.format)
    format = format or layer.settings["format"]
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

    kind = f"W{args.num_bits}" if args.type == "int" else format.partition("-")[0].upper()
    return _weight(layer, kind.replace("FLOAT", "FP8"), args.num_bits, shape, decode)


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
    method = str(settings.get("quant_method")).lower()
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
        if local not in _UNUSED:
            by_module.setdefault(owner, {})[local] = tensor
    modules, weights = dict(model.named_modules()), dict[str, Tensor]()
    for owner, tensors in by_module.items():
        module = modules.get(owner) or modules.get(f"{model.base_model_prefix}.{owner}")
        named = functools.partial("{}{}{}".format, owner, "." if owner else "")
        with errors_as(owner):
            read = reader(Layer(owner, tensors, settings, module))
        weights |= {named(local): weight for local, weight in read.items()}
        stored |= {named(local): tensor for local, tensor in tensors.items()}
    return weights
