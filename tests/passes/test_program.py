import json
import operator
import weakref

import torch
from torch import fx

from fxlathe.generation.calls import decode, encode
from fxlathe.passes.program import OpCall, Program, Ref

aten = torch.ops.aten


def program_of(function):
    graph = fx.symbolic_trace(function).graph
    return Program.of(graph.nodes, graph.output_node().args[0])


def indexing(x, rows, end):
    joined = aten.cat.default([x, x], dim=end - 2)
    # A tuple indexes axes, and a list of the same items would not.
    return {"y": aten.to.dtype(joined[rows, ..., 1:end], torch.float64), "z": (x[rows, rows], 3)}


def test_a_program_gives_what_its_graph_does_also_after_json():
    inputs = torch.randn(4, 2, 5), torch.tensor([1, 0]), 3
    program = program_of(indexing)
    stored = decode(json.loads(json.dumps(encode(program))))
    assert stored.inputs == ("x", "rows", "end") and stored.key == program.key
    for each in (program, stored):
        torch.testing.assert_close(each.run(inputs), indexing(*inputs), rtol=0, atol=0)


def test_the_key_tells_computations_apart_and_not_names():
    assert program_of(lambda a, b: a - b).key == program_of(lambda c, d: c - d).key
    others = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a - 1, lambda a, b: a - 1.0]
    others += [lambda a, b: (a - b, a)]
    assert len({program_of(each).key for each in others}) == len(others)


def test_a_value_is_dropped_after_its_last_use():
    made = []

    def watched(x):
        made.append(weakref.ref(result := x + 1))
        return result

    calls = [OpCall(watched, (Ref(index),), {}) for index in (0, 1, 2, 0)]
    calls.append(OpCall(lambda: [each() is not None for each in made], (), {}))
    calls.append(OpCall(operator.neg, (Ref(1),), {}))
    program = Program(("x",), tuple(calls), (Ref(3), Ref(5)))
    assert program.dead == [[], [], [2], [4], [], [1, 6]]
    assert program.run([torch.zeros(1)])[1] == [True, False, True, False]
