"""torch's private names are used in one file, and that file's tests name each of its own."""

import ast
import functools
import re
from pathlib import Path

import pytest
from torch import Tensor, fx, nn

from fxlathe.kernels import torch_private

ROOT = Path(__file__).parents[1]
HOME = ROOT / "kernels/torch_private.py"
FOLDERS = ["api", "serving", "generation", "backends", "checkpoints", "compression"]
FOLDERS += ["sharding_prop", "passes", "formats", "kernels"]

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TRANSFORMERS = {
    "_attn_implementation",
    "_finalize_model_loading",
    "_from_config",
    "_get_dtype_plan",
    "_get_num_multimodal_tokens",
    "_load_pretrained_model",
    "_pad_token_tensor",
    "_prefill",
    "_update_model_kwargs_for_generation",
}
# A subclass has to spell these out. test_torch_private.py checks that torch still calls them.
OVERRIDDEN = {"_apply", "_save_to_state_dict", "_load_from_state_dict"}
GGUF = {"_get_field_parts"}
# What `vars(module)` and `getattr` would be given as a string.
OF_MODULES = {*dir(nn.Module()), torch_private.ORIGINAL_MODULE}
OF_TORCH = {*OF_MODULES, *dir(Tensor), *dir(fx.Graph()), *dir(fx.Graph().placeholder("x"))}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@functools.cache
def own_names(tree):
    """The attributes that a file's classes define."""
    names = set()
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        nodes = list(ast.walk(kind))
        stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        own = {getattr(node, "attr", None) or getattr(node, "id", "") for node in stored}
        own |= {node.name for node in nodes if isinstance(node, FUNCTIONS)}
        inherits = any(re.match(r"nn\.|fx\.|Tensor", ast.unparse(base)) for base in kind.bases)
        names |= own - OF_TORCH if inherits else own
    return names


def private_uses(tree, ours):
    """Private attributes of any other package count too, since types are not known here."""
    known = ours - OF_TORCH | own_names(tree) | NAMED_TUPLES | TRANSFORMERS | GGUF | OVERRIDDEN
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            is_op = ast.unparse(node.value) in ("aten", "torch.ops.aten")
            names = [] if is_op or node.attr in known else [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            names = [part for path in paths if path.startswith("torch") for part in path.split(".")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_theirs = node.value in OF_MODULES or node.value.startswith("torch.")
            names = node.value.split(".") if is_theirs else []
        else:
            continue
        yield from ((node.lineno, name) for name in names if is_private(name))


@functools.cache
def sources():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    return {path: ast.parse(path.read_text()) for path in paths if path != HOME}


def test_no_other_file_uses_a_private_name():
    ours = {name for tree in sources().values() for name in own_names(tree)}
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in sources().items()
        for line, name in private_uses(tree, ours)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "op._schema",
        "class Layer(nn.Module):\n    def clear(self): self._parameters = {}",
        "torch._C.Graph",
        "vars(module)['_modules']",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "sys.modules['torch._dynamo']",
    ],
)
def test_each_kind_of_use_is_found(code):
    assert len(list(private_uses(ast.parse(code), {"_parameters"}))) == 1


def test_every_name_in_that_file_is_tested():
    tree, tests = ast.parse(HOME.read_text()), ROOT / "tests/kernels/test_torch_private.py"
    imports = (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {each.name for node in imports for each in node.names if not each.asname}
    names = {*vars(torch_private), *vars(torch_private.PendingFrame)} - imported
    names -= {"Path", "PendingFrame", "PendingGuard"}  # Types of fxlathe's own.
    tested = set(re.findall(r"\b(?:private|frame)\.(?:PendingFrame\.)?(\w+)", tests.read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == set()
