"""Runs a rank's part of a Dynamo graph: names its inputs, unwraps DTensors, checks the others."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxlathe.backends.mesh.checks import Checks
from fxlathe.backends.mesh.shard import Sharded, members_along_axes, rank_in
from fxlathe.compression.options import Options
from fxlathe.kernels.torch_private import in_forward_mode, tree_leaves
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import dotted
from fxlathe.sharding_prop.names import check_keys
from fxlathe.sharding_prop.placements import ShardingError

_DTENSOR_CALLS = ("to_local", "from_local", "redistribute", "full_tensor")


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def tensor_names(modules: Iterable[nn.Module]) -> dict[int, list[str]]:
    """The names of each parameter and buffer by id. A packed weight has its parameter's too."""
    names: dict[int, list[str]] = {}
    for module in modules:
        for found in (module.named_parameters, module.named_buffers):
            for name, tensor in found(remove_duplicate=False):
                names.setdefault(id(tensor), []).extend({name.removesuffix("_packed"), name})
    return {key: sorted(each) for key, each in names.items()}


def prepare(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    roots: Sequence[nn.Module],
    *,
    gradients: bool,
) -> None:
    """Tells `sharding.shard` the user's names, and makes DTensors whole tensors with a note."""
    if gradients:
        raise ShardingError(
            "a mesh serves inference only, and this call needs gradients. Run it under "
            "torch.no_grad(), or freeze the model with requires_grad_(False)."
        )
    names = tensor_names(roots)
    known = [name for each in names.values() for name in each]
    known += [name for root in roots for name in _arguments_of(root)]
    positional = dict(enumerate(_arguments_of(roots[0]))) if roots else {}
    for node, example in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
        path = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
        name = dotted(path).removeprefix("kwargs.")
        if name.startswith("args.") and name[5:].isdigit():
            name = positional.get(int(name[5:]), name)
        node.meta["names"] = names.get(id(example), [name])
        node.meta["is_held"] = id(example) in names
        known += node.meta["names"]
        if _is_dtensor(example):
            if example.device_mesh != options.mesh:
                raise ShardingError(
                    f"{name} is a DTensor on {example.device_mesh}, and the option mesh is "
                    f"{options.mesh}. Use one mesh for both."
                )
            if any(each != sorted(each) for each in members_along_axes(options.mesh)):
                raise ShardingError(
                    f"{name} is a DTensor on a mesh whose ranks do not ascend along each axis, "
                    "where torch's own functions disagree on which shard a rank holds. Sort the "
                    "mesh's ranks, or pass a whole tensor."
                )
            node.meta["placements"] = example.placements
    if isinstance(options.placements, Mapping):
        check_keys(options.placements, known)
    _unwrap(gm.graph)


def _unwrap(graph: fx.Graph) -> None:
    output = graph.output_node()
    results: Any = output.args[0]
    for index, node in enumerate(results):
        if isinstance(node, fx.Node) and _is_dtensor(value := node.meta.get("example_value")):
            replicate = sys.modules["torch.distributed.tensor"].Replicate()
            placements = (p if p.is_shard() else replicate for p in value.placements)  # type: ignore[union-attr]
            output.meta.setdefault("placements", {})[index] = tuple(placements)
            output.meta.setdefault("shapes", {})[index] = value.shape  # type: ignore[union-attr]

    def whole(value: Any) -> Any:
        if not _is_dtensor(value):
            return value
        local = value._local_tensor
        with local.fake_mode:
            return local.new_empty(value.shape)

    for node in graph.nodes:
        if node.op.startswith("call") and name_of(node).endswith(_DTENSOR_CALLS):
            raise ShardingError(
                f"the compiled code calls DTensor's {name_of(node).removeprefix('prim_')}, and "
                "with a mesh fxlathe places every tensor itself. Make that call outside the model."
            )
        if "example_value" in node.meta:
            node.meta["example_value"] = fx.node.map_aggregate(node.meta["example_value"], whole)


def accept_dtensors(model: nn.Module) -> None:
    """Lets Dynamo trace DTensor inputs through a compiled model's plain weights."""
    compiled: Any = model._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_is_dtensor, tree_leaves((args, kwargs)))):
            return compiled(*args, **kwargs)
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():
            return compiled(*args, **kwargs)

    call.compiled = compiled  # type: ignore[attr-defined]
    model._compiled_call_impl = call


class ShardedCall:
    """Takes the place of a rank's lowered graph."""

    def __init__(
        self, run: Callable[..., Any], sharded: Sharded, graph: fx.Graph, mesh: Any
    ) -> None:
        self._run, self._mesh = run, mesh
        self._check = Checks(sharded, graph, rank_in(mesh).groups)
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        self._distributed = [at for at, node in inputs if "placements" in node.meta]
        self._outputs = graph.output_node().meta

    def __call__(self, *given: Any) -> Any:
        if in_forward_mode():
            raise ShardingError("a mesh carries no tangents. Compile without one for forward mode.")
        self._check(given)
        inputs = list(given)
        for at in self._distributed:
            inputs[at] = inputs[at].to_local()
        results = self._run(*inputs)
        return tuple(map(self._as_given, range(len(results)), results))

    def _as_given(self, index: int, local: Any) -> Any:
        """A DTensor, where the uncompiled code would have returned one."""
        if (placements := self._outputs.get("placements", {}).get(index)) is None:
            return local
        cut = {placement.dim for placement in placements if placement.is_shard()}
        traced = enumerate(self._outputs["shapes"][index])
        shape = torch.Size(int(size) if dim in cut else local.shape[dim] for dim, size in traced)
        stride = torch.empty(shape, device="meta").stride()
        return sys.modules["torch.distributed.tensor"].DTensor.from_local(
            local.contiguous(), self._mesh, placements, shape=shape, stride=stride
        )
