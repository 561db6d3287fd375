"""A sequence owns the tokens that a model has read, and the state that they left."""

import dataclasses
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.state import Entries, State, copies

Array = np.ndarray[Any, np.dtype[np.int64]]
Journal = np.ndarray[Any, np.dtype[np.float32]]
"""What a step's recurrences have read, as [rows, tokens, floats]."""

_BLOCK = 64  # Attention sums keys in blocks of this many, so a window drops whole ones.
_SPARE = 256
_MOST_SNAPSHOTS, _MOST_SNAPSHOT_BYTES = 32, 1 << 30


class _Snapshot(NamedTuple):
    """What a state forgets, as it was at a position. Nothing writes to it."""

    position: int
    recent: Entries
    carried: list[Tensor]
    owed: Journal | None
    rows: Tensor
    """Which of its rows the sequence has now."""


@dataclasses.dataclass(eq=False)
class Sequence:
    """One text, or the rows of one batch, which its logits processors have to see together."""

    ids: Array
    mask: Array
    state: State
    owner: Any
    """Equal for two runners if one can go on from the other's state."""
    floor: int = 0
    """How many positions were read elsewhere, and so cannot be read again from their ids."""
    spoiled: bool = False
    """Whether a step that did not finish may have changed the recurrent state."""
    snapshots: tuple[_Snapshot, ...] = ()
    journal: Journal | None = None
    """Of the last step, if that had a draft."""
    owed: Journal | None = None
    """Of the last tokens of `ids`, which the recurrent state takes in when the next step starts."""
    seconds: float | None = None
    """What its last step took, unless that was shared."""
    company: int = 0
    """The rows of the other sequences in that step."""

    def __len__(self) -> int:
        return int(self.ids.shape[1])

    def reserve(self, length: int, spare: int = _SPARE) -> None:
        """Makes room for `length` positions. If it has to grow, then by at least `spare` more."""
        if self.state.whole.capacity < length:
            self.resize(capacity_for(length, spare))

    def resize(self, capacity: int) -> None:
        whole = self.state.whole.copy(0, len(self), capacity)
        self.state = dataclasses.replace(self.state, whole=whole)

    def slide(self, length: int) -> None:
        """Makes room in the windows for a step up to `length`, and drops what it will not see."""
        recent, first = self.state.recent, self._first_seen(len(self))
        window = min(max(self.state.form.windows), length)
        spare = max(window // 4, 2 * _BLOCK)
        # This never falls from one token to the next, so a draft cannot skip a step that shrinks.
        most = window + length - len(self) - 1 + spare + 2 * _BLOCK
        if not length - recent.first <= recent.capacity <= most:
            recent = recent.copy(first, len(self), length - first + spare)
            self.state = dataclasses.replace(self.state, recent=recent)

    @property
    def longest_unslid(self) -> int:
        """The longest text that the windows have room for as they are."""
        recent = self.state.recent
        return recent.first + recent.capacity if any(self.state.form.windows) else sys.maxsize

    def accept(self, ids: Array, mask: Array) -> None:
        """A step with a draft leaves the text as it was. This keeps the tokens up to here."""
        if self.journal is not None:
            owed = 0 if self.owed is None else self.owed.shape[1]
            self.owed = self.journal[:, : owed + ids.shape[1] - len(self)]
        self.ids, self.mask = ids, mask

    def _first_seen(self, position: int) -> int:
        """The first position that the windows need for a step from this one."""
        first = (position + 1 - max(self.state.form.windows, default=0)) // _BLOCK * _BLOCK
        return min(max(first, self.state.recent.first), position)

    def snapshot(self) -> None:
        """Lets the sequence come back to where it is."""
        end, state = len(self), self.state
        # Under half a window is soon read again, and many windows are longer than any text.
        slides = 0 < max(state.form.windows, default=0) < 2 * end
        if self.spoiled or not end or not (state.carried or slides):
            return
        first, kept = self._first_seen(end), [s for s in self.snapshots if s.position < end]
        recent, rows = state.recent.copy(first, end, end - first), torch.arange(len(self.ids))
        kept.append(_Snapshot(end, recent, copies(state.carried), _rows(self.owed, rows), rows))
        size = sum(tensor.nbytes for tensor in (*recent.tensors, *state.carried))
        while len(kept) > min(max(_MOST_SNAPSHOT_BYTES // size, 2), _MOST_SNAPSHOTS):
            # The gaps grow with the distance from the end. The first stays: it may be the floor.
            at = [each.position for each in kept]
            del kept[min(range(1, len(at) - 1), key=lambda i: _crowding(at, i))]
        self.snapshots = tuple(kept)

    def _has_lost(self, length: int) -> bool:
        state, window = self.state, max(self.state.form.windows, default=0)
        slid = window and max(length + 1 - window, 0) < state.recent.first
        lost = slid or length < state.earliest or (state.carried and length < len(self))
        return bool(lost or self.spoiled)

    def nearest(self, length: int) -> int:
        """Where `rewind` would end."""
        earlier = (each.position for each in self.snapshots if each.position <= length)
        return max(earlier, default=0) if self._has_lost(length) else length

    def rewind(self, length: int) -> None:
        """Goes back to `length` positions, or if the state has lost them, as near as it can."""
        state = self.state
        self.snapshots = tuple(each for each in self.snapshots if each.position <= length)
        if self._has_lost(length):
            if self.snapshots:
                length, held, carried, owed, rows = self.snapshots[-1]
                self.owed = _rows(owed, rows)
                recent = held.copy(held.first, length, held.capacity, rows)
                state = dataclasses.replace(state, recent=recent, carried=copies(carried, rows))
            else:
                length, self.owed, empty = 0, None, State.empty(state.form, len(self.ids))
                state = dataclasses.replace(empty, whole=state.whole, given=state.given)
        ids, mask = self.ids[:, :length], self.mask[:, :length]
        self.state, self.ids, self.mask, self.spoiled = state, ids, mask, False

    def cut_back(self, length: int) -> "Sequence":
        """The first `length` positions or fewer, which take the state over."""
        sequence = dataclasses.replace(self)
        sequence.rewind(length)
        return sequence

    def branch(self, length: int, capacity: int) -> "Sequence":
        """As `cut_back`, but with a state of its own, which has room for `capacity` positions."""
        branch = self.cut_back(length)
        state, end = branch.state, len(branch)
        recent = state.recent.copy(state.recent.first, end, state.recent.capacity)
        whole, carried = state.whole.copy(0, end, capacity), copies(state.carried)
        branch.state = dataclasses.replace(state, whole=whole, recent=recent, carried=carried)
        return branch

    def select(self, rows: Any) -> "Sequence":
        """A copy with these rows, in any order and any number of times. It shares what is given."""
        rows, state, end = torch.as_tensor(rows).cpu(), self.state, len(self)
        whole = state.whole.copy(0, end, state.whole.capacity, rows)
        recent = state.recent.copy(state.recent.first, end, state.recent.capacity, rows)
        carried = copies(state.carried, rows)
        state = dataclasses.replace(state, whole=whole, recent=recent, carried=carried)
        sequence = dataclasses.replace(self, state=state)
        sequence._select_text(rows)
        return sequence

    def reorder(self, rows: Any) -> None:
        """Gives each row the text and state of the one in `rows`, in place, for a beam search."""
        rows = torch.as_tensor(rows).cpu()
        changed = (rows != torch.arange(len(rows))).nonzero()[:, 0]
        sources, state = rows[changed], self.state
        for entries in (state.whole, state.recent):
            entries.move_rows(sources, changed, len(self))
        for tensor in state.carried:
            tensor[changed] = tensor[sources]
        self._select_text(rows)

    def _select_text(self, rows: Tensor) -> None:
        self.ids, self.mask = self.ids[rows.numpy()], self.mask[rows.numpy()]
        self.journal, self.owed = None, _rows(self.owed, rows)
        self.snapshots = tuple(each._replace(rows=each.rows[rows]) for each in self.snapshots)

    def shared_with(self, ids: Array, mask: Array) -> int:
        """How many of the first positions need no second reading. The last always does."""
        if len(ids) != len(self.ids):
            return 0
        return min(shared_length(ids[:, :-1], self.ids), shared_length(mask, self.mask))


def capacity_for(length: int, spare: int = _SPARE) -> int:
    """What a state grows to, so that it seldom has to be copied."""
    return length + max(length // 4, spare)


def shared_length(some: Array, others: Array) -> int:
    """How many of the first positions are equal in every row."""
    count = min(some.shape[1], others.shape[1])
    differ = (some[:, :count] != others[:, :count]).any(0).nonzero()[0]
    return int(differ[0]) if len(differ) else count


def _rows(journal: Journal | None, rows: Tensor) -> Journal | None:
    return None if journal is None else journal[rows.numpy()]


def _crowding(positions: list[int], index: int) -> float:
    return (positions[index + 1] - positions[index - 1]) / (positions[-1] - positions[index])


class KVCache:
    """Carries a conversation from one call of `fxlathe.generate` or `stream` to the next.

    Pass the whole conversation each time. The tokens that it starts with, as far as they are those
    of the last call, are not read again. A cache serves one call at a time.
    """

    def __init__(self) -> None:
        self._sequence: Sequence | None = None
        self._encoded: dict[str, Any] = {}
        """What the model's encoders gave, by their paths."""

    def __copy__(self) -> "KVCache":
        """A branch of the conversation, with a state of its own."""
        branch, held = KVCache(), self._sequence
        branch._encoded = dict(self._encoded)
        if held is not None:
            branch._sequence = held.select(range(len(held.ids)))
        return branch

    def __deepcopy__(self, memo: Any) -> "KVCache":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty one: a state holds only for the weights that made it."""
        return KVCache, ()

    def __len__(self) -> int:
        """The number of positions held."""
        return 0 if self._sequence is None else len(self._sequence)
