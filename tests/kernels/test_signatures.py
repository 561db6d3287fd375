"""Calls by name, against what the kernels declare."""

from pathlib import Path

import pytest
import torch

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import linear_arguments
from fxlathe.formats.table import FORMATS, GRIDS
from fxlathe.kernels import native

SOURCES = (Path(__file__).parents[2] / "kernels/csrc").glob("*/*.cpp")
KERNELS = sorted(path.stem for path in SOURCES if "FXLATHE_KERNEL(" in path.read_text())


def arguments(format="int4"):
    layout = Layout.choose(format, 16, 32)
    x, y, data = torch.ones(32), torch.ones(16), torch.zeros(layout.nbytes, dtype=torch.uint8)
    return linear_arguments(x, 1, 32, [y], [data], [None], [layout], parameter_type=x.dtype)


def test_every_kernel_names_each_word_once():
    assert "attention" in KERNELS
    for signature in map(native.signature, KERNELS):
        zeros = dict.fromkeys(name.partition(".")[0] for name in signature.names)
        assert len(set(signature.names)) == len(signature.kinds) == len(signature.flatten(zeros))
        assert "written" in signature.kinds


def test_names_decide_where_a_value_goes():
    signature, given = native.signature("int_linear"), arguments() | {"activation": "gelu_tanh"}
    flat = signature.flatten(dict(reversed(given.items())))
    words = dict(zip(signature.names, zip(signature.kinds, flat, strict=True), strict=True))
    assert words["x"] == ("read", given["x"])
    assert words["weights.0.y"] == ("written", given["weights"][0]["y"])
    assert words["weights.2.data"] == ("read", None)
    assert words["shape.cols"] == ("integer", 32)
    assert words["norm.epsilon"] == ("real", 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": True}, TypeError, r"int_linear takes .*'gated'.*Unknown: \['gate'\]"),
        ({"shape": {"format": "int4"}}, TypeError, r"int_linear's shape takes .*Missing: .*'cols'"),
        ({"norm": dict.fromkeys(["kind", "weight", "bias", "eps"])}, TypeError, r"\['epsilon'\]"),
        ({"norm": 1}, TypeError, "norm takes"),
        ({"weights": [None]}, TypeError, "weights is a list of 3"),
        ({"activation": "tanh"}, ValueError, r"activation is one of .*'gelu_tanh'.*not 'tanh'"),
        ({"activation": 2}, ValueError, "not 2"),
        ({"x_type": torch.float64}, ValueError, r"x_type is one of .*not torch.float64"),
        ({"rows": 1.5}, TypeError, "int_linear's rows cannot be 1.5"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        native.run("int_linear", **arguments() | change)


def test_both_sides_know_the_same_formats():
    given = arguments()
    given["shape"] = given["shape"] | {"format": "q3"}
    with pytest.raises(ValueError, match=r"shape.format is one of \[(.*)\], not 'q3'") as raised:
        native.run("int_linear", **given)
    listed = str(raised.value).partition("[")[2].partition("]")[0]
    assert set(listed.split(", ")) == set(map(repr, FORMATS | GRIDS))


@pytest.mark.parametrize("format", FORMATS | GRIDS)
def test_a_format_runs_on_its_own_kernel_and_no_other(format):
    kernels = {name: each.kernel for name, each in (FORMATS | GRIDS).items()}
    native.run(kernels[format], **arguments(format))
    for kernel in set(kernels.values()) - {kernels[format]}:
        with pytest.raises(ValueError, match="does not read that format"):
            native.run(kernel, **arguments(format))
