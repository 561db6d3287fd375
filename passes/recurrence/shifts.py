"""Closes a loop whose state is the last few inputs."""

import contextlib
import math
from typing import Any

import torch
from torch import fx

from fxlathe.kernels.recurrent import ACTIVATIONS, delayed, short_conv
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import COPIES, is_float, require, shape, source_of
from fxlathe.passes.recurrence.algebra import SUMMED, Loop
from fxlathe.passes.recurrence.editor import can_reshape_to
from fxlathe.passes.recurrence.indices import TOKEN, keeps_order, sizes_of
from fxlathe.passes.values import argument

aten = torch.ops.aten

Columns = list[int | fx.Node]
"""A tensor along its last axis: the numbers of the state's columns, and new inputs."""


def _is_last(node: fx.Node) -> bool:
    return argument(node, "dim") in (-1, len(sizes_of(node)) - 1)


def _part_of(node: fx.Node) -> slice | None:
    """What a slice or a cast keeps of the last axis, if it keeps all of the others."""
    if source_of(node, COPIES):
        return slice(None)
    if op_of(node) != "slice" or len(node.all_input_nodes) > 1:
        return None
    if _is_last(node):
        return slice(*(argument(node, name) for name in ("start", "end", "step")))
    return slice(None) if shape(node) == shape(node.args[0]) else None


def _windows(loop: Loop) -> dict[fx.Node, Columns]:
    """The nodes that only cut the state and join it with inputs."""
    found: dict[Any, Columns] = {loop.start: list(range(sizes_of(loop.start)[-1]))}
    stack = list(loop.start.users)
    while stack:
        node = stack.pop()
        first: Any = node.args[0]
        if node in found or not loop.is_steady(node):
            continue
        if op_of(node) == "cat" and _is_last(node):
            if all(x in found if x in loop.dependent else sizes_of(x)[-1] == 1 for x in first):
                found[node] = [column for x in first for column in found.get(x, [x])]
        elif (part := _part_of(node)) and first in found:
            found[node] = found[first][part]
        stack += node.users if node in found else ()
    return found


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _followed(loop: Loop, node: fx.Node, count: int) -> tuple[fx.Node, int, str]:
    """The last node that the op can replace, its position of `count`, and its activation."""
    positions, activation = range(count), "none"
    while (user := _only_user(node)) and loop.is_steady(user) and can_reshape_to(user):
        if activation == "none" and op_of(user) in ACTIVATIONS and not user.kwargs:
            activation = op_of(user)
        elif len(positions) > 1 and (part := _part_of(user)):
            positions = positions[part]
        elif len(positions) > 1 or not keeps_order(user) or user.args[0] is not node:
            break
        node = user
    require(len(positions) == 1, "it uses several positions")
    return node, positions[0], activation


def _taps(conv: fx.Node, position: int, columns: Columns) -> Columns:
    """The columns under the taps of a convolution of each channel by itself."""
    weight, channels = sizes_of(argument(conv, "weight")), sizes_of(conv.args[0])[1]
    require((*weight[:2], argument(conv, "groups")) == (channels, 1, channels), "it mixes channels")
    stride, padding, dilation = (argument(conv, x)[0] for x in ("stride", "padding", "dilation"))
    taps = [position * stride - padding + j * dilation for j in range(weight[-1])]
    require(taps[0] >= 0 and taps[-1] < len(columns), "it reads its padding")
    return [columns[tap] for tap in taps]


def _weighted_sum(loop: Loop, node: fx.Node, window: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The sum over a window's columns that begins at `node`, and its weight."""
    root = _only_user(node) if op_of(node) == "mul" else node
    require(root, "its products are used twice")
    terms = loop.terms(root, loop.index(root, TOKEN, "channel"), window)
    require(len(terms) == 1 and terms[0].summed, "it is no weighted sum")
    require(terms[0].state == loop.index(window, TOKEN, "channel", SUMMED), "it mixes channels")
    weight = loop.build(terms[0].factors, "channel", SUMMED)
    require(sizes_of(weight) == sizes_of(window)[1:], "its weight is broadcast")
    return root, weight


def _convolve(loop: Loop, windows: dict[fx.Node, Columns], x: fx.Node) -> None:
    reads = [(user, node) for node in windows for user in node.users if user not in windows]
    reads = [read for read in reads if read[0] is not loop.end]
    require(len(reads) == 1 and len(sizes_of(loop.start)) == 3, "it is not read once")
    [(reader, window)], (count, channels, history) = reads, sizes_of(loop.start)
    loop.extents["channel"] = channels
    if reader.target is aten.conv1d.default and reader.args[0] is window:
        root, position, activation = _followed(loop, reader, sizes_of(reader)[-1])
        taps = _taps(reader, position, windows[window])
        weight, bias = argument(reader, "weight"), argument(reader, "bias")
    else:
        (total, weight), taps, bias = _weighted_sum(loop, reader, window), windows[window], None
        root, _, activation = _followed(loop, total, 1)
    require(all(map(is_float, filter(None, (loop.start, x, weight, bias)))), "it is not of floats")
    require(not {weight, bias} & loop.dependent, "its weight depends on the state")
    places = [history if tap is x else tap if isinstance(tap, int) else -1 for tap in taps]
    dilation = history - places[-2] if len(places) > 1 else 1
    evenly = [history - j * dilation for j in reversed(range(len(places)))]
    require(places == evenly and dilation > 0 <= places[0], "its taps do not lead up to the input")
    loop.require_only_reader(root)
    flat = (
        loop.editor.reshaped(x, (count, channels)),
        loop.editor.reshaped(weight, (channels, len(taps))),
    )
    loop.close(root, short_conv, loop.state, *flat, bias, loop.tokens, dilation, activation)


def close_shift(loop: Loop) -> str | None:
    """The name of the op that now stands for the loop, or None if it is no shift register."""
    editor, (count, *sizes) = loop.editor, sizes_of(loop.start)
    x, history = loop.new, 1
    if x in loop.dependent:
        windows = _windows(loop) if sizes else {}
        *kept, x = windows.get(x) or [0]
        if not isinstance(x, fx.Node) or kept != list(range(1, history := sizes[-1])):
            return None
        with contextlib.suppress(Declined):
            _convolve(loop, windows, x)
            return "short_conv"
    channels = math.prod(sizes) // history
    state = editor.call(aten.view.default, loop.state, [-1, channels, history])
    arguments = state, editor.reshaped(x, (count, channels)), loop.tokens
    loop.close(
        loop.start, delayed, *arguments, finish=lambda y: editor.call(aten.transpose.int, y, 1, 2)
    )
    return "delayed"
