"""Output that appears whole or not at all.

It is written in a hidden folder beside its target, flushed to disk and renamed. The writer holds a
lock in that folder, so the next writer can tell what a killed one left, and removes it.
"""

import contextlib
import ctypes
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_CURRENT_FOLDER = -100
_EXCHANGE = 2  # Both RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS.
_WRITEBACK_BYTES = 64 << 20


@contextlib.contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to create a file or folder at, which takes `target`'s place if all goes well."""
    path = Path(os.path.realpath(target))  # A link stays a link.
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{target} is a device or a pipe. Give the path of an ordinary file.")
    if os.path.ismount(path):
        raise ValueError(f"{target} is a mount point, which cannot be replaced. Write inside it.")
    prefix = f".{path.name[:48]}.partial-"
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(path.parent, prefix)
            staging = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            stack.enter_context(_locked(staging))
            yield staging / "new"
            _publish(staging / "new", path)
        except OSError as error:
            # A failed write names no file, a folder on the way, or one that the user never saw.
            named = str(error.filename or path.parent)
            if error.errno and (prefix in named or path.is_relative_to(named)):
                cause = f"cannot write {target}: {error.strerror}. Nothing was changed."
                raise OSError(error.errno, cause) from error
            raise


def write_behind(file: BinaryIO, piece: bytes | memoryview) -> int:
    """`file.write`, which keeps the pages moving to disk, so that little is left for the flush."""
    written = file.write(piece)
    if file.tell() % _WRITEBACK_BYTES < written and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return written


@contextlib.contextmanager
def _locked(staging: Path) -> Iterator[bool]:
    """Gives False if the lock is held, or if the file system has no locks."""
    import filelock  # It is slow to import, and a process that only reads has no use for it.

    with contextlib.ExitStack() as stack:
        held = False
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(staging / "lock", timeout=0, thread_local=False))
            held = True
        yield held


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for staging in folder.glob(f"{glob.escape(prefix)}*/"):
        with contextlib.suppress(OSError):
            # An empty one may belong to a writer that is about to lock it.
            if (staging / "new").exists() and _is_free(staging):
                shutil.rmtree(staging)


def _is_free(staging: Path) -> bool:
    with _locked(staging) as held:  # Windows cannot remove the folder until this has ended.
        return held


def _flush(path: Path) -> None:
    # Windows flushes only a file that is open for writing. A read-only one is not of our making.
    windows = sys.platform == "win32"
    if windows and not (path.is_file() and os.access(path, os.W_OK)):
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(new: Path, target: Path) -> None:
    for path in (*(new.rglob("*") if new.is_dir() else ()), new):
        if not path.is_symlink():
            _flush(path)
    if target.exists() and target.is_dir() == new.is_dir():
        shutil.copymode(target, new)
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)
    elif not _exchange(new, target):
        _replace_in_two_steps(new, target)
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(target.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, if the system can."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(a, b, _EXCHANGE) == 0)


def _replace_in_two_steps(new: Path, target: Path) -> None:
    # In plain sight, because a kill between the steps leaves the earlier folder under this name.
    previous = Path(tempfile.mkdtemp(prefix=f"{target.name[:48]}.previous-", dir=target.parent))
    previous.rmdir()  # Windows renames no folder onto another.
    try:
        target.replace(previous)
        new.replace(target)
    finally:
        if not target.exists():
            previous.replace(target)
        else:
            shutil.rmtree(previous, ignore_errors=True)
