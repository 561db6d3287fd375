"""How `fxlathe.generate` decodes after some inputs, and why."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxlathe.backends.plan.segment import Segment
from fxlathe.generation import hosting
from fxlathe.generation.inputs import as_tensors, split_inputs
from fxlathe.generation.planning import engine_of
from fxlathe.generation.steering import Steering
from fxlathe.generation.step_plan import StepPlan
from fxlathe.kernels.torch_private import OpOverload

_FEW_TOKENS = {"max_new_tokens": 3, "min_new_tokens": 3}


def route_of(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """None for a model that does not generate."""
    if getattr(model, "generation_config", None) is None or not hasattr(model, "generate"):
        return None
    tensors = {n: x for n, x in kwargs.items() if isinstance(x, Tensor) and n != "labels"}
    inputs, _ = split_inputs(model, args[0] if args else None, tensors)
    prompt = "it is not only text, or its generate is its own"
    is_text = inputs.keys() <= {"input_ids", "attention_mask"}
    if is_text and not hosting.is_own(model, inputs, {}, None):
        if isinstance(engine := engine_of(model), str):
            prompt = engine
        elif (plan := engine.runner.plan).one_token:
            prompt = plan.one_token
        else:
            return _on(plan) + (f", up to {plan.reach} tokens" if plan.reach else "")
    steering, notes = Steering(vars(model.generation_config), _FEW_TOKENS, None), list[Any]()
    try:
        with torch.random.fork_rng(devices=[]):
            arguments = as_tensors(inputs) | steering.arguments
            hosting.run(model, arguments, steering.request, None, None, note=notes.append)
    except Exception as error:  # The inputs were made for a forward pass.
        return f"unknown, because generate fails on these inputs ({type(error).__name__}: {error})"
    if reason := next((note for note in notes if isinstance(note, str)), None):
        return f"in the plain loop, because {reason}"
    if not notes:
        return "in its own generate, which takes no steps that a plan could"
    return f"{_on(notes[-1])}. The model reads the prompt, because {prompt}"


def _on(plan: StepPlan) -> str:
    if plan.device.type != "cpu":
        return f"on a plan for {plan.device}"
    functions = [call.function for call in plan.program.calls]
    native, ops = (sum(isinstance(x, kind) for x in functions) for kind in (Segment, OpOverload))
    return f"on a plan (native calls a step: {native}, torch ops: {ops})"
