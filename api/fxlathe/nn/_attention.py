"""Multi-head attention with the behaviour of Burn's module, and its cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxlathe.kernels.attention import attention

_FIRST_CAPACITY = 256


class MhaOutput(NamedTuple):
    context: Tensor
    """[batch, queries, d_model]"""
    weights: Tensor | None
    """[batch, heads, queries, keys], or None without `need_weights`."""


class MhaCache:
    """The keys and values of one `MultiHeadAttention`, kept from call to call.

    Make one with `autoregressive()` or `autoregressive_cross_attention()`.
    """

    def __init__(self, *, _cross: bool = False, _max_length: int | None = None) -> None:
        self._cross, self._max_length = _cross, _max_length
        self._slots: tuple[Tensor, Tensor] | None = None
        self._length = 0

    @classmethod
    def autoregressive(cls, max_length: int | None = None) -> "MhaCache":
        """For causal self-attention: each call passes only its new tokens.

        With `max_length`, room for that many is set aside once. Without, it doubles when full.
        """
        if max_length is not None and max_length < 1:
            raise ValueError(f"max_length must be at least 1, or None to grow, not {max_length}.")
        return cls(_max_length=max_length)

    @classmethod
    def autoregressive_cross_attention(cls) -> "MhaCache":
        """For attention over a fixed memory, which the first call projects and later ones reuse."""
        return cls(_cross=True)

    @property
    def length(self) -> int:
        """How many keys it holds."""
        return self._length

    def reorder(self, indices: Tensor) -> None:
        """Keeps these entries of the batch, in this order, as beam search needs."""
        if self._slots is not None:
            keys, values = self._slots
            self._slots = keys.index_select(0, indices), values.index_select(0, indices)

    def _check(self, batch: int, heads: int, width: int) -> None:
        if self._slots is not None:
            held = (*self._slots[0].shape[:2], self._slots[0].shape[3])
            if held != (batch, heads, width):
                raise ValueError(
                    f"this cache holds (batch, key/value heads, head size) = {held}, and this call "
                    f"has {(batch, heads, width)}. Use one cache for each layer and batch."
                )

    def _held(self) -> tuple[Tensor, Tensor]:
        assert self._slots is not None
        return self._slots[0][:, :, : self._length], self._slots[1][:, :, : self._length]

    def _append(self, keys: Tensor, values: Tensor) -> None:
        start, end = self._length, self._length + keys.shape[2]
        if self._max_length is not None and end > self._max_length:
            raise ValueError(
                f"the cache is full: it holds {start} of {self._max_length} tokens, and "
                f"{keys.shape[2]} more were passed. Raise max_length, or leave it out to grow."
            )
        if self._slots is None or end > self._slots[0].shape[2]:
            room = end if self._cross else self._max_length or max(2 * end, _FIRST_CAPACITY)
            shape = (*keys.shape[:2], room, keys.shape[3])
            slots = keys.new_empty(shape), values.new_empty(shape)
            if self._slots is not None:
                slots[0][:, :, :start], slots[1][:, :, :start] = self._held()
            self._slots = slots
        self._slots[0][:, :, start:end] = keys
        self._slots[1][:, :, start:end] = values
        self._length = end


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
        for whole, count, name, parts in (
            ("d_model", d_model, "n_heads", n_heads),
            ("n_heads", n_heads, "n_kv_heads", n_kv_heads),
        ):
            if count < 1 or parts < 1 or count % parts:
                fits = [n for n in range(1, count + 1) if count % n == 0]
                raise ValueError(
                    f"{name}={parts} does not divide {whole}={count}. Choose {name} from {fits}."
                )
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
        if cache is not None and cache._cross and cache._slots is None and key is None:
            raise ValueError("the first call with a cross-attention cache must pass `key`.")
        key = query if key is None else key
        value = key if value is None else value
        self._check_inputs(query, key, value)
        batch, queries, _ = query.shape
        projected = cache is not None and cache._cross and cache._slots is not None
        keys = (0 if cache is None else cache.length) + (0 if projected else key.shape[1])
        # All checks come first, so that a refused call leaves the cache as it was.
        hidden = _joined_masks(mask_pad, mask_attn, (batch, queries, keys))
        if cache is not None:
            cache._check(batch, self.n_kv_heads, self.head_dim)

        q = self._heads(self.query(query))
        if not projected:
            k, v = self._heads(self.key(key)), self._heads(self.value(value))
            if cache is not None:
                cache._append(k, v)
        if cache is not None:
            k, v = cache._held()
        causal = cache is not None and not cache._cross and queries > 1
        diagonal = keys - queries if causal else None

        need_weights = self.need_weights if need_weights is None else need_weights
        if need_weights or (self.dropout.training and self.dropout.p > 0):
            context, weights = self._written_out(q, k, v, hidden, diagonal)
        else:
            scale, weights = self.head_dim**-0.5, None
            context = attention(q, k, v, scale, hidden, None, diagonal, 0.0, self.min_float, True)
        context = self.output(context.transpose(1, 2).flatten(2))
        return MhaOutput(context, weights if need_weights else None)

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if (
            any(x.dim() != 3 or x.shape[2] != self.d_model for x in (query, key))
            or key.shape != value.shape
            or key.shape[0] != query.shape[0]
        ):
            raise ValueError(
                f"query must be [batch, queries, {self.d_model}], and key and value "
                f"[batch, keys, {self.d_model}], not {tuple(query.shape)}, {tuple(key.shape)} "
                f"and {tuple(value.shape)}."
            )

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim)).transpose(1, 2)

    def _written_out(
        self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, diagonal: int | None
    ) -> tuple[Tensor, Tensor | None]:
        batch, heads, queries, width = q.shape
        keys = k.shape[2]
        # A KV head's queries are stacked into one matrix, so keys and values are never repeated.
        stacked = (batch, self.n_kv_heads, heads // self.n_kv_heads * queries)
        scores = (q.reshape(*stacked, width) @ k.mT).view(batch, heads, queries, keys)
        scores = self.dropout(scores / math.sqrt(self.head_dim))
        if hidden is not None:
            scores = scores.masked_fill(hidden, self.min_float)
        if diagonal is not None:
            positions = torch.arange(keys, device=q.device)
            future = positions > torch.arange(queries, device=q.device)[:, None] + diagonal
            scores = scores.masked_fill(future, -math.inf)
        weights = scores.softmax(-1)
        return (weights.reshape(*stacked, keys) @ v).view(q.shape), weights


def _joined_masks(
    mask_pad: Tensor | None, mask_attn: Tensor | None, shape: tuple[int, int, int]
) -> Tensor | None:
    """Both masks as one that broadcasts to [batch, heads, queries, keys]."""
    batch, _, keys = shape
    for name, mask, axes, wanted in (
        ("mask_pad", mask_pad, "[batch, keys]", (batch, keys)),
        ("mask_attn", mask_attn, "[batch, queries, keys]", shape),
    ):
        if mask is not None and mask.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, True meaning masked, not {mask.dtype}.")
        if mask is not None and (mask.shape[1:] != wanted[1:] or mask.shape[0] not in (1, batch)):
            raise ValueError(
                f"{name} must be {axes} = {wanted}, counting any cached keys, "
                f"not {tuple(mask.shape)}."
            )
    if mask_pad is None:
        return None if mask_attn is None else mask_attn[:, None]
    hidden = mask_pad[:, None, None]
    return hidden if mask_attn is None else hidden | mask_attn[:, None]
