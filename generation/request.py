"""One call of `generate` or `stream`: the text as it grows."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.inputs import prompt_of
from fxlathe.generation.outputs import Choice, output_of, with_logprobs
from fxlathe.generation.runner import Runner
from fxlathe.generation.sampling import Sampler, on_one_thread
from fxlathe.generation.sequence import Array
from fxlathe.generation.settings import CALLBACKS, Settings
from fxlathe.generation.speculation.assistant import Assistant, DraftModel, warn_unused
from fxlathe.generation.speculation.costs import costs_of
from fxlathe.generation.speculation.drafter import Drafter
from fxlathe.generation.speculation.drafting import Drafting, Sources, Tally
from fxlathe.generation.speculation.spelling import respelt
from fxlathe.generation.stopping import Ending
from fxlathe.kernels import native


def alike_on_all_ranks(settings: Settings, mesh: Any) -> Settings:
    if mesh is None:
        return settings
    from fxlathe.generation.ranks import common_seed  # Slow to import.

    if settings.max_time is not None:
        raise ValueError("max_time would stop the ranks of a mesh at different tokens. Omit it.")
    each = tuple(alike_on_all_ranks(row, mesh) for row in settings.per_prompt)
    return dataclasses.replace(settings, seed=common_seed(mesh, settings.seed), per_prompt=each)


def _calls_back(settings: Settings) -> bool:
    names = (*CALLBACKS, "prefix_allowed_tokens_fn")
    return settings.streamer is not None or any(getattr(settings, name) for name in names)


class Request:
    """It keeps its books in NumPy: with cold caches, a few torch ops cost a small model a tenth."""

    def __init__(
        self,
        inputs: Mapping[str, Any],
        settings: Settings,
        mesh: Any = None,
        ready: bool = False,
        device: torch.device | None = None,
    ) -> None:
        """Inputs are `ready` if transformers has prepared them, and repeated their rows.

        Tokens are picked where the prompt is, so it goes to the model's `device`.
        """
        each = settings.per_prompt or (settings,)
        self.copies = 1 if ready else settings.num_return_sequences
        """How many rows in turn have each prompt."""
        if self.copies > 1 and not any(row.samples for row in each):
            raise ValueError(
                f"num_return_sequences={self.copies} would repeat one greedy text. "
                "Pass do_sample=True, or num_beams."
            )
        ids, mask = (
            (inputs["input_ids"], inputs["attention_mask"])
            if ready
            else prompt_of(inputs, settings)
        )
        ids, mask = ids.to(device), mask.to(device)
        if self.copies > 1:
            ids, mask = (x.repeat_interleave(self.copies, 0) for x in (ids, mask))
        self.prompt: Tensor = ids
        self.settings, self.mesh = alike_on_all_ranks(settings, mesh), mesh
        self.extras = {n: x for n, x in inputs.items() if n not in ("input_ids", "attention_mask")}
        self.has_processors = settings.return_dict_in_generate or any(
            map(_calls_back, (settings, *each))
        )
        """Whether `advance` has to run on the caller's thread."""
        self.sampler = Sampler(self.settings, self.prompt, mask)
        self._ending = Ending(settings, mask)
        self.ids: Array = self.prompt.cpu().numpy()
        self.mask: Array = mask.cpu().numpy()
        self.left = self._ending.most
        """How many more tokens it wants."""
        self.choices: list[Choice] = []
        """Of each step, if the settings ask for more than the tokens."""
        self.draft_model: DraftModel | None = None
        self.tally = Tally()
        self._assistant: Assistant | None = None
        self._scores: tuple[Tensor, ...] | None = None
        self._pad, self._detailed = settings.pad, settings.return_dict_in_generate
        self.padded = self._ending.finished if self._ending.is_padded else set()
        """The rows that have ended, and get the pad token."""
        self._ones = np.ones((len(self.ids), 1), np.int64)

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Starts the streamer and ends it, after an error too, so that no reader waits for ever."""
        streamer = self.settings.streamer
        try:
            if streamer is not None:
                streamer.put(self.prompt.to("cpu", copy=True))
            yield
        finally:
            if streamer is not None:
                streamer.end()

    def drafter(self, runner: Runner) -> Drafter | None:
        settings, model = self.settings, self.draft_model
        if not settings.speculate:
            return None
        if model is not None:
            mask = torch.from_numpy(self.mask[:, : self.prompt.shape[1]])
            self._assistant = Assistant(model, self.sampler, settings, self.prompt, mask)
        limits = settings.prompt_lookup_num_tokens, settings.num_assistant_tokens
        lookups, questions = (math.inf if limit is None else limit for limit in limits)
        rows, length = self.ids.shape
        depth = (length // 1024).bit_length()  # Attention's part of a step grows with the text.
        owners = runner.owner, model and model.engine.runner.owner
        costs = costs_of(*owners, rows, depth, native.threads())
        words = []  # Now, since a tokenizer belongs on its caller's thread.
        if settings.tokenizer is not None and self.left > 2:
            texts = (self.ids[row, self.mask[row] > 0].tolist() for row in range(rows))
            words = [respelt(settings.tokenizer, text) for text in texts]
        sources = Sources(lookups, questions, self._assistant, words)
        return Drafting(costs, sources, self._ending.finished, self.tally)

    def cannot_draft(self, why: str) -> None:
        if self.draft_model is not None:
            warn_unused(why)

    def advance(self, logits: Tensor) -> Tensor:
        """Chooses each row's next token, and adds it to the text."""
        settings, padded = self.settings, self.padded
        raw = None
        if self._detailed:
            with on_one_thread(logits):
                raw = logits.clone()
        if self._assistant is not None:
            self._assistant.vocabulary = logits.shape[1]
        chosen, scores = self.sampler(self.ids, logits, padded)
        if padded:
            chosen = [self._pad if row in padded else token for row, token in enumerate(chosen)]
        column = np.array(chosen, np.int64)
        self.ids = np.concatenate([self.ids, column[:, None]], 1)
        self.mask = np.concatenate([self.mask, self._ones], 1)
        tokens = torch.from_numpy(column) if self.prompt.is_cpu else self.prompt.new_tensor(chosen)
        if raw is not None:
            self._record(Choice(tokens, scores, raw if settings.output_logits else None), raw)
        self._ending.note(self.ids, chosen, self._scores)
        self.left = 0 if len(self._ending.finished) == len(chosen) else self.left - 1
        if settings.streamer is not None:
            settings.streamer.put(torch.tensor(chosen))
        return tokens

    def _record(self, choice: Choice, logits: Tensor) -> None:
        if self.settings.with_logprobs:
            ended = choice.tokens.new_tensor([row in self.padded for row in range(len(logits))])
            with on_one_thread(logits):
                choice = with_logprobs(choice, logits, ended.bool(), self.settings.top_logprobs)
        if choice.scores is not None:
            self._scores = (*(self._scores or ()), choice.scores)
        self.choices.append(choice)

    def output(self, encoder_decoder: bool = False) -> Any:
        """What transformers' loop would return."""
        ids = torch.from_numpy(self.ids).to(self.prompt.device)
        if not self.settings.return_dict_in_generate:
            return ids
        return output_of(self.settings, ids, self.choices, encoder_decoder)
