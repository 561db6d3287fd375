"""Runs a rank's part of a Dynamo graph: names its inputs, unwraps DTensors, checks the others."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxlathe.backends.mesh.shard import Sharded, members_along_axes
from fxlathe.compression.options import Options
from fxlathe.kernels.torch_private import in_forward_mode, tree_leaves
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import dotted
from fxlathe.sharding_prop.placements import ShardingError, check_keys, tensor_names

_DTENSOR_CALLS = ("to_local", "from_local", "redistribute", "full_tensor")


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def prepare(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    roots: Sequence[nn.Module],
    *,
    gradients: bool,
) -> None:
    """Tells `shard` the user's names, and makes DTensors whole tensors with a note."""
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
    output: Any = graph.output_node()
    for index, node in enumerate(output.args[0]):
        value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
        if _is_dtensor(value):
            replicate = sys.modules["torch.distributed.tensor"].Replicate()
            placements = tuple(p if p.is_shard() else replicate for p in value.placements)
            output.meta.setdefault("placements", {})[index] = placements
            output.meta.setdefault("shapes", {})[index] = value.shape

    def whole(value: Any) -> Any:
        if not _is_dtensor(value):
            return value
        with torch.no_grad(), (local := value.to_local()).fake_mode:
            return local.new_empty(value.shape)

    for node in graph.nodes:
        if node.op.startswith("call") and name_of(node).endswith(_DTENSOR_CALLS):
            raise ShardingError(
                f"the compiled code calls DTensor's {name_of(node).removeprefix('prim_')}, and "
                "with a mesh fxlathe places every tensor itself. Make that call outside the model."
            )
        if "example_value" in node.meta:
            node.meta["example_value"] = fx.node.map_aggregate(node.meta["example_value"], whole)


def accepting_dtensors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Dynamo trace DTensor inputs through a compiled model's plain weights."""

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_is_dtensor, tree_leaves((args, kwargs)))):
            return compiled(*args, **kwargs)
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():
            return compiled(*args, **kwargs)

    return call


def accept_dtensors(model: Any) -> None:
    call: Any = accepting_dtensors(model._compiled_call_impl)
    call.compiled, model._compiled_call_impl = model._compiled_call_impl, call


class ShardedCall:
    """Takes the place of a rank's lowered graph."""

    def __init__(
        self, run: Callable[..., Any], sharded: Sharded, graph: fx.Graph, mesh: Any
    ) -> None:
        self._run, self._check, self._mesh = run, sharded.check, mesh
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
