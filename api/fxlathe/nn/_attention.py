"""Multi-head attention with the behaviour of Burn's module, and its cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxlathe.kernels.attention import attention, grouped_matmul

_FIRST_CAPACITY = 256


class MhaOutput(NamedTuple):
    context: Tensor  # [batch, queries, d_model]
    weights: Tensor | None  # [batch, heads, queries, keys], or None without `need_weights`.


class MhaCache:
    """The keys and values of one `MultiHeadAttention`, kept from call to call."""

    def __init__(self, *, _causal: bool = True, _max_length: int | None = None) -> None:
        self._causal, self._max_length = _causal, _max_length
        self._slots: list[Tensor] = []  # Keys and values, as [batch, heads, capacity, head size].
        self.length = 0

    @classmethod
    def autoregressive(cls, max_length: int | None = None) -> "MhaCache":
        """For causal self-attention. Without `max_length`, the cache doubles when it is full."""
        if max_length is not None and max_length < 1:
            raise ValueError(f"max_length must be at least 1, or None to grow, not {max_length}.")
        return cls(_max_length=max_length)

    @classmethod
    def autoregressive_cross_attention(cls) -> "MhaCache":
        """For attention over a fixed memory, which the first call projects and later ones reuse."""
        return cls(_causal=False)

    def reorder(self, indices: Tensor) -> None:
        """Keeps these entries of the batch, in this order, as beam search needs."""
        self._slots = [x.index_select(0, indices) for x in self._slots]

    def _extended(self, new: list[Tensor], shape: tuple[int, int, int, int]) -> list[Tensor]:
        """Appends any `new` keys and values, and returns all of them, which have this shape."""
        (batch, heads, end, width), start = shape, self.length
        held = self._slots[0].shape if self._slots else shape
        if (held[0], held[1], held[3]) != (batch, heads, width):
            raise ValueError(
                f"this cache holds (batch, key/value heads, head size) = {(*held[:2], held[3])}, "
                f"not {(batch, heads, width)}. Use one cache for each layer and batch."
            )
        if self._max_length is not None and end > self._max_length:
            raise ValueError(
                f"the cache is full: it holds {start} of {self._max_length} tokens, and "
                f"{end - start} more were passed. Raise max_length, or leave it out to grow."
            )
        if not self._slots or end > held[2]:
            room = (self._max_length or max(2 * end, _FIRST_CAPACITY)) if self._causal else end
            earlier, self._slots = self._slots, [x.new_empty(*held[:2], room, width) for x in new]
            for slots, entries in zip(self._slots, earlier, strict=False):
                slots[:, :, :start] = entries[:, :, :start]
        for slots, entries in zip(self._slots, new, strict=False):
            slots[:, :, start:end] = entries
        self.length = end
        return [x[:, :, :end] for x in self._slots]


class MultiHeadAttention(nn.Module):
    """Attention whose masks overwrite scores with `min_float`, after dropout on the scores.

    With `n_kv_heads`, neighbouring heads share keys and values. Without `need_weights`, no weights
    are returned, and the fused kernel runs unless dropout is active.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        dropout: float = 0.1,
        min_float: float = -1e4,
        *,
        n_kv_heads: int | None = None,
        need_weights: bool = True,
    ) -> None:
        super().__init__()
        n_kv_heads = n_heads if n_kv_heads is None else n_kv_heads
        _check_divides("n_heads", n_heads, "d_model", d_model)
        _check_divides("n_kv_heads", n_kv_heads, "n_heads", n_heads)
        self.d_model, self.n_heads, self.n_kv_heads = d_model, n_heads, n_kv_heads
        self.head_dim = d_model // n_heads
        self.min_float, self.need_weights = float(min_float), need_weights
        self.query = nn.Linear(d_model, d_model)
        self.key = nn.Linear(d_model, n_kv_heads * self.head_dim)
        self.value = nn.Linear(d_model, n_kv_heads * self.head_dim)
        self.output = nn.Linear(d_model, d_model)
        self.dropout = nn.Dropout(dropout)

    def extra_repr(self) -> str:
        return f"n_heads={self.n_heads}, n_kv_heads={self.n_kv_heads}, min_float={self.min_float}"

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        mask_pad: Tensor | None = None,
        mask_attn: Tensor | None = None,
        cache: MhaCache | None = None,
        *,
        need_weights: bool | None = None,
    ) -> MhaOutput:
        """Inputs are [batch, length, d_model]. `key` defaults to `query`, and `value` to `key`.

        `mask_pad` is [batch, keys] and `mask_attn` [batch, queries, keys], True meaning masked.
        With a cache, the inputs are the new tokens, and the masks cover the cached keys as well.
        """
        projects = cache is None or cache._causal or not cache._slots
        if key is None and projects and cache is not None and not cache._causal:
            raise ValueError("the first call with a cross-attention cache must pass `key`.")
        key = query if key is None else key
        value = key if value is None else value
        _check_inputs(query, key, value, self.d_model)
        batch, queries, _ = query.shape
        keys = (0 if cache is None else cache.length) + (key.shape[1] if projects else 0)
        # Before the cache is written, so that a refused call leaves it as it was.
        hidden = _joined_masks(mask_pad, mask_attn, batch, queries, keys)

        q = self._heads(self.query(query))
        new = [self._heads(self.key(key)), self._heads(self.value(value))] if projects else []
        shape = batch, self.n_kv_heads, keys, self.head_dim
        k, v = new if cache is None else cache._extended(new, shape)
        diagonal = keys - queries if cache is not None and cache._causal and queries > 1 else None

        need_weights = self.need_weights if need_weights is None else need_weights
        if need_weights or (self.dropout.training and self.dropout.p > 0):
            weights = self._weights(q, k, hidden, diagonal)
            context = grouped_matmul(weights, v)
        else:
            scale = self.head_dim**-0.5
            context = attention(q, k, v, scale, hidden, None, diagonal, 0.0, self.min_float, True)
        context = self.output(context.transpose(1, 2).flatten(2))
        return MhaOutput(context, weights if need_weights else None)

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim)).transpose(1, 2)

    def _weights(self, q: Tensor, k: Tensor, hidden: Tensor | None, diagonal: int | None) -> Tensor:
        scores: Tensor = self.dropout(grouped_matmul(q, k.mT) / math.sqrt(self.head_dim))
        if hidden is not None:
            scores = scores.masked_fill(hidden, self.min_float)
        if diagonal is not None:
            future = q.new_ones(scores.shape[2:], dtype=torch.bool).triu(diagonal + 1)
            scores = scores.masked_fill(future, -math.inf)
        return scores.softmax(-1)


def _check_divides(name: str, parts: int, whole: str, count: int) -> None:
    if parts not in (fits := [n for n in range(1, count + 1) if count % n == 0]):
        raise ValueError(f"{name}={parts} does not divide {whole}={count}. Choose from {fits}.")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, d_model: int) -> None:
    fits = query.shape[2:] == key.shape[2:] == (d_model,) and key.shape[0] == query.shape[0]
    if not fits or key.shape != value.shape:
        raise ValueError(
            f"query must be [batch, queries, {d_model}], and key and value [batch, keys, "
            f"{d_model}], not {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}."
        )


def _joined_masks(
    mask_pad: Tensor | None, mask_attn: Tensor | None, batch: int, queries: int, keys: int
) -> Tensor | None:
    """Both masks as one that broadcasts to [batch, heads, queries, keys]."""
    for name, mask, axes, wanted in (
        ("mask_pad", mask_pad, "[batch, keys]", (batch, keys)),
        ("mask_attn", mask_attn, "[batch, queries, keys]", (batch, queries, keys)),
    ):
        if mask is not None and mask.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, True meaning masked, not {mask.dtype}.")
        if mask is not None and (mask.shape[1:] != wanted[1:] or mask.shape[0] not in (1, batch)):
            raise ValueError(
                f"{name} must be {axes} = {wanted}, counting any cached keys, not {[*mask.shape]}."
            )
    if mask_pad is None:
        return None if mask_attn is None else mask_attn[:, None]
    hidden = mask_pad[:, None, None]
    return hidden if mask_attn is None else hidden | mask_attn[:, None]
