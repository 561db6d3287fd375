"""Sees every write to a tensor, also those that torch's version counter misses.

A storage that was cloned lazily is marked copy-on-write, and stays so after the clone is gone. Any
access that could write clears the mark, and a checksum then tells a change from a false alarm.
"""

import ctypes
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from fxlathe.kernels import torch_private
from fxlathe.kernels.mapped import private_mappings, reading
from fxlathe.kernels.memory import empty_in_large_pages

_NOTICEABLE_BYTES = 32 << 20

epoch = 0
"""Counts the marks that were set. A mark that is newer than a checksum does not vouch for it."""


@dataclasses.dataclass
class _Record:
    address: int
    """Of the storage, which `share_memory_` and `resize_` move."""
    in_a_file: bool
    checksums: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    """By address and length, since the storage was last marked."""
    left: torch.UntypedStorage | None = None
    """The memory that the storage has moved out of, which a running kernel may still read."""


_records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()


def untouched(tensors: Sequence[Tensor], since: int) -> bool:
    """Whether nothing could have written to `tensors` after that epoch. This runs on each call."""
    try:
        return all(map(torch_private.is_copy_on_write, tensors)) and epoch == since
    except RuntimeError:  # A subclass with no memory of its own.
        return False


def checksums(tensors: Sequence[Tensor]) -> list[Hashable]:
    """Values that change when the tensors' do. Only one thread at a time may call this."""
    found: list[Hashable] = []
    read_again, mappings = 0, functools.cache(private_mappings)
    for tensor in tensors:
        if not torch_private.has_plain_storage(tensor):
            found.append(object())
        elif tensor.is_meta or not tensor.numel():
            found.append(None)
        elif (record := _record_of(tensor, mappings)).in_a_file and tensor.dtype == torch.uint8:
            # Packed bytes, which no one edits, and which are mapped so that no rank reads them all.
            found.append(torch_private.version_of(tensor))
        else:
            was_read = bool(record.checksums)
            if not (was_read and torch_private.is_copy_on_write(tensor)):
                _mark(tensor, record)
            found.append(_checksum(tensor, record))
            read_again += tensor.nbytes * (was_read and not torch_private.is_copy_on_write(tensor))
    if read_again > _NOTICEABLE_BYTES:
        warnings.warn(
            "fxlathe reads some weights whole on each call, which is slow, because their memory "
            "can change behind torch's back: it is shared with NumPy, another process, or a state "
            "dict that was loaded from a file. Delete those arrays or that dict, or give each "
            "weight memory of its own with p.data = p.data.clone().",
            stacklevel=1,
        )
    return found


def forget(tensors: Sequence[Tensor]) -> None:
    """Makes the next checksums read the tensors, whatever their marks say."""
    global epoch
    epoch += 1
    for tensor in filter(torch_private.has_plain_storage, tensors):
        if (record := _records.get(tensor.untyped_storage())) is not None:
            record.checksums.clear()


def _storage_address(tensor: Tensor) -> int:
    return torch_private.address_of(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def _record_of(tensor: Tensor, mappings: Callable[[], list[range]]) -> _Record:
    storage, address = tensor.untyped_storage(), _storage_address(tensor)
    record = _records.get(storage)
    if record is None or record.address != address:
        in_a_file = not storage.resizable() and any(address in span for span in mappings())
        record = _records[storage] = _Record(address, in_a_file)
    return record


def _checksum(tensor: Tensor, record: _Record) -> int:
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = torch_private.address_of(tensor), count * tensor.itemsize
    if span not in record.checksums:
        held = tensor if tensor.is_cpu else tensor.detach().as_strided((count,), (1,)).cpu()
        memory: Any = (ctypes.c_char * span[1]).from_address(torch_private.address_of(held))
        record.checksums[span] = xxhash.xxh3_64_intdigest(memory)
    return record.checksums[span]


def _mark(tensor: Tensor, record: _Record) -> None:
    """Sets no mark where a write could pass it by."""
    global epoch
    record.checksums.clear()
    storage = tensor.untyped_storage()
    # `numpy()` fixes a storage's size for good, and its array holds a tensor of its own.
    if not storage.resizable() and torch_private.tensors_on(storage) > 1:
        return
    if record.in_a_file:
        # Only torch's own memory takes a mark, and transformers leaves weights in their files.
        with reading(tensor, ()):
            memory = empty_in_large_pages([storage.nbytes()]).untyped_storage()
            memory.copy_(storage)
        record.left = torch_private.move_to(tensor, memory)
        _records[tensor.untyped_storage()] = _records.pop(storage)  # It may have a new storage.
        record.address, record.in_a_file = _storage_address(tensor), False
    epoch += 1
    torch_private.mark_copy_on_write(tensor)
