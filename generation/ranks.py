"""Generation on a mesh: what the step graph tells the sharding step, and keeping ranks in step."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import Replicate

from fxlathe.backends.mesh.checks import agree, broadcast, check_alike, differing, plan_digest
from fxlathe.backends.mesh.shard import rank_in
from fxlathe.compression.options import Options
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.state import Slots
from fxlathe.generation.step_plan import TEXT_INPUTS, StepPlan
from fxlathe.kernels.carry import carry_in
from fxlathe.passes.graphs import attribute
from fxlathe.sharding_prop.collectives import DIRECT
from fxlathe.sharding_prop.placements import check_keys, tensor_names
from fxlathe.sharding_prop.solution import Solution


def describe_inputs(gm: fx.GraphModule, model: nn.Module, options: Options) -> None:
    """Only weights answer to the user's names, and each rank has a cache of its own.

    Every rank holds the whole of a recurrent state.
    """
    names = tensor_names([model])
    if isinstance(options.placements, Mapping):
        check_keys(options.placements, ["input_ids", *itertools.chain(*names.values())])
    for node in gm.graph.find_nodes(op="get_attr"):
        node.meta["names"] = names.get(id(attribute(gm, node.target)), [])
    for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta.update(names=[], is_state=position >= TEXT_INPUTS)
        if any(user.target is carry_in for user in node.users):
            node.meta["placements"] = [Replicate()] * options.mesh.ndim


def facts_of(gm: fx.GraphModule, solution: Solution, mesh: Any, whole: Slots) -> dict[str, Any]:
    """What a rank's `StepPlan` has of its own, from its graph and the `whole` model's slots."""
    inputs = gm.graph.find_nodes(op="placeholder")
    values = (node.meta["val"] for node in inputs if node.meta.get("is_state"))
    caches = ([int(x.shape[1]), int(x.shape[3])] for x in values if x.dim() == 4)
    return {
        "slots": [[next(caches) for _ in layer] for layer in whole],
        "ranks": {"groups": list(rank_in(mesh).groups), "digest": plan_digest(solution)},
    }


def common_seed(mesh: Any, given: int | None) -> int:
    """All ranks have the same logits, so with the first one's seed they draw the same tokens."""
    drawn = int(torch.randint(2**62, ())) if given is None else given
    return int(broadcast(rank_in(mesh).groups, str(drawn).encode()))


def _has_nan(logits: Tensor) -> Any:
    return np.isnan(logits.numpy().max()) if logits.is_cpu else logits.isnan().any()


class RankRunner(Runner):
    """Checks that the other ranks have the same weights and, at each step, the same tokens."""

    def __init__(self, plan: StepPlan, tensors: Mapping[str, Tensor], *rest: Any) -> None:
        # Streaming weights leaves the caches cold, and the dispatcher then takes 40 us a call.
        direct: Any = DIRECT
        calls = (
            c._replace(function=direct.get(c.function, c.function)) for c in plan.program.calls
        )
        program = dataclasses.replace(plan.program, calls=tuple(calls))
        super().__init__(dataclasses.replace(plan, program=program), tensors, *rest)
        assert plan.ranks is not None
        self._groups, self._digest = plan.ranks["groups"], plan.ranks["digest"]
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
        check_alike(self._groups, self._digest, weights, buffers)

    def step(self, feeds: list[Feed]) -> list[Tensor]:
        tokens = b"".join(
            b"%a%b%b" % ((start, ids.shape), ids.tobytes(), mask.tobytes())
            for _, start, ids, mask, _ in feeds
        )
        agree(self._groups, {"the plan": self._digest, "the tokens": tokens})
        return super().step(feeds)

    def _overflowed(self, feed: Feed, logits: Tensor) -> bool:
        """Ranks hold different heads and have to act alike. They do share the logits."""
        return self.plan.kv_dtype == torch.float16 and bool(_has_nan(logits))
