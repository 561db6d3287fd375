"""The one safety check of all rewrites: nothing moves or merges across a write to an alias.

A rule builds its nodes just before the node that it replaces, so they read their inputs later than
the nodes that it matched did. The answer is the same unless something changed in between.
"""

from collections.abc import Container

from torch import fx

from fxlathe.passes.effects import Effects, aliased_by, is_number, written_by


def hazard(effects: Effects, root: fx.Node, result: fx.Node, new: list[fx.Node]) -> str | None:
    """Why `result`, computed by the nodes `new`, cannot stand for `root`. None if it can."""
    kept = {target for node in new for target in written_by(node)}
    if not all(target in kept or is_private(target, root, new) for target in written_by(root)):
        return f"{root.name} writes in place, and its replacement does not"
    if not effects.matter:
        return None
    position, here = effects.position, effects.position[root]
    inputs = {result, *(source for node in new for source in node.all_input_nodes)} - {root, *new}
    matched = _matched(effects, root, inputs)
    reads = [(source, position[node]) for node in matched for source in node.all_input_nodes]
    # What the matched nodes never read is an earlier result, used again in place of a later one.
    reused = sorted(inputs - {source for source, _ in reads})
    first = min(position[node] for node in (*matched, *reused) if node.op.startswith("call"))
    if effects.switched_in(first, here):
        return "gradient mode or autocast changes between the matched nodes"
    # Each node, and the positions between which it must not change.
    spans = [(source, at, here) for source, at in reads if source in inputs]
    spans += [(source, position[source], at) for source, at in reads if source in matched]
    spans += [(x, position[n] + 1, here) for n in reused for x in (n, *n.all_input_nodes)]
    for node, start, end in spans:
        if effects.written_in(node, start, end):
            return f"{node.name} may be written to between the matched nodes"
    return _changed_aliasing(effects, root, result, inputs)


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
