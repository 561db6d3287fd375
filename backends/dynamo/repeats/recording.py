"""Watches Dynamo trace one call of a module, and makes a template of it if that is sound.

It is if the call left all that was there before as it was, except in holes, and if all that it
read is the module's own, an argument, or the same for the next module.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import fx

from fxlathe.backends.dynamo.repeats.template import Hole, ModuleCall, Template
from fxlathe.backends.dynamo.repeats.variables import (
    Form,
    Nest,
    Source,
    Variable,
    example_of,
    is_below,
    is_iterator,
    is_tensor,
    kinds,
    object_of,
    reachable,
)
from fxlathe.kernels.torch_private import TENSOR_ORIGINS, fast_detach
from fxlathe.passes.effects import name_of

# The guards that hold for any object with the same description. Others may ask which object it is.
_STRUCTURAL = {"TYPE_MATCH", "HASATTR", "SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_STRUCTURAL |= {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH"}
_STRUCTURAL |= {"NOT_PRESENT_IN_GENERIC_DICT"}
# The instructions that do not look at the top of the stack, or else take it off.
_BLIND = ("LOAD_", "PUSH_NULL", "KW_NAMES", "PRECALL", "CALL", "IS_OP")


class Recording:
    def __init__(self, call: ModuleCall, free: set[str], changed: Collection[Variable]) -> None:
        """`changed` are the variables that the trace has changed so far."""
        self.template = Template(call, free, depth=len(call.translator.nn_module_stack))
        self.in_hole = False
        self._call, self._output = call, call.translator.output
        self._root = call.module.source
        self._older = reachable([call.arguments, *changed], self._output.side_effects)
        self._last = self._last_node()
        self._effects = self._count_effects()
        self._free: dict[int, Source] = {}  # By the `id` of a variable for one of those numbers.
        self._changed_in_holes: set[int] = set()

    def require(self, condition: object) -> None:
        self.template.spoilt |= not condition

    # What Dynamo does meanwhile.

    def before_step(self, translator: Any) -> list[tuple[int, Variable]]:
        """Looks at an instruction, and lists the free numbers that it has to leave on the stack."""
        stack, instruction = (
            translator.stack,
            translator.instructions[translator.instruction_pointer],
        )
        for variable in stack:
            self._read(variable)
        name, operand = instruction.opname, instruction.argval
        # Tensors of one `Form` may differ in these.
        self.require(not (type(operand) is str and operand in TENSOR_ORIGINS))
        if name == "LOAD_DEREF":
            self._read(translator.symbolic_locals[operand])
        if name == "IS_OP" and any(_is_none(x) for x in stack[-2:]):
            return []
        free = [(at, x) for at, x in enumerate(stack) if id(x) in self._free]
        if free and free[-1][0] == len(stack) - 1:
            self.require(name.startswith(_BLIND))
        return [] if name in ("CALL", "CALL_KW") else free

    def _read(self, variable: Variable) -> None:
        if id(variable) not in self.template.read:
            self.template.read[id(variable)] = variable
            source = variable.source
            if getattr(source, "member", None) in self.template.free and self.is_own(source):
                self._free[id(variable)] = source

    def takes_free_number(self, variables: Collection[Variable]) -> bool:
        for variable in variables:  # A copy's hole has them from no stack.
            self._read(variable)
        return any(id(variable) in self._free for variable in variables)

    def before_change(self, variable: Variable, attribute: str | None) -> None:
        if self.in_hole:
            self._changed_in_holes.add(id(variable))
        elif is_tensor(variable):  # A hole may have kept it.
            self.template.spoilt = True
        elif not self._is_local(variable):
            self.require(not self.is_own(variable.source))
            self.require(id(object_of(variable)) not in self._call.likeness.positions)
            self.template.before_change(variable, attribute)
            self.template.restored.add(id(variable))
            self._read(variable)

    def on_input(self, source: Source, value: Any) -> None:
        if not self.is_own(source):
            self.template.shared.add(id(value))

    def on_copy(self, inner: Template, call: ModuleCall) -> None:
        """Some of the call is a copy, which read what its template did."""
        self.require(self.template.free & dict(call.likeness.numbers).keys() <= inner.free)
        self.template.restored |= inner.restored
        for variable in inner.read.values():
            if not is_below(variable.source, inner.call.module.source) and not is_tensor(variable):
                self._read(variable)
        self.template.shared |= inner.shared
        self.template.shared_nodes |= inner.shared_nodes

    @contextlib.contextmanager
    def hole(self, translator: Any, function: Variable, arguments: Any) -> Iterator[None]:
        self._take_nodes()
        given = Nest(arguments)
        self._hand_on(given)
        function = function.realize()
        is_method = type(function) is kinds.UserMethodVariable
        self.require(self._is_common(function.obj.realize() if is_method else function))
        self.require(all(id(x) in self._free or self._is_common(x) for x in given.leaves))
        self.require(self.template.state())
        self.in_hole = True
        try:
            yield
        except BaseException:
            self.template.spoilt = True
            raise
        finally:
            self.in_hole = False
        result = Nest(translator.stack[-1], given.tensors)
        self.require(all(type(x) is kinds.ConstantVariable for x in result.leaves))
        self.require(all(map(self._is_local, result.containers)))
        # The hole may have kept these, so a later change to one would show outside of the call.
        self._older |= {id(x): x for x in (*given.containers, *result.containers)}
        forms = [Form.of(example_of(x.proxy.node)) for x in result.tensors]
        self.template.steps.append(hole := Hole(function, given, result, forms))
        self.require(set(self._new_nodes()).issuperset(hole.made()))

    # The template.

    def finish(self, result: Variable, namespaces: Collection[Variable]) -> None:
        """`namespaces` are the changed variables that any code can reach, such as globals."""
        template = self.template
        self._take_nodes()
        template.arguments, template.result = Nest(self._call.arguments), Nest(result)
        self._hand_on(template.result)
        self.require(all(map(self._is_common, template.result.leaves)))
        self.require(template.holds() and self._count_effects() == self._effects)
        if not template.spoilt:
            self._take_reads(namespaces)
            self._take_inputs()
        if not template.spoilt:
            self._take_guards()

    def _take_reads(self, namespaces: Collection[Variable]) -> None:
        template, side_effects = self.template, self._output.side_effects
        seen = list(template.read.values())
        template.read = reachable(seen)
        self.require(self._changed_in_holes.isdisjoint(template.read))
        # What the call could also have reached from outside must be the same for the next.
        given = reachable(template.arguments.tensors)
        nests = {id(x) for x in reachable([self._call.arguments]).values() if x.source is None}
        nests -= reachable(template.arguments.leaves).keys()
        outside = (x for x in seen if not self._is_local(x) and not self.is_own(x.source))
        roots = [x for x in outside if id(x) not in given and id(x) not in nests]
        for variable in reachable([*roots, *namespaces], side_effects).values():
            if is_tensor(variable):
                template.shared_nodes.add(variable.proxy.node)
            self._share(variable)
        for variable in template.read.values():
            self.require(not vars(variable).get("is_constant"))  # `assume_constant_result`
            # Dynamo advances most iterators without noting a change.
            self.require(self._is_local(variable) or not is_iterator(variable))
            if not self.is_own(variable.source):
                self.require(not (variable.source and is_below(self._root, variable.source)))
                self._share(variable)
            elif id(object_of(variable)) not in self._call.likeness.positions:
                self._share(variable)  # It lies in something that all the modules hold.
        for variable in template.arguments.tensors:
            if variable.source or variable in side_effects.store_attr_mutations:
                template.shared_nodes.add(variable.proxy.node)
                self._share(variable)

    def _share(self, variable: Variable) -> None:
        self.template.shared.add(id(object_of(variable)))

    def _take_inputs(self) -> None:
        template, positions = self.template, self._call.likeness.positions
        for node in self._output.graph.find_nodes(op="placeholder", sort=False):
            if (argument := node.meta.get("grapharg")) and self.is_own(argument.source):
                # Not a symbolic number, nor a tensor that the description did not see.
                position = positions.get(id(argument.example), -1)
                self.require(position >= 0 and not argument.pass_arg_as_tensor)
                template.weights.append((argument.source, position, node))
        nodes = [step for step in template.steps if isinstance(step, fx.Node)]
        holes = [step for step in template.steps if isinstance(step, Hole)]
        made = {*nodes, *(x for hole in holes for x in hole.made())}
        nests = template.arguments, template.result, *(hole.arguments for hole in holes)
        inputs = {x.proxy.node for nest in nests for x in nest.tensors}
        inputs |= {x for node in nodes for x in node.all_input_nodes}
        inputs |= {node for _, _, node in template.weights}
        # Under some of Dynamo's settings a weight is a constant, which no source leads to.
        self.require(all(node.op != "get_attr" for node in inputs))
        template.forms = {node: Form.of(example_of(node)) for node in inputs - made}
        # An op in place may change the shape of an input, which a copy would not.
        values = {id(example_of(node)) for node in inputs - {*nodes}}
        in_place = (node for node in nodes if name_of(node).endswith("_"))
        self.require(not any(id(example_of(node)) in values for node in in_place))

    def _take_guards(self) -> None:
        template = self.template
        free = re.compile(rf"\b({'|'.join(map(re.escape, template.free))})\b")
        for guard in self._output.guards:
            source, kind = guard.originating_source, guard.create_fn_name
            if not self.is_own(source) or kind() == "TENSOR_MATCH":
                continue
            template.guards.append(guard)
            if template.free and free.search(source.name.replace(self._root.name, "")):
                self.require(source in self._free.values())
            if kind() not in _STRUCTURAL:
                template.shared.add(id(self._output.resolve_source_value(source)))
        template.ordered = list(filter(self.is_own, self._output.guard_on_key_order))

    def _hand_on(self, nest: Nest) -> None:
        """Checks that a copy can build `nest` anew."""
        self.require(all(map(self._is_local, nest.containers)))
        self.require(len({*map(id, nest.containers)}) == len(nest.containers))
        for variable in nest.tensors:
            form = Form.of(example := example_of(node := variable.proxy.node))
            self.require(variable not in self._output.side_effects.store_attr_mutations)
            self.require(form.matches(Form.of(example)))  # Only a plain tensor's does.
            if not self.template.spoilt:
                self.template.examples[node] = fast_detach(self._output.fake_mode, example)
                self.require(form.matches(Form.of(self.template.examples[node])))

    def _take_nodes(self) -> None:
        for node in self._new_nodes():
            has_gradient = getattr(example_of(node), "grad_fn", None) is not None
            self.require(node.op in ("call_function", "call_method") and not has_gradient)
            self.require(not node.meta.get("unbacked_bindings"))
            self.template.steps.append(node)

    def _new_nodes(self) -> list[fx.Node]:
        nodes = []
        for node in reversed(self._output.graph.nodes):
            if node is self._last or node.op == "placeholder":
                break
            nodes.append(node)
        self._last = self._last_node()
        return nodes[::-1]

    def _last_node(self) -> fx.Node | None:
        return next(iter(reversed(self._output.graph.nodes)), None)

    def _count_effects(self) -> tuple[int, int]:
        """Random numbers and prints, which Dynamo moves out of the graph."""
        return len(self._output.random_calls), len(self._output.root_tx.debug_locals)

    def is_own(self, source: Source) -> bool:
        return is_below(source, self._root)

    def _is_local(self, variable: Variable) -> bool:
        return variable.source is None and id(variable) not in self._older

    def _is_common(self, variable: Variable) -> bool:
        """Whether the next module's call would have this same value here."""
        if type(variable) is kinds.ConstantVariable:
            return id(variable) not in self._free
        return not self._is_local(variable) and not self.is_own(variable.source)


def _is_none(variable: Variable) -> bool:
    return type(variable) is kinds.ConstantVariable and variable.value is None
