"""Runs pytest on another build of the extension: `python sanitized.py LIBRARY ARGUMENT...`."""

import importlib.util
import sys

import pytest
import torch  # noqa: F401  First, so that the extension shares its OpenMP runtime.

import fxlathe.kernels

spec = importlib.util.spec_from_file_location("fxlathe.kernels._native", sys.argv[1])
sys.modules[spec.name] = fxlathe.kernels._native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(fxlathe.kernels._native)
sys.exit(pytest.main(sys.argv[2:]))
