"""Takes a text over from one of transformers' caches, and goes on with it on a plan.

The cache stays as it was, and the calls that it has missed are noted. Whoever then needs
what no plan gives, be it another kind of step, the cache's tensors or a further output, gets it by
a replay of those calls.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.generation.engine import Engine
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.learnt_call import Attributes, LearntCall, Text, learn
from fxlathe.generation.runner import Feed
from fxlathe.generation.sequence import Array, Sequence


@dataclasses.dataclass
class Site:
    """A module that `generate` calls."""

    path: str
    module: Any
    state: str
    """The name under which it takes and returns its cache."""
    eager: Callable[..., Any]
    give_up: Callable[[Any, str], None]
    """Hears why a cache's text has to stay with the model."""
    attributes: Callable[[], Attributes] = dict
    """Reads those that the call of `generate` had changed by its second step."""
    output: tuple[type, frozenset[str], int] = dict, frozenset(), 0
    """The class and the fields of what it returns, and the size of its vocabulary."""


def subclass(front: type, instance: object) -> Any:
    """Of an instance's class, with the methods of `front` before its own."""
    kind: Any = type(instance)
    return _subclass(front, kind)


@functools.cache
def _subclass(front: type, kind: type) -> type:
    """transformers looks a class up by its name."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (front, kind), names)


class _TakenOver:
    """Comes before a cache's own class. The cache's attributes are put aside meanwhile."""

    takeover: "Takeover"
    is_compileable = False

    def __getattr__(self, name: str) -> Any:
        self.takeover.release(f"its generate reads the cache's {name}")
        return getattr(self, name)

    def __len__(self) -> int:
        return self.takeover.layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self.takeover.sequence)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.takeover.reorder(beam_idx)


class _Output(Mapping[str, Any]):
    """What a model returns. A plan has only the logits."""

    def __init__(self, takeover: "Takeover", logits: Tensor, cache: Any) -> None:
        self._takeover, (self._kind, self._names, size) = takeover, takeover.site.output
        self.fields: Mapping[str, Any] = {
            "logits": logits.view(-1, 1, size),
            takeover.site.state: cache,
        }

    def __getitem__(self, name: str) -> Any:
        if name in self._names and name not in self.fields:
            self._takeover.release(f"its generate reads each step's {name}")
        return self.fields[name]

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self._names else getattr(self._kind, name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Takeover:
    def __init__(
        self,
        site: Site,
        cache: Any,
        beams: int,
        engine: Engine,
        call: LearntCall,
        cross: Any,
        sequence: Sequence,
    ) -> None:
        self.site, self.engine, self.call, self.sequence = site, engine, call, sequence
        self._cross, self._missed = cross, list[Callable[[Any], None]]()
        self._beams, self.layers, self.released = beams, len(cache), False
        self._cache, self._own = weakref.ref(cache), (type(cache), vars(cache))
        cache.__class__, cache.__dict__ = subclass(_TakenOver, cache), {"takeover": self}

    def release(self, reason: str | None) -> None:
        """Gives the cache back, with all that it has missed. With a `reason`, for good."""
        if self.released:
            return
        self.released, cache = True, self._cache()
        added = {name: x for name, x in vars(cache).items() if name != "takeover"}
        cache.__class__, cache.__dict__ = self._own[0], self._own[1] | added
        if reason:
            self.site.give_up(cache, reason)
        with torch.no_grad():
            for replay in self._missed:
                replay(cache)
        self._missed.clear()

    def reorder(self, rows: Tensor) -> None:
        # What is given stays in its row, and is alike only among the beams of one prompt.
        if (rows // self._beams).tolist() == [row // self._beams for row in range(len(rows))]:
            self.sequence.reorder(rows)
            self._missed.append(functools.partial(_reorder, rows.clone()))
        else:
            self.release("its generate moves rows between prompts")
            _reorder(rows, self._cache())

    def given_for(self, text: Text, mask: Array) -> list[Tensor]:
        """The plan's further inputs for a call up to the end of `mask`, if it is the plan's."""
        if not (mask.all() if text.mask is None else np.array_equal(text.mask, mask)):
            raise UntraceableError("its generate changes the mask from step to step")
        site, held = self.site, self.sequence.state.given
        call = learn(site.path, text, mask, site.attributes(), self._cross)
        call = dataclasses.replace(call, one_token=self.call.one_token)
        if call != self.call and call.with_fixed_sizes(len(mask)) != self.call:
            raise UntraceableError("its generate calls it differently from step to step")
        return held if all(map(same, call.given, held)) else call.given

    def step(self, arguments: dict[str, Any]) -> Any:
        """Raises `UntraceableError`, and changes nothing, unless this is the plan's next call."""
        sequence, mask = self.sequence, with_ones(self.sequence.mask, 1)
        text = Text.of(arguments, len(mask))
        if (given := self.given_for(text, mask)) is not sequence.state.given:
            sequence.state = dataclasses.replace(sequence.state, given=given)
        return self.answer(arguments, self.read(text.ids, mask))

    def read(self, ids: Array, mask: Array) -> Tensor:
        """The logits after these further tokens. The caller notes what the cache has missed."""
        sequence = self.sequence
        check_reach(self.engine, mask.shape[1])
        text = np.concatenate([sequence.ids, ids], 1)
        logits = self.engine.step(Feed(sequence, len(sequence), text, mask))
        assert logits is not None
        return logits

    def answer(self, arguments: dict[str, Any], logits: Tensor) -> _Output:
        output = _Output(self, logits, self._cache())
        eager, reader = self.site.eager, weakref.ref(output)

        def replay(cache: Any) -> None:
            real = eager(**arguments, cache=cache)
            if (output := reader()) is not None:
                output.fields = real

        self._missed.append(replay)
        return output


def check_reach(engine: Engine, length: int) -> None:
    if (reach := engine.runner.plan.reach) is not None and length > reach:
        raise UntraceableError(f"model.generate treats a text of over {reach} tokens differently")


def _reorder(rows: Tensor, cache: Any) -> None:
    cache.reorder_cache(rows)


def takeover_of(cache: Any) -> Takeover | None:
    return cache.takeover if isinstance(cache, _TakenOver) else None


def with_ones(mask: Array, count: int) -> Array:
    return np.concatenate([mask, np.ones((len(mask), count), np.int64)], 1)


def same(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and (a is b or (isinstance(a, int | float | str) and a == b))
    return a.dtype == b.dtype and (a.is_set_to(b) or torch.equal(a, b))
