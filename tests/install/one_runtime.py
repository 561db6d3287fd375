"""The installed extension shares torch's OpenMP runtime, and brings no library of its own."""

from importlib.metadata import files

import torch

from fxlathe.kernels import native

libraries = [
    path for path in files("fxlathe") if {".so", ".pyd", ".dll", ".dylib"} & {*path.suffixes}
]
assert [path.name for path in libraries] == [native.LIBRARY.name], libraries

# The extension sets this number and torch reads it, each in the runtime that it has found.
torch.set_num_threads(3)
with native.on_this_thread():
    assert torch.get_num_threads() == 1
assert torch.get_num_threads() == 3
print("one OpenMP runtime")
