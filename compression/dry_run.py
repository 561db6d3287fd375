"""Runs a model on made-up tokens, and leaves no trace on it."""

import collections
import contextlib
import copy
import functools
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.compression.grouping import grouped_config
from fxlathe.compression.modules import packed_weights
from fxlathe.compression.proxy import WeightProxy
from fxlathe.compression.sources import Source
from fxlathe.kernels.torch_private import COMPILED_CALL, original_module

_LENGTHS = (64, 16)  # The second is for a model with fewer positions.
_LARGE = 1 << 29  # Parameters, from which the run would take longer than tracing does.
_signature = functools.lru_cache(1024)(inspect.signature)


def token_readers(model: nn.Module) -> list[nn.Module]:
    """The modules that may take token ids alone, each before those inside it."""
    takes = {module: _arguments(module) for module in model.modules()}
    # A decoder of speech or pictures is not itself without them.
    blind = {
        inner
        for module, names in takes.items()
        if "decoder_input_ids" in names and "input_ids" not in names
        for inner in module.modules()
    }
    return [
        module
        for module, names in takes.items()
        if "input_ids" in names or (module is model and _takes_one(module))
        if module not in blind and _table_of(module) is not None
    ]


def dry_run(model: nn.Module, sources: Mapping[int, Source]) -> None:
    """Calls a float32 copy of the model, with `sources` for some parameters, keyed by `id`.

    Its inputs are a guess, so after a call that fails, the modules inside get a turn.
    """
    done: set[nn.Module] = set()
    failures: list[str] = []

    @contextlib.contextmanager
    def trying() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Model code raises all kinds.
            failures.append(f"{type(error).__name__}: {error}".partition("\n")[0])
            error.__traceback__ = None  # From Python 3.12, a cycle that holds the dense weights.

    with _plain_torch(), trying():
        for module in token_readers(float32_twin(model, sources)):
            for length in _LENGTHS:
                with trying():
                    if module not in done:
                        _call(module, length)
                        done.update(module.modules())
    if failures and not done and any("input_ids" in _arguments(m) for m in token_readers(model)):
        warnings.warn(
            f"a copy of this model did not run on made-up tokens ({failures[0]}), so its weights "
            "are rounded more coarsely. Use fxlathe.compress with calibration.",
            stacklevel=1,
        )


def float32_twin(model: nn.Module, sources: Mapping[int, Source]) -> nn.Module:
    """A copy without hooks, in which `sources` answer for some parameters, keyed by `id`."""
    replaced: dict[int, Any] = {id(w.data): w.data for w in packed_weights(model).values()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) in sources:
            like = tensor.shape, torch.float32, tensor.device
            replaced[id(tensor)] = WeightProxy("a weight", sources[id(tensor)], *like)
        elif tensor.is_floating_point():
            replaced[id(tensor)] = tensor.detach().to(torch.float32, copy=True)
    for module in model.modules():
        # Hooks, and a forward that was set on the instance, would still act on the original.
        tables = (table for name, table in vars(module).items() if name.endswith("_hooks"))
        # A hook's handle refers weakly to its table, which a plain dict does not allow.
        replaced |= {id(table): collections.OrderedDict() for table in tables}
        replaced[id(vars(module).get("forward"))] = None
    twin = copy.deepcopy(model, replaced)
    for original, module in zip(model.modules(), twin.modules(), strict=True):
        # A loop meets its rows in another order, which would give other packed weights.
        if (config := grouped_config(original)) is not None:
            vars(module)["config"] = config
        vars(module).pop("forward", None)
        module.training = False
    for module in twin.modules():
        setattr(module, COMPILED_CALL, original_module(module).forward)  # Past global hooks too.
    return twin


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The same run whatever the caller's modes, with the caller's random state kept."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _arguments(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    forward = inspect.getattr_static(type(module), "forward", None)
    return _signature(forward).parameters if inspect.isfunction(forward) else {}


def _takes_one(module: nn.Module) -> bool:
    needed = [
        each
        for each in _arguments(module).values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return len(needed) == 2  # With self.


def _table_of(module: Any) -> nn.Embedding | None:
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(table := module.get_input_embeddings(), nn.Embedding):
            return table
    tables = (each for each in module.modules() if isinstance(each, nn.Embedding))
    return max(tables, key=lambda table: table.num_embeddings, default=None)


def _call(module: Any, length: int) -> None:
    table, takes = _table_of(module), _arguments(module)
    assert table is not None
    packed = sum(math.prod(weight.shape) for weight in packed_weights(module).values())
    shape = 1 if packed + sum(p.numel() for p in module.parameters()) > _LARGE else 4, length
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(table.num_embeddings, shape, generator=random, device="cpu")
    ids = ids.to(table.weight.device)
    if "input_ids" not in takes:
        module(ids)
        return
    inputs: dict[str, Tensor | bool] = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    inputs |= {"input_ids": ids, "decoder_input_ids": ids}
    module(**{name: value for name, value in inputs.items() if name in takes})
