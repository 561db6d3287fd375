"""Plans a step so that it can check drafts, or else says why it may not."""

import dataclasses
from typing import Any

import numpy as np
from torch import fx, nn

from fxlathe.backends.gpu.lowering import for_gpu
from fxlathe.backends.plan.planner import plan
from fxlathe.generation.errors import CacheOverflowError
from fxlathe.generation.fingerprint import tensors_of
from fxlathe.generation.runner import Feed, Runner
from fxlathe.generation.speculation import exactness, journals
from fxlathe.generation.speculation.drafter import MOST_CHECKED
from fxlathe.generation.step_plan import StepPlan
from fxlathe.passes.driver import Declined
from fxlathe.passes.fusion.nodes import shape


def planned_for_drafts(
    gm: fx.GraphModule, why_not: str | None, device_type: str
) -> tuple[fx.GraphModule, Any]:
    """The plan of a lowered step, and its `undrafted` and `journal`."""
    rows, length = shape(gm.graph.find_nodes(op="placeholder")[2])
    inputs, width = journals.add_inputs(gm.graph), 0
    if device_type != "cpu":
        return for_gpu(gm), {"undrafted": why_not, "journal": width}
    try:
        if not why_not:
            exactness.require_no_sums_over_the_text(gm.graph, rows)
            exactness.require_positions_from_the_start(gm.graph, length)
            width = journals.keep_journals(gm.graph, inputs)
    except Declined as declined:
        why_not = declined.reason
    planned = plan(gm)
    try:
        exactness.require_exact_torch_ops(planned.graph, rows)
    except Declined as declined:
        why_not = why_not or declined.reason
    return planned, {"undrafted": why_not, "journal": width}


def tried(step: StepPlan, model: nn.Module) -> StepPlan:
    """For what the graph does not show: a draft's middle token must get its logits alone too."""
    if step.undrafted:
        return step
    length = min(MOST_CHECKED, step.longest_drafted)
    runner, middle = Runner(step, tensors_of(model), None, model), length // 2
    ids, mask = np.arange(length)[None] % 5 + 3, np.ones((1, length), np.int64)
    sequence = runner.new_sequence(1)
    try:
        [together] = runner.read([Feed(sequence, 0, ids, mask, length - 1)])
        sequence.accept(ids[:, :middle], mask[:, :middle])
        [alone] = runner.read([Feed(sequence, middle, ids[:, : middle + 1], mask[:, : middle + 1])])
    except (CacheOverflowError, IndexError, RuntimeError) as error:
        return dataclasses.replace(step, undrafted=f"a trial of its step failed ({error!r})")
    if np.array_equal(together[middle].numpy(), alone[0].numpy(), equal_nan=True):
        return step
    return dataclasses.replace(step, undrafted="a token's logits depend on the tokens after it")
