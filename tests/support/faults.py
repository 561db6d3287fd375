"""Ways for a write to fail, and wrong files to bring."""

import contextlib
import resource

import pytest

from fxlathe._cli import main

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
WRONG_KINDS = {
    "Git LFS pointer": LFS_POINTER,
    "GGUF": b"GGUF\x03\0\0\0" + bytes(300),
    "zip archive": b"PK\x03\x04" + bytes(300),
    "empty": b"",
}


@contextlib.contextmanager
def disk_full_after(size):
    """Writes past `size` bytes of any file fail in the operating system."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def one_line_error(match, kind=ValueError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def command_error(capsys, *arguments):
    """Runs a command that must fail, and returns its one line."""
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        status = exit.code
    errors = capsys.readouterr().err
    assert status in (1, 2), errors
    assert "Traceback" not in errors
    assert ": error: " in errors.splitlines()[-1]
    return errors.splitlines()[-1]
