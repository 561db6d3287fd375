"""Compares `fxlathe.generate` with `model.generate` on a small model of any transformers class."""

import collections
import contextlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import torch
import transformers

import fxlathe
from fxlathe.backends.plan.segment import Segment
from fxlathe.generation import step_plan
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Runner
from support.zoo import prompts
from support.zoo.checks import error
from support.zoo.shrinking import SIZES, small

NEW_TOKENS, FLOAT_ERROR = 6, 1e-4
RECIPES = Path(__file__).with_name("recipes.json")
"""What `search` has found, for the classes that need other than the first sizes and a text."""
USUAL = {"sizes": 0}


def generating_classes():
    """The name of every class in transformers that has `generate`."""
    names = []
    for name, module in transformers._class_to_module.items():
        if ".modeling_" in module and ".auto." not in module and "PreTrained" not in name:
            with contextlib.suppress(ImportError):  # It needs another library.
                kind = getattr(transformers, name)
                if hasattr(kind, "config_class") and hasattr(kind, "generate"):
                    names.append(name)
    return sorted(names)


def _run(generate, inputs, count=NEW_TOKENS, at_each=lambda: None):
    """The result, and the logits of each step, unless the model's own generate hides those."""
    steps = []

    def note(ids, logits):
        at_each()
        steps.append(logits.nan_to_num(nan=torch.nan, neginf=0).clamp(min=-1e4))
        return logits

    torch.manual_seed(0)  # Some models draw numbers even in eval mode.
    noting = transformers.LogitsProcessorList([note])
    result = generate(**inputs, max_new_tokens=count, logits_processor=noting)
    if any(step.isnan().any() for step in steps):
        raise FloatingPointError("its logits are NaN")
    return result["sequences"] if isinstance(result, Mapping) else result, steps


def _words(failure):
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:120]


def _fitting(model, forms, failures):
    """The first of the forms that the model reads, with its number of placeholders."""
    for form in forms:
        counts = [1] if prompts.placeholder(model, form) is None else [4]
        for count in counts:
            try:
                one, other = (prompts.with_media(model, form, count, seed) for seed in (0, 1))
                steps = _run(model.generate, one, 2)[1]
                if steps and torch.equal(steps[0], _run(model.generate, other, 1)[1][0]):
                    raise ValueError("the model does not look at it")
                return {form: count}
            except Exception as failure:
                failures.append(f"{form}: {_words(failure)}")
                if len(counts) < 4 and prompts.placeholder(model, form) is not None:
                    counts += [n for n in prompts.counts_after(model, failure) if n not in counts]
    return {}


@torch.no_grad()
def search(kind):
    """The first sizes at which the class takes most kinds of input, or why it takes none."""
    best, failures = {"sizes": None}, []
    for index, sizes in enumerate(SIZES):
        try:
            model, found = small(kind, sizes), {}
        except Exception as failure:
            failures.append(_words(failure))
            continue
        wanted = prompts.forms_for(model)
        for forms in wanted:
            found |= _fitting(model, forms, failures)
        try:
            for inputs in [] if found else prompts.texts(model)[-1:]:
                _run(model.generate, inputs, 2)
        except Exception as failure:
            failures.append(_words(failure))
            continue
        if not (found or prompts.texts(model)):
            failures.append(f"no {model.main_input_name} were found for it")
        elif best["sizes"] is None or len(found) > len(best) - 1:
            best = {"sizes": index, **found}
        # Larger sizes are slow, and seldom help with a picture.
        if best["sizes"] is not None and (len(best) > len(wanted) or index >= 1):
            break
    return {"reason": failures[0]} if best["sizes"] is None else best


def _build(kind):
    """The model, and its own answer to each prompt that it takes."""
    recipe = json.loads(RECIPES.read_text()).get(kind.__name__, USUAL)
    if "reason" not in recipe:
        with contextlib.suppress(Exception):
            return _by_recipe(kind, recipe)
        recipe = search(kind)
    if "reason" in recipe:
        raise NotImplementedError(recipe["reason"])
    return _by_recipe(kind, recipe)


def _by_recipe(kind, recipe):
    model, answers = small(kind, SIZES[recipe["sizes"]]), []
    for inputs in prompts.texts(model):
        with contextlib.suppress(Exception):  # Some take no padding, or no text by itself.
            answers.append((inputs, _run(model.generate, inputs)))
    for form, count in list(recipe.items())[1:]:
        inputs = prompts.with_media(model, form, count)
        answers.append((inputs, _run(model.generate, inputs)))
    if not answers:
        raise NotImplementedError("it takes none of the prompts")
    return model, answers


class _Watch:
    """Tells which tokens came from a step of a plan, whatever fxlathe says about itself."""

    def __init__(self):
        self.runners, self.marks = [], []

    def patched(self, step=Runner.step):
        def counted(runner, feeds):
            logits = step(runner, feeds)
            self.runners.append(runner)
            return logits

        return mock.patch.object(Runner, "step", counted)

    def start(self):
        self.runners, self.marks = [], []

    def mark(self):
        self.marks.append(len(self.runners))

    def on_plan(self):
        """For each token but the first, which comes with the prompt."""
        if len(self.marks) < 2:
            return [len(self.runners) >= NEW_TOKENS - 1]
        return [now > before for before, now in zip(self.marks, self.marks[1:], strict=False)]


def _calls(runner):
    functions = [call.function for call in runner.plan.program.calls]
    return {
        "native_calls": sum(isinstance(each, Segment) for each in functions),
        "torch_ops": sum(isinstance(each, torch._ops.OperatorBase) for each in functions),
    }


def _loops(model, inputs):
    """Whether `model.generate` runs any layer with weights again and again."""
    calls = collections.Counter()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if [*module.parameters(recurse=False)]:
                hooks.enter_context(module.register_forward_hook(lambda m, *_: calls.update([m])))
        _run(model.generate, inputs)
    return max(calls.values(), default=0) > 2


def _route(marks):
    return "plan" if all(marks) else "plan, then plain" if any(marks) else "plain"


@torch.no_grad()
def compare(name, weights=None):
    """Says which `route` the class takes and why. Raises if it gives another answer.

    With `weights`, fxlathe gets a compressed model, while the answers are still the dense one's.
    """
    kind = getattr(transformers, name)
    try:
        model, answers = _build(kind)
    except NotImplementedError as failure:
        loops = issubclass(kind, transformers.GenerationMixin)
        return {"route": "not built" if loops else "no tokens", "reason": str(failure)}
    result, cache, watch, marks, reasons = {}, fxlathe.KVCache(), _Watch(), {}, [""]
    if weights:
        try:
            fxlathe.compress(model, weights=weights)
        except ValueError as refusal:
            result["dense"] = str(refusal)

    def generate(input_ids=None, **rest):
        return fxlathe.generate(
            model, {"input_ids": input_ids}, **rest, kv_dtype="f32", cache=cache
        )

    for inputs, (tokens, steps) in answers:
        with (
            mock.patch.object(step_plan, "CHUNK", 5),
            mock.patch.object(Request, "drafter", return_value=None),
            watch.patched(),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            watch.start()
            try:
                ours, our_steps = _run(generate, inputs, at_each=watch.mark)
            except ValueError as refusal:
                if "model.generate" not in str(refusal):
                    raise
                return {"route": "refused", "reason": str(refusal)}
        medium = prompts.medium_of(inputs)
        where = f"for a {medium} of {tuple(next(iter(inputs.values())).shape)}"
        if steps:
            assert (found := error(our_steps, steps)) <= FLOAT_ERROR, f"{found:.2g} off {where}"
        if isinstance(tokens, torch.Tensor) and not tokens.is_floating_point():
            assert torch.equal(ours, tokens), f"the tokens differ {where}"
        else:  # Such as speech.
            torch.testing.assert_close(ours, tokens, atol=FLOAT_ERROR, rtol=FLOAT_ERROR)
        marks.setdefault(medium, []).extend(watch.on_plan())
        texts = (str(each.message) for each in caught)
        reasons += [text.partition("because ")[2] for text in texts if "plain loop" in text]
        if watch.runners and "native_calls" not in result:
            result |= _calls(watch.runners[-1])
    routes = {medium: _route(each) for medium, each in marks.items()}
    route = routes.pop("text", None) or _route([mark for each in marks.values() for mark in each])
    if route == "plain" and not any(reasons) and not _loops(model, answers[0][0]):
        return {"route": "no tokens", "reason": "it gives all its tokens in one pass"}
    return {"route": route, "reason": max(reasons), **routes, **result}
