"""Closes the loops between `carry_in` and `carry_out`, so that a step can take many tokens."""

import functools
from collections.abc import Callable

from torch import fx

from fxlathe.kernels.carry import carry_in, carry_out
from fxlathe.passes.driver import Declined, decline_record, remove_dead_code
from fxlathe.passes.effects import is_number
from fxlathe.passes.fusion.nodes import require, shape
from fxlathe.passes.graphs import history
from fxlathe.passes.recurrence.algebra import Loop
from fxlathe.passes.recurrence.editor import Editor
from fxlathe.passes.recurrence.scans import close_matrix, close_pointwise
from fxlathe.passes.recurrence.shifts import close_shift

_RULE = "close_loop"


def _close(editor: Editor, end: fx.Node) -> str:
    """The name of the op that stands for the loop."""
    state = end.all_input_nodes[0]
    editor.begin(end)
    # A state that nothing reads has lost its `carry_in`.
    readers = [user for user in state.users if user is not end and not is_number(user)]
    start, *others = readers or [editor.call(carry_in, state, end.args[2])]
    require(start.target is carry_in and not others, "something else reads its state")
    require(not editor.writers(start), "a part of its state is written in place")
    require(
        all(isinstance(size, int) and size for size in shape(state)[1:]), "its size is not fixed"
    )
    ways: list[Callable[[Loop], str | None]] = [close_shift]
    if len(shape(state)) > 2:
        ways += [functools.partial(close_matrix, transposed=each) for each in (False, True)]
    reasons = []
    for way in (*ways, close_pointwise):
        editor.begin(end)
        try:
            if name := way(Loop(editor, start, end)):
                return name
        except Declined as declined:
            reasons.append(declined.reason)
        finally:
            remove_dead_code(editor.graph)
    raise Declined("; ".join(dict.fromkeys(reasons)))


def close_loops(gm: fx.GraphModule) -> None:
    """Changes a normalised graph in place. A loop that stays open is in its `history`."""
    graph, record = gm.graph, history(gm)
    left = graph.find_nodes(op="call_function", target=carry_out)
    if not left:
        return
    editor = Editor(graph)
    editor.remove_overwrites()
    remove_dead_code(graph)
    for end in left:
        try:
            record.hits[f"{_RULE}_as_{_close(editor, end)}"] += 1
        except Declined as declined:
            record.declines.append(decline_record(_RULE, end, declined.reason))
    graph.lint()
