"""Generation on a mesh: what the step graph tells the sharding step, and keeping ranks in step."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxlathe.backends.mesh.call import tensor_names
from fxlathe.backends.mesh.checks import check_alike
from fxlathe.backends.mesh.shard import Sharded, rank_in
from fxlathe.compression.options import Options
from fxlathe.generation.cache import Array
from fxlathe.generation.program import Program
from fxlathe.passes.graphs import attribute
from fxlathe.sharding_prop.agreement import agree, announce, differing
from fxlathe.sharding_prop.collectives import DIRECT
from fxlathe.sharding_prop.names import check_keys

_STEP_INPUTS = 3


def describe_inputs(gm: fx.GraphModule, model: nn.Module, options: Options) -> None:
    """Only weights answer to the user's names, and each rank has a cache of its own."""
    names = tensor_names([model])
    if isinstance(options.placements, Mapping):
        check_keys(options.placements, ["input_ids", *itertools.chain(*names.values())])
    for node in gm.graph.find_nodes(op="get_attr"):
        node.meta["names"] = names.get(id(attribute(gm, node.target)), [])
    for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta.update(names=[], is_state=position >= _STEP_INPUTS)


def facts_of(
    gm: fx.GraphModule, sharded: Sharded, options: Options, whole: dict[str, Any]
) -> dict[str, Any]:
    """The facts of a rank's program, from its graph and those of the `whole` model."""
    inputs = gm.graph.find_nodes(op="placeholder")
    values = (node.meta["val"] for node in inputs if node.meta.get("is_state"))
    caches = ([int(x.shape[1]), int(x.shape[3])] for x in values if x.dim() == 4)
    slots = [[next(caches) for _ in layer] for layer in whole["slots"]]
    groups = list(rank_in(options.mesh).groups)
    return whole | {"slots": slots, "groups": groups, "digest": sharded.digest}


def common_seed(mesh: Any, given: int | None) -> int:
    """All ranks have the same logits, so with the first one's seed they draw the same tokens."""
    drawn = int(torch.randint(2**62, ())) if given is None else given
    return int(announce(rank_in(mesh).groups, str(drawn).encode()))


def without_dispatch(program: Program) -> Program:
    """Streaming weights leaves the caches cold, and the dispatcher then takes 40 us a call."""
    calls = [(DIRECT.get(function, function), *rest) for function, *rest in program.calls]
    return dataclasses.replace(program, calls=calls)  # type: ignore[arg-type]


class Ranks:
    """The other ranks that run a program."""

    def __init__(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._facts, self._groups = facts, facts["groups"]
        names = sorted(tensors)
        # A rank that has started from a checkpoint alone lacks the buffers that a model computes,
        # and cannot tell its other buffers from parameters.
        built = any(isinstance(tensor, nn.Parameter) for tensor in tensors.values())
        if differing(self._groups, {"the start": built}):
            names, built = [n for n in names if n.endswith(("weight", "bias", "_packed"))], False
        weights, buffers = list[Tensor](), list[Tensor]()
        for tensor in map(tensors.__getitem__, names):
            is_buffer = built and type(tensor) is Tensor and tensor.is_floating_point()
            (buffers if is_buffer else weights).append(tensor)
        check_alike(self._groups, facts["digest"], weights, buffers)

    def check(self, ids: Array, positions: Array, mask: Array) -> None:
        tokens = b"".join(b"%a%b" % (each.shape, each.tobytes()) for each in (ids, positions, mask))
        agree(self._groups, {"the plan": self._facts["digest"], "the tokens": tokens})
