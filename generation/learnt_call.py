"""A step's call as `generate` has really made it, for inputs that no rehearsal could make up."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from fxlathe.generation.boxed import unboxing
from fxlathe.generation.errors import CacheOverflowError, UntraceableError
from fxlathe.generation.sequence import Array
from fxlathe.generation.stand_ins import OTHER_STATE
from fxlathe.kernels.torch_private import tree_flatten, tree_unflatten, version_of

Attributes = dict[tuple[str, str], Any]
"""What a call of `generate` has left on a model's modules, by their paths and its names."""

_ASKS_FOR_MORE = ("output_attentions", "output_hidden_states", "output_router_logits")


class _Given(NamedTuple):
    """Stands for a tensor that the plan takes as an input."""

    dtype: torch.dtype
    sizes: tuple[int | str, ...]
    """A name stands for any size. Sizes of one name are equal."""


@dataclasses.dataclass(frozen=True)
class LearntCall:
    """Two are equal if one plan serves both."""

    path: str
    feeds: dict[str, str]
    """The arguments that take the text, each with the part that it takes."""
    spec: Any
    leaves: tuple[Any, ...]
    """Of all else: the other arguments, the attributes, and the keys of any cross-attention."""
    given: list[Tensor] = dataclasses.field(compare=False, repr=False)
    attributes: frozenset[str] = dataclasses.field(compare=False, repr=False)
    empty: Any = dataclasses.field(default=None, compare=False, repr=False)
    """Its cache before the first step."""
    one_token: str | None = None
    """Why its plan is for one token a step."""
    one_row: bool = False
    folded: str | None = None
    """As in `Text`. Each row's logits then come side by side."""
    window: int | None = None
    """If only the model's cache keeps one. The mask then hides what that cache would drop."""
    reread = None
    _written: set[Any] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def __call__(
        self,
        model: nn.Module,
        ids: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Any,
        given: list[Tensor] | None = None,
    ) -> Tensor:
        """The last position's logits."""
        if self.one_token and ids.shape[1] > 1:
            self(model, ids[:, :-1], positions[:, :-1], mask[:, :-1], cache, given)
            ids, positions = ids[:, -1:], positions[:, -1:]
        given = self.examples(len(ids)) if given is None else given
        arguments, each_token, offsets, attributes, cross = self.parts(given)
        versions = [*map(version_of, given)]
        if self.folded:
            arguments[self.folded] = arguments[self.folded].flatten(0, 1)
        if self.window:
            mask = mask * (
                torch.arange(mask.shape[1], device=ids.device) >= mask.shape[1] - self.window
            )
            arguments["attention_mask"] = mask
        text = {"ids": ids, "positions": positions, "mask": mask}
        if "slots" in self.feeds.values():
            text["slots"] = torch.arange(
                mask.shape[1] - ids.shape[1], mask.shape[1], device=ids.device
            )
        arguments |= {name: text[part] for name, part in self.feeds.items()}
        arguments |= {name: x.expand_as(ids) for name, x in each_token.items()}
        arguments |= {name: positions + x for name, x in offsets.items()}
        module: Any = model.get_submodule(self.path)
        with _crossing(cache, module.dtype, *cross) as cache, self._lending(model, attributes):
            output = unboxing(module, **arguments, cache=cache)
        if output.get("cache", cache) is not cache:
            raise UntraceableError(OTHER_STATE)
        if versions != [*map(version_of, given)]:
            raise UntraceableError("it writes to its inputs")
        if output.logits.dim() != 3 or not (self.folded or output.logits.shape[0] == ids.shape[0]):
            raise UntraceableError("it gives more than one token's logits for each row")
        logits: Tensor = output.logits[:, -1].float()
        return logits.reshape(ids.shape[0], -1) if self.folded else logits

    @contextlib.contextmanager
    def _lending(self, model: nn.Module, attributes: Attributes) -> Iterator[None]:
        """An attribute that a step replaces is recurrent state, and is left to the model."""
        homes = {x: vars(model.get_submodule(x[0])) for x in attributes.keys() - self._written}
        before = {key: home.get(key[1]) for key, home in homes.items()}
        for key, home in homes.items():
            home[key[1]] = attributes[key]
        try:
            yield
        finally:
            for key, home in homes.items():
                if home[key[1]] is attributes[key]:
                    home[key[1]] = before[key]
                else:
                    self._written.add(key)

    def parts(self, given: list[Tensor]) -> Any:
        """Plain arguments, those for each token, offsets of positions, attributes, cross keys."""
        tensors = iter(given)
        leaves = [next(tensors) if type(leaf) is _Given else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)

    def examples(self, rows: int) -> list[Tensor]:
        return [
            x.index_select(sizes.index("batch"), x.new_zeros(rows, dtype=torch.long))
            if "batch" in sizes
            else x.clone()
            for x, sizes in zip(self.given, self.sizes, strict=True)
        ]

    @property
    def sizes(self) -> list[tuple[int | str, ...]]:
        return [leaf.sizes for leaf in self.leaves if type(leaf) is _Given]

    def with_fixed_sizes(self, rows: int) -> "LearntCall":
        """For a step that does not export for any number of rows, or length of its inputs."""
        given, one_token = iter(self.given), self.one_token or "it exports only for fixed sizes"

        def fixed(leaf: _Given) -> _Given:
            pairs = zip(leaf.sizes, next(given).shape, strict=True)
            return leaf._replace(sizes=tuple(a if a == "batch" else b for a, b in pairs))

        leaves = tuple(fixed(leaf) if type(leaf) is _Given else leaf for leaf in self.leaves)
        return dataclasses.replace(self, leaves=leaves, one_row=rows == 1, one_token=one_token)


class _CrossLayer(DynamicLayer):
    """It is only read. A cast right where attention reads it costs a plan nothing."""

    def __init__(self, sides: list[Tensor], dtype: torch.dtype) -> None:
        self._sides, self._dtype, self.is_initialized = sides, dtype, bool(sides)

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return self._sides[name == "values"].to(self._dtype) if self._sides else None

    def update(self, *_: Any, **__: Any) -> Any:
        raise UntraceableError("it adds to the keys of its cross-attention at each step")

    def get_seq_length(self) -> Any:
        return self._sides[0].shape[2] if self._sides else 0


@contextlib.contextmanager
def _crossing(cache: Any, dtype: torch.dtype, layers: Any, is_updated: Any) -> Iterator[Any]:
    """The cache with cross-attention: beside its own layers or, if not `is_updated`, among them."""
    given = {at: _CrossLayer(sides, dtype) for at, sides in layers.items()}
    if is_updated is not None:
        both: Any = EncoderDecoderCache(cache, DynamicCache())
        both.cross_attention_cache.layers, both.is_updated = [*given.values()], is_updated
        yield both
        return
    own = {at: cache.layers[at] for at in given}
    for at, layer in given.items():
        cache.layers[at] = layer
    yield cache
    for at, layer in own.items():
        cache.layers[at] = layer


def cross_attention_of(cache: Any, length: int, kv_dtype: torch.dtype) -> Any:
    """Keys and values that are not the text's, which has `length` positions, by their layers."""
    dtype = kv_dtype if kv_dtype.is_floating_point else torch.float16

    def held(x: Tensor) -> Tensor:
        if dtype == torch.float16 and max(map(abs, x.aminmax())) > torch.finfo(dtype).max:
            raise CacheOverflowError
        return x.to(dtype).contiguous()

    def sides(layer: Any) -> list[Tensor]:
        return [] if layer.keys is None else [held(layer.keys), held(layer.values)]

    if isinstance(cache, EncoderDecoderCache):
        layers = map(sides, cache.cross_attention_cache.layers)
        return dict(enumerate(layers)), dict(cache.is_updated)
    plain = {at: x for at, x in enumerate(cache.layers) if type(x) is DynamicLayer}
    lengths = {at: layer.get_seq_length() for at, layer in plain.items()}
    others = [at for at in plain if lengths[at] not in (0, length) and length in lengths.values()]
    return {at: sides(plain[at]) for at in others}, None


class Text(NamedTuple):
    """A call's arguments, with the text taken out."""

    prefix: str
    ids: Array
    mask: Array | None
    positions: Tensor | None
    rest: dict[str, Any]
    folded: str | None
    """The one of `rest` that stands for a token where no id does: an embedding, or the codes of a
    frame of sound. It has an axis for the rows in front, and `ids` are zeros."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any], rows: int | None = None) -> "Text":
        """`arguments` lacks the cache. For a step, `rows` are those that the cache holds."""
        rest = {name: x for name, x in arguments.items() if not is_absent(x)}
        rest.pop("tokenizer", None)  # For stop strings. transformers' loops pass it on by the way.
        prefix = "decoder_" if rest.keys() & {"decoder_input_ids", "decoder_inputs_embeds"} else ""
        names = ("input_ids", "attention_mask", "position_ids")
        ids, mask, positions = (rest.pop(prefix + name, None) for name in names)
        folded, token = None, rest.get(f"{prefix}inputs_embeds") if ids is None else ids
        if rows and isinstance(token, Tensor) and token.shape != (rows, 1):
            if token.shape[1:2] != (1,) or len(token) % rows:
                raise UntraceableError("its generate feeds it other than one token a step")
            folded = prefix + ("inputs_embeds" if ids is None else "input_ids")
            rest[folded] = token.unflatten(0, (rows, -1))
            ids = token.new_zeros(rows, 1, dtype=torch.long)
        if not (isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()):
            raise UntraceableError("its generate does not feed it token ids")
        if mask is not None:
            if not (isinstance(mask, Tensor) and mask.dim() == 2 and len(mask) == len(ids)):
                raise UntraceableError(f"its generate prepares its own {prefix}attention_mask")
            mask = mask.ne(0).long().numpy(force=True)
        return cls(prefix, ids.long().numpy(force=True).copy(), mask, positions, rest, folded)

    def offsets(self, mask: Array) -> Tensor | None:
        """How far its positions are from a count of the tokens, as [*axes, rows, tokens]."""
        if self.positions is None:
            return None
        counted = np.maximum(mask.cumsum(1)[:, -self.ids.shape[1] :] - 1, 0)
        if self.positions.shape[-2:] not in (counted.shape, (1, counted.shape[1])):
            raise UntraceableError(f"its generate prepares its own {self.prefix}position_ids")
        return self.positions - torch.from_numpy(counted).to(self.positions.device)


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def learn(path: str, text: Text, mask: Array, attributes: Attributes, cross: Any) -> LearntCall:
    """From a call for one token, which is the last that `mask` covers."""
    rest, feeds = dict(text.rest), {} if text.folded else {f"{text.prefix}input_ids": "ids"}
    if asked := next((name for name in _ASKS_FOR_MORE if rest.get(name)), None):
        raise UntraceableError(f"a plan gives only logits, and {asked} is set")
    if text.mask is not None:
        feeds[f"{text.prefix}attention_mask"] = "mask"
    if isinstance(slots := rest.get("cache_position"), Tensor):
        if slots.tolist() != [mask.shape[1] - 1]:
            raise UntraceableError("its generate prepares its own cache_position")
        feeds["cache_position"] = "slots"
        del rest["cache_position"]
    offsets, name = {}, f"{text.prefix}position_ids"
    if (found := text.offsets(mask)) is not None:
        if found.dim() == 2 and not found.any():
            feeds[name] = "positions"
        else:
            offsets[name] = found
    each_token = {
        name: rest.pop(name)
        for name, x in [*rest.items()]
        if name.endswith("_ids") and isinstance(x, Tensor) and x.shape == text.ids.shape
    }
    leaves, spec = tree_flatten((rest, each_token, offsets, attributes, cross))
    keys = {id(side) for sides in cross[0].values() for side in sides}
    names, given = dict[int, str](), []

    def described(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        if not isinstance(leaf, Tensor):
            raise UntraceableError(f"each step takes a {type(leaf).__name__}, which no plan does")
        given.append(leaf.detach().contiguous())
        sizes: list[int | str] = [*leaf.shape]
        if leaf is found:
            return _Given(leaf.dtype, (*sizes[:-2], "batch", 1))
        if by_rows := sizes[:1] == [len(mask)]:
            sizes[0] = "batch"
        # The first of the others is a length, such as that of an encoder's input.
        axis = 2 if id(leaf) in keys else int(by_rows)
        is_token = leaf is text.rest.get(text.folded or "")
        if axis < leaf.dim() and (size := leaf.shape[axis]) > 1 and not is_token:
            sizes[axis] = names.setdefault(size, f"size{len(names)}")
        return _Given(leaf.dtype, tuple(sizes))

    leaves = [*map(described, leaves)]
    changed = frozenset(name for _, name in attributes)
    return LearntCall(path, feeds, spec, tuple(leaves), given, changed, folded=text.folded)
