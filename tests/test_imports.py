"""Imports point one way: down the folders, and never in a circle. Those inside functions count."""

import ast
import functools
from pathlib import Path

import networkx as nx

from fxlathe.generation import fingerprint

ROOT = Path(__file__).parents[1]
LAYERS = [
    "api/fxlathe",
    "serving",
    "generation",
    "backends",
    "checkpoints",
    "compression",
    "sharding_prop",
    "passes",
    "formats",
    "kernels",
]
# Public names that only hand on another module's functions. They belong to the top layer.
FRONTS = {f"fxlathe.compression.{name}" for name in ("gemma_cpp", "nuq", "sfp")}


def _imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def _modules():
    graph = nx.DiGraph()
    for layer, folder in enumerate(LAYERS):
        for path in (ROOT / folder).rglob("*.py"):
            inside = path.relative_to(ROOT / "api/fxlathe" if layer == 0 else ROOT).with_suffix("")
            name = ".".join(["fxlathe", *inside.parts]).removesuffix(".__init__")
            graph.add_node(name, layer=0 if name in FRONTS else layer, path=path)
    for name, path in graph.nodes(data="path"):
        for each in _imported(path):
            target = each if each in graph else each.rpartition(".")[0]
            if target in graph and target != name:
                graph.add_edge(name, target)
    return graph


def test_no_module_imports_from_a_folder_above_it():
    layer = dict(_modules().nodes(data="layer"))
    assert {layer[target] for _, target in _modules().edges} == set(range(len(LAYERS)))
    assert [(one, other) for one, other in _modules().edges if layer[one] > layer[other]] == []


def test_no_imports_form_a_circle():
    assert [each for each in nx.strongly_connected_components(_modules()) if len(each) > 1] == []


def test_a_change_to_any_folder_below_the_server_drops_stored_plans():
    assert fingerprint._FOLDERS.split() == LAYERS[2:]
