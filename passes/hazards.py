"""The one safety check of all rewrites: nothing moves or merges across a write to an alias.

A rule builds its nodes just before the node that it replaces, so they read their inputs later than
the nodes that it matched did. The answer is the same unless something changed in between.
"""

from collections.abc import Container

from torch import fx

from fxlathe.passes.effects import Effects, aliased_by, is_number, written_by

_SWITCH = "gradient mode or autocast changes between the matched nodes"


def hazard(effects: Effects, root: fx.Node, result: fx.Node, new: list[fx.Node]) -> str | None:
    """Why `result`, computed by the nodes `new`, cannot stand for `root`. None if it can."""
    kept = {target for node in new for target in written_by(node)}
    if not all(target in kept or is_private(target, root, new) for target in written_by(root)):
        return f"{root.name} writes in place, and its replacement does not"
    if not effects.matter:
        return None
    here = effects.position[root]
    fresh = set(new)
    inputs = {source for node in new for source in node.all_input_nodes if source not in fresh}
    if result not in fresh:
        inputs.add(result)
    inputs.discard(root)

    unread = set(inputs)
    matched = _matched(effects, root, inputs)
    for node in matched:
        at = effects.position[node]
        if effects.switched_in(at, here):
            return _SWITCH
        for source in node.all_input_nodes:
            unread.discard(source)
            if source in inputs and effects.written_in(source, at, here):
                return _written(source)
            if source in matched and effects.written_in(source, effects.position[source], at):
                return _written(source)

    # What the matched nodes never read is an earlier result, used again in place of a later one.
    for reused in unread:
        at = effects.position[reused]
        if reused.op.startswith("call") and effects.switched_in(at, here):
            return _SWITCH
        for source in (reused, *reused.all_input_nodes):
            if effects.written_in(source, at + 1, here):
                return _written(source)
    return _changed_aliasing(effects, root, result, inputs)


def _written(node: fx.Node) -> str:
    return f"{node.name} may be written to between the matched nodes"


def _matched(effects: Effects, root: fx.Node, inputs: set[fx.Node]) -> dict[fx.Node, None]:
    """`root` and the nodes on the paths to it from `inputs`, in order."""
    position = effects.position
    # An input of the graph stands at its start, however late it is first read.
    tensors = [source for source in inputs if not is_number(source)]
    starts = (n for t in tensors for n in ([t] if t.op.startswith("call") else t.users))
    earliest = min(position[node] for node in (root, *starts))
    ancestors, stack = {root}, [root]
    while stack:
        for source in stack.pop().all_input_nodes:
            if source not in ancestors and source not in inputs and position[source] >= earliest:
                ancestors.add(source)
                stack.append(source)
    matched: dict[fx.Node, None] = {}
    for node in sorted(ancestors):
        if node is root or any(n in inputs or n in matched for n in node.all_input_nodes):
            matched[node] = None
    return matched


def _changed_aliasing(
    effects: Effects, root: fx.Node, result: fx.Node, inputs: set[fx.Node]
) -> str | None:
    """A view must not turn into a copy, nor a copy into a view, if either is written later."""
    after = effects.position[root] + 1
    # What an op in place gave up is known by now to be private to it.
    if effects.may_alias(root, result) or written_by(root):
        return None
    was_view = bool(aliased_by(root)) and any(effects.may_alias(root, n) for n in inputs)
    is_view = any(effects.may_alias(result, source) for source in inputs)
    written = effects.written_in(root, after) or effects.written_in(result, after)
    if (was_view or is_view) and written:
        return f"{root.name} may be written to later, and would no longer share the same memory"
    return None


def is_private(node: fx.Node, user: fx.Node, replacement: Container[fx.Node] = ()) -> bool:
    """Whether `user` alone can see the memory of `node`, a temporary or a view of one."""
    while node.op.startswith("call") and [n for n in node.users if n not in replacement] == [user]:
        sources = aliased_by(node)
        if not sources:
            return True
        if len(sources) > 1 or written_by(node):
            return False
        node, user = sources[0], node
    return False
