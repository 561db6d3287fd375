"""Modules to build models from."""

from fxlathe.nn._attention import MhaCache, MultiHeadAttention
from fxlathe.nn._hadamard import Hadamard
from fxlathe.nn._split import SplitLinear, replace_linear_with_split_linear

__all__ = [
    "Hadamard",
    "MhaCache",
    "MultiHeadAttention",
    "SplitLinear",
    "replace_linear_with_split_linear",
]
