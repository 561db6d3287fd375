"""What Dynamo made of one call of a module, and how to make the same of another."""

import dataclasses
import re
from typing import Any, NamedTuple

from torch import fx

from fxlathe.backends.dynamo.repeats.likeness import Likeness
from fxlathe.backends.dynamo.repeats.variables import (
    Form,
    Nest,
    Rebase,
    Source,
    Variable,
    build,
    example_of,
    identities,
    is_below,
    kinds,
    object_of,
    same,
)
from fxlathe.kernels.torch_private import fast_detach, tracer_state

_OWN_META = ("creation_timestamp", "nn_module_stack")


class ModuleCall(NamedTuple):
    translator: Any
    module: Variable
    likeness: Likeness
    arguments: tuple[list[Variable], dict[str, Variable]]


class Hole(NamedTuple):
    """A call that takes a number in which the modules differ, as `cache.update(k, v, index)` does.

    Dynamo traces it anew for each module, and it may read and change anything.
    """

    function: Variable
    arguments: Nest
    result: Nest
    """Its tensors start with those of `arguments`."""
    forms: list[Form]
    """Of those tensors."""

    def made(self) -> list[fx.Node]:
        return [x.proxy.node for x in self.result.tensors[len(self.arguments.tensors) :]]


class Diverged(Exception):
    """A hole went another way than in the template, with half of a copy already in the graph."""


@dataclasses.dataclass
class Template:
    call: ModuleCall
    free: set[str]
    """The names of the module's numbers that only holes read."""
    state: Any = dataclasses.field(default_factory=tracer_state)
    depth: int = 0
    """Of the stack of modules around the call."""
    steps: list[fx.Node | Hole] = dataclasses.field(default_factory=list)
    arguments: Nest = dataclasses.field(init=False)
    result: Nest = dataclasses.field(init=False)
    weights: list[tuple[Source, int, fx.Node]] = dataclasses.field(default_factory=list)
    """Each of the module's tensors that it read: its source, position and placeholder."""
    forms: dict[fx.Node, Form] = dataclasses.field(default_factory=dict)
    """Of the nodes that it read and did not make."""
    examples: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    """The value of each node that it made and handed on, as it was then."""
    guards: list[Any] = dataclasses.field(default_factory=list)
    ordered: list[Source] = dataclasses.field(default_factory=list)
    """The dicts whose order of keys is guarded."""
    shared: set[int] = dataclasses.field(default_factory=set)
    """The `id`s of the objects that it reached by another path than through its module."""
    shared_nodes: set[fx.Node] = dataclasses.field(default_factory=set)
    """The tensors that it could reach other than as arguments."""
    read: dict[int, Variable] = dataclasses.field(default_factory=dict)
    """By `id`, each variable that it saw outside of holes. A change to one spoils it."""
    attributes: dict[tuple[Variable, str], Variable] = dataclasses.field(default_factory=dict)
    """Unless it is to an attribute, and is undone. These are the values that they must have."""
    restored: set[int] = dataclasses.field(default_factory=set)
    """The variables with an attribute that it set and put back, which a copy does not."""
    spoilt: bool = False

    def before_change(self, variable: Variable, attribute: str | None) -> None:
        if attribute is None:
            self.spoilt = True
        else:
            self.attributes.setdefault((variable, attribute), self._pending(variable, attribute))

    def holds(self) -> bool:
        """Whether the trace is in the state from which the call started."""
        intact = (same(value, self._pending(*key)) for key, value in self.attributes.items())
        return not self.spoilt and self.state() and all(intact)

    def _pending(self, variable: Variable, attribute: str) -> Variable:
        side_effects = self.call.translator.output.side_effects
        return side_effects.store_attr_mutations.get(variable, {}).get(attribute)

    def fits(self, call: ModuleCall, arguments: Nest) -> bool:
        """For a module with the same key."""
        ours, theirs = self.call.likeness, call.likeness
        if arguments.shape != self.arguments.shape or not self.holds():
            return False
        attributes = call.translator.output.side_effects.store_attr_mutations
        for old, new in zip(self.arguments.tensors, arguments.tensors, strict=True):
            pair = {old.proxy.node, new.proxy.node}
            if len(pair) > 1 and (pair & self.shared_nodes or new.source or new in attributes):
                return False
        nodes = self.inputs(arguments)
        return (
            type(call.module.source) is type(self.call.module.source)
            and ours.differences(theirs) <= self.free
            and all(ours.positions.get(x) == theirs.positions.get(x) for x in self.shared)
            and identities(self.forms) == identities(nodes.get(n, n) for n in self.forms)
            and all(f.matches(Form.of(example_of(nodes.get(n, n)))) for n, f in self.forms.items())
        )

    def inputs(self, arguments: Nest) -> dict[fx.Node, fx.Node]:
        pairs = zip(self.arguments.tensors, arguments.tensors, strict=True)
        return {old.proxy.node: new.proxy.node for old, new in pairs}


class Copy:
    """Adds a template's nodes and guards to the trace, for a call that it fits."""

    def __init__(self, template: Template, call: ModuleCall, arguments: Nest) -> None:
        self.template, self._call, self._translator = template, call, call.translator
        self._output = call.translator.output
        self._rebase = Rebase(template.call.module.source, call.module.source)
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._variables: dict[fx.Node, Variable] = {}
        self._examples: dict[int, Any] = {}  # Dynamo answers `x is y` by their fake values.
        self._stacks: dict[tuple[str, ...], dict[str, Any]] = {}
        self._containers = [*arguments.containers]
        for old, new in zip(template.arguments.tensors, arguments.tensors, strict=True):
            self._note(old.proxy.node, new)

    def relies_on(self, variable: Variable) -> bool:
        """Whether it stands in for one that the template read, so that no hole may change it."""
        held = (*self._containers, *self._variables.values())
        is_own = id(object_of(variable)) in self._call.likeness.positions
        return is_own or any(variable is each for each in held)

    def takes_weights(self) -> bool:
        """Has Dynamo make inputs of the module's tensors, and says whether it made them alike."""
        for source, position, node in self.template.weights:
            builder = kinds.builder.VariableBuilder(self._output.root_tx, self._rebase(source))
            new = builder(self._call.likeness.objects[position]).realize()
            if not self.template.forms[node].matches(Form.of(example_of(new.proxy.node))):
                return False
            self._note(node, new)
        return True

    def run(self) -> Variable:
        """The result of the call."""
        template, rebase = self.template, self._rebase
        for guard in template.guards:
            copy = rebase(guard.originating_source).make_guard(guard.create_fn)
            copy.user_stack = guard.user_stack
            self._output.guards.add(copy, collect_debug_stack=False)
        self._output.guard_on_key_order.update(map(rebase, template.ordered))
        for step in template.steps:
            if isinstance(step, Hole):
                self._fill(step)
            else:
                self._copy(step)
        return self._build(template.result)

    def _note(self, old: fx.Node, new: Variable) -> None:
        self._nodes[old], self._variables[old] = new.proxy.node, new
        self._examples[id(example_of(old))] = example_of(new.proxy.node)

    def _copy(self, old: fx.Node) -> None:
        new = self._nodes[old] = self._output.create_node(old.op, old.target, (), {})
        # Quicker than giving them to `create_node`, which checks every leaf.
        new.args, new.kwargs = fx.map_arg((old.args, old.kwargs), lambda n: self._nodes.get(n, n))
        new.meta.update((key, x) for key, x in old.meta.items() if key not in _OWN_META)
        new.meta["nn_module_stack"] = self._stack(old.meta.get("nn_module_stack", {}))

    def _stack(self, old: dict[str, Any]) -> dict[str, Any]:
        """Dynamo keys it by each module's `id`, and then the number of the call."""
        if (keys := tuple(old)) not in self._stacks:
            stack = self._stacks[keys] = dict(self._translator.nn_module_stack)
            ours, theirs = self.template.call, self._call
            names = [_stack_name(call.module.source) for call in (ours, theirs)]
            for key in keys[self.template.depth :]:
                identity, at, count = key.partition("@")
                if (position := ours.likeness.positions.get(int(identity))) is not None:
                    identity = str(id(theirs.likeness.objects[position]))
                stack[identity + at + count] = old[key][0].replace(*names, 1), old[key][1]
        return self._stacks[keys]

    def _fill(self, hole: Hole) -> None:
        arguments = self._build(hole.arguments)
        given = Nest(arguments)
        self._containers += given.containers
        self._translator.call_function(hole.function, *arguments)
        result = Nest(self._translator.pop(), given.tensors)
        self._containers += result.containers
        ours, theirs = (identities(x.proxy.node for x in n.tensors) for n in (hole.result, result))
        if result.shape != hole.result.shape or ours != theirs or not self.template.holds():
            raise Diverged
        for old, new, form in zip(hole.result.tensors, result.tensors, hole.forms, strict=True):
            if not form.matches(Form.of(example_of(new.proxy.node)), guard=True):
                raise Diverged
            self._note(old.proxy.node, new)

    def _build(self, nest: Nest) -> Any:
        return build(nest.shape, lambda at: self._tensor(nest.tensors[at]), self._leaf)

    def _leaf(self, old: Variable) -> Variable:
        if not is_below(old.source, self.template.call.module.source):
            return old
        source = self._rebase(old.source)
        return kinds.LazyVariableTracker.create(self._output.resolve_source_value(source), source)

    def _tensor(self, old: Variable) -> Variable:
        node = old.proxy.node
        if node not in self._nodes:
            return old
        if node not in self._variables:
            example = self._examples.get(id(example_of(node)))
            if example is None:
                example = fast_detach(self._output.fake_mode, self.template.examples[node])
            proxy = fx.Proxy(self._nodes[node], self._output.current_tracer)
            wrap = kinds.builder.handle_traced_output
            self._note(node, wrap(example, self._translator, proxy, {}, None, type(old)))
        return self._variables[node]


def _stack_name(source: Source) -> str:
    """A module's name as Dynamo spells it in a node's stack of modules."""
    return re.sub(r"\._modules\['([^']+)'\]", r".\1", source.name)
