"""Runs a rank's part of a Dynamo graph: names its inputs, unwraps DTensors, checks the others."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxlathe.backends.mesh.checks import agree, check_alike, plan_digest
from fxlathe.backends.mesh.shard import rank_in
from fxlathe.compression.options import Options
from fxlathe.kernels.torch_private import COMPILED_CALL, in_forward_mode, source_of, tree_leaves
from fxlathe.passes.effects import is_number, is_random, name_of
from fxlathe.passes.graphs import dotted
from fxlathe.sharding_prop.groups import GROUPS
from fxlathe.sharding_prop.placements import ShardingError, check_keys, tensor_names
from fxlathe.sharding_prop.solution import Solution

_DTENSOR_CALLS = ("to_local", "from_local", "redistribute", "full_tensor")


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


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
    arguments = [list(inspect.signature(root.forward).parameters) for root in roots]
    known = [name for each in (*names.values(), *arguments) for name in each]
    positional = {f"args.{at}": name for first in arguments[:1] for at, name in enumerate(first)}
    for node, example in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
        name = dotted(source_of(node)).removeprefix("kwargs.")
        name = positional.get(name, name)
        node.meta["names"] = names.get(id(example), [name])
        node.meta["is_held"] = id(example) in names
        known += node.meta["names"]
        if _is_dtensor(example):
            if example.device_mesh != options.mesh:
                raise ShardingError(
                    f"{name} is a DTensor on {example.device_mesh}, and the option mesh is "
                    f"{options.mesh}. Use one mesh for both."
                )
            orders = (GROUPS[group].order for group in rank_in(options.mesh).groups)
            if any(order != sorted(order) for order in orders):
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


def accept_dtensors(model: nn.Module) -> None:
    """Lets Dynamo trace DTensor inputs through a compiled model's plain weights."""
    compiled = getattr(model, COMPILED_CALL)

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_is_dtensor, tree_leaves((args, kwargs)))):
            return compiled(*args, **kwargs)
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():
            return compiled(*args, **kwargs)

    vars(call)["compiled"] = compiled
    setattr(model, COMPILED_CALL, call)


class ShardedCall:
    """Takes the place of a rank's lowered graph, and first checks that all make the same call."""

    def __init__(
        self, run: Callable[..., Any], solution: Solution, graph: fx.Graph, mesh: Any
    ) -> None:
        self._run, self._mesh, self._outputs = run, mesh, graph.output_node().meta
        self._groups, self._digest = rank_in(mesh).groups, plan_digest(solution)
        problem, kinds = solution.problem, [list[int]() for _ in range(5)]
        self._is_random = any(map(is_random, problem.op_of))
        self._shares, self._weights, self._buffers, self._inputs, self._written = kinds
        self._seen = weakref.WeakValueDictionary[int, torch.Tensor]()
        for position, node in enumerate(problem.gm.graph.find_nodes(op="placeholder")):
            op, is_held = problem.op_of[node], node.meta.get("is_held")
            if op.holds_share:
                self._shares.append(position)
            elif node.meta.get("is_parameter"):
                self._weights.append(position)
            elif is_number(node) or (op.results and not op.results[0].mutable):
                (self._buffers if is_held else self._inputs).append(position)
            elif is_held and op.named == problem.whole:
                self._written.append(position)

    def _check(self, given: Sequence[Any]) -> None:
        kinds = self._weights, self._buffers, self._inputs, self._written
        weights, buffers, inputs, written = ([given[at] for at in kind] for kind in kinds)
        # State such as a cache is large. If it starts alike, the same calls keep it so.
        new = {id(x): x for x in written if id(x) not in self._seen}
        check_alike(self._groups, self._digest, weights, buffers, [*inputs, *new.values()])
        self._seen.update(new)
        if self._is_random:
            gpus = {
                x.device for x in given if isinstance(x, Tensor) and not (x.is_cpu or x.is_meta)
            }
            states = [torch.get_device_module(each).get_rng_state(each) for each in gpus]
            state = torch.cat([torch.get_rng_state(), *states]).numpy().tobytes()
            agree(self._groups, {"the random state, which torch.manual_seed sets": state})

    def __call__(self, *given: Any) -> Any:
        if in_forward_mode():
            raise ShardingError("a mesh carries no tangents. Compile without one for forward mode.")
        self._check(given)
        inputs = list(given)
        for at in self._shares:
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
