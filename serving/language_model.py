"""The served model: what it can do, and the scheduler's job for each answer."""

import copy
import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fxlathe.compression.language_models import context_of
from fxlathe.generation.engine import Engine
from fxlathe.generation.media import START_TOKENS, in_type_of
from fxlathe.generation.opened import Opened
from fxlathe.generation.request import Request
from fxlathe.generation.runner import Feed
from fxlathe.generation.scheduling.footprint import Footprint
from fxlathe.generation.scheduling.job import Event, Job
from fxlathe.generation.scheduling.scheduler import Limits, shared_runner
from fxlathe.generation.settings import OWN_LOOP, Settings, present
from fxlathe.generation.text_stream import end_tokens
from fxlathe.serving.bodies import Sampling
from fxlathe.serving.errors import RefusalError, too_long
from fxlathe.serving.grammar import Grammars

_USUAL_CONTEXT = 32768  # For a model that states none.
_LONGEST_APART = 4096  # Unless a request sets a limit: all the state for it is set aside.
_COLDEST = 1e-30  # float32 cannot divide by much less.
_DRAW = ("temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclasses.dataclass(frozen=True)
class Order:
    """One answer. Without `extras` it is plain data, which the ranks of a mesh share."""

    prompt: list[int]
    settings: dict[str, Any]
    grammar: str | None = None
    scores_prompt: bool = False
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The model's other inputs, such as pixels."""

    def continued(self, tokens: list[int], left: int, grammar: str) -> "Order":
        def longer(name: str, x: Any) -> Any:
            if not (torch.is_tensor(x) and x.shape == (1, len(self.prompt))):
                return x
            return torch.nn.functional.pad(x, (0, len(tokens)), value=name == "attention_mask")

        extras = {name: longer(name, x) for name, x in self.extras.items()}
        settings = self.settings | {"max_new_tokens": left, "min_new_tokens": 0}
        return Order(self.prompt + tokens, settings, grammar, extras=extras)


def limits_for(opened: Opened, parallel: int, memory: int, context: int | None) -> Limits:
    plan = opened.engine.runner.plan if isinstance(opened.engine, Engine) else None
    if opened.mesh is not None and shared_runner(opened) is None:
        raise ValueError("this model cannot share its steps on a mesh. Serve it without torchrun.")
    own = plan.context if plan else context_of(opened.model())
    bounds = [context or own or _USUAL_CONTEXT, own, plan and plan.limit]
    if plan and opened.mesh is not None:
        bounds.append(plan.longest_drafted)
    footprint = Footprint.of(plan.form) if plan else Footprint()
    wanted = min(bound for bound in bounds if bound)
    if (longest := footprint.longest(memory, wanted)) < min(wanted, context or 2 * START_TOKENS):
        raise ValueError(
            f"the state of {wanted} tokens takes {footprint(wanted) / 1e9:.3g} GB, and there are "
            f"{memory / 1e9:.3g} GB for it. Raise --memory, or lower --context."
        )
    return Limits(parallel, memory, longest, footprint)


class LanguageModel:
    def __init__(self, opened: Opened, tokenizer: Any, limits: Limits, speculate: bool) -> None:
        self.opened, self.limits, self._speculate = opened, limits, speculate
        self.tokenizer = copy.deepcopy(tokenizer)
        """For answers. The one for prompts changes its settings as it encodes."""
        self.ends = end_tokens(opened.config, tokenizer)
        self.runner = shared_runner(opened)
        self.takes_text = self.runner is not None or opened.model().main_input_name == "input_ids"
        if self.runner is None:
            config = opened.model().config
            self.crosses: bool = config.is_encoder_decoder
            self.vocabulary: int = config.get_text_config(decoder=True).vocab_size
        else:
            one, sequence = np.ones((1, 1), np.int64), self.runner.new_sequence(1)
            [logits] = self.runner.step([Feed(sequence, 0, one, one)])
            self.crosses, self.vocabulary = False, logits.shape[1]
        self.bytes_of = functools.cache(self._bytes_of)
        self._grammars: Grammars | str
        try:
            self._grammars = Grammars(tokenizer, self.ends)
        except ValueError as error:
            self._grammars = str(error)

    def grammars(self, param: str) -> Grammars:
        if isinstance(self._grammars, str):
            cause = f"llguidance cannot read this model's tokenizer ({self._grammars})"
            raise RefusalError(f"{param} cannot be enforced: {cause}.", param)
        return self._grammars

    def _bytes_of(self, token: int) -> bytes:
        table = None if isinstance(self._grammars, str) else self._grammars.tokenizer
        known = table.decode_bytes([token]) if table and token < table.vocab_size else None
        return known or bytes(self.tokenizer.decode([token]).encode())

    def check_tokens(self, tokens: Any, param: str) -> None:
        if (last := max(tokens, default=0)) >= self.vocabulary:
            message = f"{param} has the token {last}, and the model's end at {self.vocabulary - 1}."
            raise RefusalError(message, param)

    def room(self, prompt: int, wanted: int | None, param: str, has_extras: bool = False) -> int:
        """How many new tokens an answer may have."""
        context = self.limits.context
        room = context - (START_TOKENS if self.crosses else prompt)
        if prompt > context or (room < 1 and wanted != 0):
            raise too_long(context, f"the prompt has {prompt}. Shorten it.", param)
        is_apart = has_extras or self.runner is None
        return min(room, wanted if wanted is not None else _LONGEST_APART if is_apart else room)

    def settings(self, body: Sampling, top_logprobs: int | None) -> dict[str, Any]:
        """The request's, over the model's own if it samples, over OpenAI's defaults."""
        self.check_tokens(body.logit_bias, "logit_bias")
        config, given = present(self.opened.config), present(dict(body))
        settings: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
        for source in (config if config.get("do_sample") else {}, given):
            settings |= {name: source[name] for name in _DRAW if name in source}
        settings |= {name: given[name] for name in _PENALTIES if name in given}
        settings |= {name: OWN_LOOP[name] for name in OWN_LOOP if config.get(name)}
        if body.logit_bias:
            settings["sequence_bias"] = [[[id], bias] for id, bias in body.logit_bias.items()]
        if top_logprobs is not None:
            settings |= {"logprobs": True, "top_logprobs": top_logprobs}
        if body.min_tokens:
            settings["min_new_tokens"] = body.min_tokens
        return settings | {
            "top_k": max(settings["top_k"], 0),
            "do_sample": settings["temperature"] >= _COLDEST,
            "seed": secrets.randbits(63) if body.seed is None else body.seed,
            "eos_token_id": [] if body.ignore_eos else self.ends,
            "num_return_sequences": 1,
            "speculate": self._speculate,
        }

    def job(self, order: Order, hear: Callable[[Event], None]) -> Job:
        settings, inputs = order.settings | {"tokenizer": self.tokenizer}, dict(order.extras)
        if order.grammar is not None:
            settings["logits_processor"] = [self.grammars("grammar").constraint(order.grammar)]
        if order.prompt:
            ids = torch.tensor([order.prompt])
            inputs = {"attention_mask": torch.ones_like(ids), **inputs, "input_ids": ids}
        if order.extras or self.runner is None:
            return Job(in_type_of(self.opened.model(), inputs), settings, None, hear)
        request = Request(
            inputs, Settings.of(self.opened.config, settings), device=self.opened.device
        )
        return Job(inputs, settings, request, hear, order.scores_prompt)


def choices_of(order: Order, count: int) -> list[Order]:
    """Each has its own seed. The first is the answer that it would be alone."""
    seeds = ((order.settings["seed"] + at) % 2**64 for at in range(count))
    return [dataclasses.replace(order, settings=order.settings | {"seed": x}) for x in seeds]
