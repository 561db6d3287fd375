"""Answers the calls that a model's own `generate` makes: by the model itself, or else by a plan.

A text's first call reads the prompt into transformers' cache, whatever the model does with pictures
or sound. The second shows what a step is. From it on, a plan for that step takes the text over.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, GenerationConfig
from transformers.cache_utils import DynamicLayer

from fxlathe.backends.dynamo.entry import compiled_options
from fxlathe.generation.boxed import Boxed, name_of_state, unboxing
from fxlathe.generation.doubles import doubles
from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import CacheOverflowError, UntraceableError
from fxlathe.generation.learnt_call import Attributes, LearntCall, Text, cross_attention_of, learn
from fxlathe.generation.planning import engine_for, kv_dtype_of
from fxlathe.generation.probe import check_hooks
from fxlathe.generation.prompts import Prompt
from fxlathe.generation.sequence import KVCache, Sequence
from fxlathe.generation.stand_ins import OTHER_STATE, layers_of
from fxlathe.generation.takeover import Site, Takeover, check_reach, takeover_of
from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import COMPILED_CALL, buffers_of, parameters_of, version_of

# A model reads a prompt about this many times as fast as a plan does token by token.
_PROMPT_SPEED = 8


class _Reading(NamedTuple):
    """How the model has started on a cache."""

    empty: Any
    prompt: Prompt | None


@dataclasses.dataclass(frozen=True, eq=False)
class _Origin:
    """Owns a sequence whose prompt a model has read. No runner alone can go on from that."""

    prompt: Prompt
    call: LearntCall
    output: tuple[type, frozenset[str], int]
    owner: Any


class Host:
    """For one call of `twin.generate`."""

    def __init__(
        self, model: nn.Module, cache: KVCache | None, kv_dtype: Any, note: Callable[[Any], None]
    ) -> None:
        """`note` hears of each plan that takes a text over, and of the first that cannot."""
        self.model, self._root = model, torch_private.original_module(model)
        self.beams, self._note, self._warned = 1, note, False
        self.prefills = False
        """Whether the calls are known to be for a prompt, which may come in several."""
        self._cache, self._kv_dtype = cache, kv_dtype_of(self._root, kv_dtype)
        self._readings = weakref.WeakKeyDictionary[Any, _Reading | None]()
        self._engines, self._empties = (
            list[tuple[LearntCall, tuple[Engine, LearntCall]]](),
            dict[str, Any](),
        )
        self._last: tuple[Takeover, Prompt] | None = None
        self._inside, self._uncached, self._held = False, 0, None
        if cache is not None:
            self._held, cache._sequence = cache._sequence, None
        self._modules, self._calls, self.lock = doubles(model, cache)
        self.twin: Any = self._modules[""]
        self.generating = [self._modules[path] for path in self._calls]

    def __enter__(self) -> "Host":
        for path, call in self._calls.items():
            module, eager = self._modules[path], functools.partial(self._eager, call)
            site = Site(path, module, name_of_state(module), eager, self._give_up)
            vars(module)[COMPILED_CALL] = functools.partial(self._call, site)
        self._before = {path: dict(vars(module)) for path, module in self._modules.items()}
        self._buffers, self._weights = self._versions(buffers_of), self._versions(parameters_of)
        return self

    def __exit__(self, *_: Any) -> None:
        self._share_flags()
        if self._cache is not None and self._last is not None and not self._last[0].released:
            takeover, prompt = self._last
            call, owner = takeover.call, takeover.engine.runner.owner
            takeover.sequence.owner = _Origin(prompt, call, takeover.site.output, owner)
            self._cache._sequence = takeover.sequence
        for module in self._modules.values():  # Cycles would keep all until a collection.
            vars(module).pop(COMPILED_CALL, None)
        self._last = self._held = None

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self._note(reason)

    @contextlib.contextmanager
    def falling_back(self, cache: Any) -> Iterator[None]:
        """If the plan cannot go on, the cache is the model's again, and the block just ends."""
        try:
            yield
        except CacheOverflowError:
            self._kv_dtype, self._engines = torch.float32, []
            if takeover := takeover_of(cache):
                takeover.release(None)
        except UntraceableError as error:
            if takeover := takeover_of(cache):
                takeover.release(None)
            self._give_up(cache, str(error))

    def _give_up(self, cache: Any, reason: str) -> None:
        self._readings[cache] = None
        self._warn(reason)

    def _eager(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inside, self._inside = self._inside, True
        try:
            return unboxing(call, *args, **kwargs)
        finally:
            self._inside = inside

    def _call(self, site: Site, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return site.eager(*args, **kwargs)
        if (state := site.state) != "cache" and kwargs.get("use_cache") is not False:
            if isinstance(kwargs.get(state), Boxed):
                kwargs["cache"] = kwargs.pop(state)
            elif kwargs.get(state) is None:
                kwargs = {name: x for name, x in kwargs.items() if name != state} | {
                    "cache": Boxed()
                }
        cache = kwargs.get("cache")
        if isinstance(cache, Cache):
            arguments = {name: value for name, value in kwargs.items() if name != "cache"}
            with self.falling_back(cache):
                if args:
                    raise UntraceableError("its generate does not name its arguments")
                if (output := self._on_plan(site, cache, arguments)) is not None:
                    return output
        output = site.eager(*args, **kwargs)
        if not site.output[1]:
            self._share_flags()
        fields = output if isinstance(output, Mapping) else {}
        size = logits.shape[-1] if isinstance(logits := fields.get("logits"), Tensor) else 0
        site.output = type(output), frozenset(fields), size
        if isinstance(made := fields.get("cache", cache), Cache):
            self._uncached = 0
            self._readings.setdefault(made, _Reading(self._empties.get(site.path), None))
        elif (uncached := self._uncached + 1) == 1:
            self._uncached = uncached  # One such call may be no step, but a look at the input.
        else:
            self._warn("use_cache is off" if kwargs.get("use_cache") is False else OTHER_STATE)
        return output

    def _on_plan(self, site: Site, cache: Any, arguments: dict[str, Any]) -> Any:
        """None if the model has to answer."""
        if (takeover := takeover_of(cache)) is None:
            if cache not in self._readings:
                return self._first(site, cache, arguments)
            if (reading := self._readings[cache]) is None or self.prefills:
                return None
            takeover = self._take_over(site, cache, arguments, reading)
        return takeover.step(arguments)

    def _first(self, site: Site, cache: Any, arguments: dict[str, Any]) -> Any:
        if getattr(cache, "_is_user_defined", False):
            raise UntraceableError("it was given a cache of transformers to fill")
        own = _own_part(cache)
        empty = self._empties[site.path] = None if own.get_seq_length() else copy.deepcopy(own)
        prompt = None
        if self._cache is not None and own is cache and self.beams == 1:
            with contextlib.suppress(UntraceableError):
                prompt = Prompt.of(Text.of(arguments), self._changes(), site.module.config)
        self._readings[cache], held, self._held = _Reading(empty, prompt), self._held, None
        if held is None or prompt is None or empty is None or not isinstance(held.owner, _Origin):
            return None
        return self._resume(site, cache, arguments, prompt, held)

    def _resume(
        self, site: Site, cache: Any, arguments: dict[str, Any], prompt: Prompt, held: Sequence
    ) -> Any:
        """Reads on the plan what the prompt adds to an earlier turn, if that is only text."""
        origin, length = held.owner, prompt.ids.shape[1]
        if origin.call.path != site.path or not (
            shared := held.shared_with(prompt.ids, prompt.mask)
        ):
            return None
        _, each_token, offsets, _, cross = origin.call.parts(held.state.given)
        if not prompt.goes_on_from(origin.prompt, shared, each_token | offsets):
            return None
        check_hooks(self.twin)
        # The turn before may have been another model's.
        call = dataclasses.replace(origin.call, empty=self._empties[site.path])
        engine = engine_for(self.model, self._kv_dtype, call)
        plan, sequence = engine.runner.plan, held.cut_back(shared)
        if (
            engine.runner.owner != origin.owner
            or plan.is_whole(max(length, len(held)))
            or len(sequence) < max(held.floor, 1)
        ):
            return None
        new = prompt.mask[:, len(sequence) :]
        if not new.all() or (plan.one_token and new.shape[1] * _PROMPT_SPEED > length):
            return None
        site.output = origin.output
        takeover = self._start(site, cache, engine, call, cross, sequence)
        while (start := len(sequence)) < length:
            stop = start + plan.chunk(len(new))
            logits = takeover.read(prompt.ids[:, start:stop], prompt.mask[:, :stop])
        sequence.snapshot()
        return takeover.answer(arguments, logits)

    def _take_over(self, site: Site, cache: Any, arguments: Any, reading: _Reading) -> Takeover:
        own = _own_part(cache)
        keys = (getattr(layer, "keys", None) for layer in own.layers)
        text = Text.of(arguments, next((len(x) for x in keys if x is not None), None))
        rows = len(text.ids)
        if compiled_options(self.model).mesh is not None:
            raise UntraceableError("on a mesh a plan has to read the prompt too")
        empty = _empty_like(own) if reading.empty is None else reading.empty
        if type(own) is not type(empty):
            raise UntraceableError(OTHER_STATE)
        if text.ids.shape[1] != 1:
            raise UntraceableError("its generate feeds it other than one token a step")
        check_hooks(self.twin)
        mask = text.mask
        if mask is None:
            mask = np.ones((rows, int(own.get_seq_length()) + 1), np.int64)
        prompt, read = reading.prompt, mask.shape[1] - 1
        if prompt is None or text.folded or prompt.ids.shape != (rows, read):
            self._readings[cache], prompt = reading._replace(prompt=None), None
        cross = cross_attention_of(cache, read, self._kv_dtype)
        call = learn(site.path, text, mask, self._changes(), cross)
        one_token = None if prompt else "no later turn will need more"
        call = dataclasses.replace(call, empty=empty, one_token=one_token)
        engine, planned = self._engine(call, rows)
        plan = engine.runner.plan
        check_reach(engine, mask.shape[1])
        slots = (
            x for at, x in enumerate(layers_of(own)[0]) if own is not cache or at not in cross[0]
        )
        if [*filter(None, slots)] != [*filter(None, plan.slots)]:
            raise UntraceableError("its cache holds more for this prompt than for text")
        if not (plan.whole or plan.steady) and self._buffers != self._versions(buffers_of):
            raise UntraceableError("its prompt leaves state in its buffers")
        ids = np.zeros((rows, read), np.int64) if prompt is None else prompt.ids
        sequence = engine.runner.adopt(own, ids, mask[:, :-1], self.twin, call.given)
        sequence.floor = (prompt and prompt.floor) or read
        return self._start(site, cache, engine, planned, cross, sequence)

    def _start(self, site: Site, cache: Any, *rest: Any) -> Takeover:
        homes = {key: vars(self._modules[key[0]]) for key in self._changes()}
        site.attributes = lambda: {key: home.get(key[1]) for key, home in homes.items()}
        takeover = Takeover(site, cache, self.beams, *rest)
        self._note(takeover.engine.runner.plan)
        if (reading := self._readings[cache]) and reading.prompt:
            self._last = takeover, reading.prompt
        return takeover

    def _engine(self, call: LearntCall, rows: int) -> tuple[Engine, LearntCall]:
        """With the form of the call that it serves."""
        for known, found in self._engines:
            if known == call and (rows == 1 or not found[1].one_row):
                return found
        try:
            found = engine_for(self.model, self._kv_dtype, call), call
        except UntraceableError as error:
            if (fixed := call.with_fixed_sizes(rows)) == call or "export" not in str(error):
                raise
            found = engine_for(self.model, self._kv_dtype, fixed), fixed
        self._engines.append((call, found))
        return found

    def _changes(self) -> Attributes:
        """The state that this call has left on modules. Wrappers move methods and settings too."""
        return {
            (path, name): value
            for path, module in self._modules.items()
            for before in (self._before[path],)
            for name, value in vars(module).items()
            if value is not before.get(name)
            and not (callable(value) or isinstance(value, GenerationConfig))
        }

    def _versions(self, table: Callable[[nn.Module], dict[str, Any]]) -> list[tuple[int, int]]:
        tensors = (x for module in self._modules.values() for x in table(module).values())
        return [(id(x), version_of(x)) for x in tensors if x is not None]

    def _share_flags(self) -> None:
        """A model that rescales its weights, which the twin shares, notes that it has done so."""
        now, sample = self._versions(parameters_of), next(self.twin.parameters(), None)
        if now != self._weights or (sample is not None and sample.is_inference()):
            for (path, name), value in self._changes().items():
                # A private one may tell of hooks, which stay on the twin.
                if isinstance(value, bool) and not name.startswith("_"):
                    vars(self._root.get_submodule(path))[name] = self._before[path][name] = value
        self._weights = now


def _empty_like(cache: Any) -> Any:
    """For a cache that the model has made, if it can have no settings."""
    takes = inspect.signature(type(cache)).parameters.values()
    is_plain = all(type(layer) is DynamicLayer for layer in cache.layers)
    return type(cache)() if is_plain and all(x.default is not x.empty for x in takes) else None


def _own_part(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
