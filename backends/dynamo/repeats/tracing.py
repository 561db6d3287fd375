"""Follows Dynamo's trace of one frame, and decides which calls to record and which to copy."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch.fx.experimental.symbolic_shapes import DimDynamic

from fxlathe.backends.dynamo.repeats.likeness import Likeness
from fxlathe.backends.dynamo.repeats.recording import Recording
from fxlathe.backends.dynamo.repeats.template import Copy, Diverged, ModuleCall, Template
from fxlathe.backends.dynamo.repeats.variables import Nest, Variable, is_module, kinds
from fxlathe.kernels.torch_private import dynamo, in_forward_mode, in_func_transform

Method = Callable[..., Any]


@dataclasses.dataclass
class _Attempts:
    """What outlives an attempt. After a graph break Dynamo starts again, and has to do the same."""

    copied: list[bool] = dataclasses.field(default_factory=list)
    """For each call of a module."""
    refused: set[type] = dataclasses.field(default_factory=set)


class Repeats:
    """Each public method stands around the one of Dynamo's that it gets first."""

    def __init__(self, translator: Any) -> None:
        self._output, self._log = translator.output, translator.speculation_log
        self._attempts: _Attempts = vars(self._log).setdefault("fxlathe_attempts", _Attempts())
        self._calls = 0
        self._first: dict[Hashable, Likeness] = {}
        self._templates: dict[Hashable, list[Template]] = collections.defaultdict(list)
        self._recordings: list[Recording] = []
        self._copying: list[Copy] = []
        self._changed: dict[int, Variable] = {}
        self._namespaces: dict[int, Variable] = {}

    def _watching(self) -> list[Recording]:
        return [each for each in self._recordings if not (each.in_hole or each.template.spoilt)]

    def step(self, step: Method, translator: Any) -> Any:
        if not self._recordings or translator.instruction_pointer is None:
            return step(translator)
        expected = [(each, each.before_step(translator)) for each in self._watching()]
        try:
            return step(translator)
        finally:
            stack = translator.stack
            for each, free in expected:
                each.require(all(at < len(stack) and stack[at] is x for at, x in free))

    def input(self, build: Method, builder: Any, value: Any) -> Variable:
        for each in self._watching():
            each.on_input(builder.source, value)
        return build(builder, value)

    def create_symbol(self, create: Method, *args: Any, **kwargs: Any) -> Any:
        """Equal sizes in holes share a symbol, so that Dynamo works out each of their ops once."""
        if len(args) == 5 and (self._copying or any(each.in_hole for each in self._recordings)):
            *given, kind, constraint = args
            if kind is DimDynamic.DYNAMIC and (constraint is None or constraint.warn_only):
                args = (*given, DimDynamic.DUCK, None)
        return create(*args, **kwargs)

    def mutation(self, mutation: Method, owner: Any, variable: Variable) -> None:
        self._before_change(variable.realize(), None)
        mutation(owner, variable)

    def store_attr(
        self, store: Method, owner: Any, variable: Variable, name: str, *args: Any, **kwargs: Any
    ) -> None:
        self._before_change(variable.realize(), name)
        self._before_use(variable)
        store(owner, variable, name, *args, **kwargs)

    def load_attr(
        self, load: Method, owner: Any, variable: Variable, *args: Any, **kwargs: Any
    ) -> Variable:
        self._before_use(variable)
        return load(owner, variable, *args, **kwargs)

    def _before_use(self, variable: Variable) -> None:
        for copy in self._copying:
            copy.template.spoilt |= id(variable.realize()) in copy.template.restored

    def _before_change(self, variable: Variable, attribute: str | None) -> None:
        self._changed[id(variable)] = variable
        if is_namespace := _is_namespace(variable):
            self._namespaces[id(variable)] = variable
        for each in self._recordings:
            each.require(not is_namespace)
            each.before_change(variable, attribute)
        for copy in self._copying:
            copy.template.spoilt |= copy.relies_on(variable)
        for template in itertools.chain(*self._templates.values()):
            if is_namespace or id(variable) in template.read:
                template.before_change(variable, None if is_namespace else attribute)

    def call_function(
        self, call_function: Method, translator: Any, function: Variable, *arguments: Any
    ) -> None:
        given = [*arguments[0], *arguments[1].values()]
        trace = functools.partial(call_function, translator, function, *arguments)
        with contextlib.ExitStack() as holes:
            for each in self._watching():
                if each.takes_free_number(given):
                    holes.enter_context(each.hole(translator, function, arguments))
            module = function.realize()
            if is_module(module) and module.source and self._is_plain(translator):
                self._call(ModuleCall(translator, module, Likeness(module.value), arguments), trace)
            else:
                trace()

    def _is_plain(self, translator: Any) -> bool:
        """Not within a higher-order op, or under a mode that sees each op."""
        is_outermost = translator.output is self._output and self._output.is_root_tracer()
        has_modes = translator.symbolic_torch_function_state.mode_stack
        return is_outermost and not (has_modes or in_func_transform() or in_forward_mode())

    def _call(self, call: ModuleCall, trace: Method) -> None:
        number, copied = self._calls, self._attempts.copied
        self._calls += 1
        variables = map(self._output.side_effects.id_to_variable.get, call.likeness.positions)
        refused = type(call.module.value) in self._attempts.refused
        refused |= any(id(variable) in self._changed for variable in variables)
        copy = None if refused or copied[number : number + 1] == [False] else self._find(call)
        if number == len(copied):
            copied.append(copy is not None)
        if copy is not None:
            self._copy(call, copy)
        elif copied[number]:
            self._start_again(call)
        elif refused or call.likeness.key not in self._first:
            self._first.setdefault(call.likeness.key, call.likeness)
            trace()
        else:
            self._record(call, self._first[call.likeness.key].differences(call.likeness), trace)

    def _find(self, call: ModuleCall) -> Copy | None:
        if not all(each.is_own(call.module.source) for each in self._watching()):
            return None  # A recording has to see all that it reads of any other module.
        arguments = Nest(call.arguments)
        for template in self._templates.get(call.likeness.key, ()):
            if template.fits(call, arguments):
                copy = Copy(template, call, arguments)
                if copy.takes_weights():
                    for each in self._watching():
                        each.on_copy(template, call)
                    return copy
        return None

    def _copy(self, call: ModuleCall, copy: Copy) -> None:
        errors = dynamo().exc
        self._copying.append(copy)
        try:
            call.translator.push(copy.run())
        except errors.RestartAnalysis:
            raise
        except (Diverged, errors.TorchDynamoException):  # Also a hole that breaks or raises.
            self._start_again(call)
        self._copying.pop()

    def _start_again(self, call: ModuleCall) -> None:
        self._attempts.refused.add(type(call.module.value))
        self._attempts.copied.clear()
        self._log.clear()
        raise dynamo().exc.RestartAnalysis(restart_reason="a layer was not like those before it")

    def _record(self, call: ModuleCall, free: set[str], trace: Method) -> None:
        recording = Recording(call, free, self._changed.values())
        self._recordings.append(recording)
        try:
            trace()
        finally:
            self._recordings.pop()
        recording.finish(call.translator.stack[-1], self._namespaces.values())
        if not recording.template.spoilt:
            self._templates[call.likeness.key].insert(0, recording.template)


def _is_namespace(variable: Variable) -> bool:
    """Whether code reads from it with no variable for it on its stack."""
    if type(variable) is kinds.ConstDictVariable:
        return type(variable.source) is dynamo().source.GlobalSource
    spaces = kinds.NewGlobalVariable, kinds.PythonModuleVariable, kinds.UserDefinedClassVariable
    return isinstance(variable, spaces)
