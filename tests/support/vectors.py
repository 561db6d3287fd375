"""Bytes that gemma.cpp itself wrote. They are kept beside the repository, not in it."""

import json
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "formats" / "vectors"

_DTYPES = {".f32": torch.float32, ".bin": torch.float32, ".bf16": torch.bfloat16}


def vector_path(name):
    if not FOLDER.is_dir():
        pytest.skip(f"gemma.cpp's test vectors are not at {FOLDER}")
    return FOLDER / name


def vector(name):
    path = vector_path(name)
    dtype = _DTYPES.get(path.suffix, torch.uint8)
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype)


def manifest_entry(name):
    return json.loads(vector_path("manifest.json").read_text())[name]


def same_bits(a, b):
    """Unlike torch.equal, tells the zeros apart and takes NaN as equal to itself."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (a, b)))
