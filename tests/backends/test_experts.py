"""Stacked weights in every spelling, through the option, through `compress`, and through both."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlathe
from fxlathe.compression.modules import packed_weights
from fxlathe.formats.experts import packed_experts
from fxlathe.passes.effects import name_of
from support.backend import compressed, error, stored
from support.checkpoints import tiny_hf

EXPERTS, INPUTS, OUTPUTS = 3, 32, 48


def grouped(x, stack, picks):
    ends = (picks[:, :1] <= torch.arange(EXPERTS)).sum(0).int()
    return F.grouped_mm(x.bfloat16(), stack.bfloat16().mT, offs=ends).float()


def batches(x):
    return x.view(EXPERTS, -1, INPUTS)


# Each takes [tokens, inputs], [experts, outputs, inputs] and [tokens, 2].
SPELLINGS = {
    "grouped": grouped,
    "bmm": lambda x, w, picks: torch.bmm(batches(x), w.transpose(1, 2)),
    "baddbmm": lambda x, w, picks: torch.baddbmm(x[:EXPERTS, None, :1], batches(x), w.mT),
    "weight first": lambda x, w, picks: w @ batches(x).mT,
    "gathered": lambda x, w, picks: torch.bmm(w[picks[:, 0]], x[..., None]),
    "gathered, transposed": lambda x, w, picks: x[:, None] @ w[picks[:, 0] - EXPERTS].mT,
    "einsum": lambda x, w, picks: torch.einsum("eti,eoi->eto", batches(x), w),
    "einsum, every expert": lambda x, w, picks: torch.einsum("ti,eoi->teo", x, w),
    "broadcast": lambda x, w, picks: x @ w.permute(0, 2, 1),
    "two for each token": lambda x, w, picks: torch.einsum("ti,taoi->tao", x, w[picks]),
    "summed": lambda x, w, picks: torch.einsum("ti,taoi->to", x, w[picks]),
    "scaled": lambda x, w, picks: torch.baddbmm(x[0, :1], batches(x), w.mT, beta=2, alpha=0.5),
}
ONLY_IN_GRAPHS = {
    "index_select": lambda x, w, picks: w.index_select(0, picks[:, 1]) @ x[..., None],
    "index_select, one": lambda x, w, picks: x @ w.index_select(0, picks[0, 0]).mT,
}


class Mixture(nn.Module):
    def __init__(self, function, transposed=False):
        super().__init__()
        self.function, self.transposed = function, transposed
        values = (torch.randn(EXPERTS, OUTPUTS, INPUTS) / 6).bfloat16().float()
        self.stack = nn.Parameter(values.mT.contiguous() if transposed else values)

    def forward(self, x, picks):
        return self.function(x, self.stack.mT if self.transposed else self.stack, picks)


def example(tokens=6):
    return torch.randn(tokens, INPUTS), torch.randint(EXPERTS, (tokens, 2))


class Mixtures(nn.ModuleDict):
    """Several spellings in one graph. Every second stack is stored transposed."""

    def __init__(self, names, first_transposed=False):
        functions = SPELLINGS | ONLY_IN_GRAPHS
        order = enumerate(names, first_transposed)
        super().__init__({name: Mixture(functions[name], at % 2) for at, name in order})

    def forward(self, x, picks):
        return {name: mixture(x, picks) for name, mixture in self.items()}


def assert_runs_packed(spy, model, dense, inputs):
    expected = dense(*inputs)
    spy.kernels.clear()
    actual = model(*inputs)
    assert not spy.kernels["unpack_rows"]
    if "grouped" in expected:  # It computes in bfloat16.
        torch.testing.assert_close(
            actual.pop("grouped"), expected.pop("grouped"), atol=1e-2, rtol=1e-2
        )
    torch.testing.assert_close(actual, expected)


def stack_products(spy):
    return [node.target for node in spy.graphs[-1].graph.nodes].count(packed_experts)


def test_the_option_packs_a_stack_in_any_spelling(spy):
    model = Mixtures(SPELLINGS | ONLY_IN_GRAPHS)
    compiled = torch.compile(model, backend="fxlathe", options={"weights": "bf16"})
    assert_runs_packed(spy, compiled, model, example())
    assert spy.runs == 1 and stack_products(spy) + spy.linears == len(stored(model)) == len(model)


def test_one_graph_serves_any_number_of_tokens(spy):
    model = Mixtures(["grouped", "bmm", "gathered"])
    compiled = torch.compile(model, backend="fxlathe", options={"weights": "bf16"})
    for tokens in (6, 12):
        inputs = example(tokens)
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        assert_runs_packed(spy, compiled, model, inputs)
    assert spy.runs == 2 and len(spy.graphs) == 1 and stack_products(spy) == len(model)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_compressed_stack_is_never_unpacked(transposed, spy):
    model, inputs = Mixtures(SPELLINGS, transposed), example()
    packed = compressed(model, example_inputs=inputs, weights="bf16")
    assert len(packed_weights(packed)) == len(model)
    assert_runs_packed(spy, packed, model, inputs)
    assert spy.kernels["experts"] == len(model)
    assert_runs_packed(spy, fxlathe.compile(packed), model, inputs)
    assert stack_products(spy) == len(model)


def test_a_stack_follows_autocast(spy):
    model, inputs = Mixtures(["bmm", "baddbmm", "einsum", "summed"]), example()
    compiled = torch.compile(model, backend="fxlathe", options={"weights": "bf16"})
    with torch.autocast("cpu"):
        actual, expected = spy.call(compiled, *inputs), model(*inputs)
    assert spy.kernels["experts"] == len(model)
    for name in model:
        assert actual[name].dtype == expected[name].dtype == torch.bfloat16
        assert error(actual[name], expected[name]) < 0.01


class GroupedFfn(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(INPUTS, INPUTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, OUTPUTS, INPUTS) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, INPUTS, OUTPUTS) / 6)

    def forward(self, x, ends):
        hidden = F.grouped_mm(self.router(x), self.up.mT, offs=ends)
        return F.grouped_mm(F.silu(hidden), self.down.mT, offs=ends)


def test_a_grouped_ffn_runs_in_a_native_plan(spy):
    model = GroupedFfn().bfloat16()
    inputs = torch.randn(6, INPUTS).bfloat16(), torch.tensor([1, 4, 6], dtype=torch.int32)
    packed = fxlathe.compile(compressed(model, example_inputs=inputs, weights="bf16"))
    assert error(spy.call(packed, *inputs, linears=1), model(*inputs)) < 0.01
    assert (
        stack_products(spy) == 2 and not spy.kernels["experts"] and not spy.kernels["unpack_rows"]
    )
    assert sum(name_of(node) == "searchsorted" for node in spy.graphs[0].graph.nodes) == 1


def test_one_matrix_of_a_compressed_stack_is_a_linear_layer(spy):
    model, inputs = Mixture(lambda x, w, picks: F.linear(x, w[1]), transposed=True), example()
    packed = fxlathe.compile(compressed(model, example_inputs=inputs, weights="bf16"))
    torch.testing.assert_close(spy.call(packed, *inputs, linears=1), model(*inputs))


def test_an_expert_out_of_range_is_an_error(spy):
    model, (x, picks) = Mixture(SPELLINGS["gathered"]), example()
    for each in (
        compressed(model, example_inputs=(x, picks)),
        fxlathe.compile(model, weights="int8"),
    ):
        with pytest.raises(IndexError):
            each(x, picks + EXPERTS)
    assert spy.runs


def test_a_batch_that_is_computed_from_a_weight_is_no_stack(spy):
    model = Mixture(lambda x, w, picks: w[0].expand(EXPERTS, -1, -1).tanh() @ batches(x).mT)
    with pytest.warns(UserWarning, match="uncompressed"):
        spy.call(fxlathe.compile(model, weights="int8"), *example())
    assert not spy.kernels


def test_prerotated_refuses_stacks(spy):
    model = fxlathe.compile(Mixture(SPELLINGS["bmm"]), hadamard="prerotated")
    with pytest.raises(Exception, match="no transform before stacked experts"):
        model(*example())


def test_explain_counts_a_stack_whole():
    model, inputs = Mixture(grouped), example()
    reports = (
        fxlathe.explain(model, *inputs, options={"weights": "int8"}).to_dict(),
        fxlathe.explain(compressed(model, example_inputs=inputs), *inputs).to_dict(),
    )
    for data in reports:
        (layer,) = data["layers"]
        assert (layer["kind"], layer["shape"]) == ("experts", [EXPERTS, OUTPUTS, INPUTS])
        assert data["flop_share"] == data["weight_byte_share"] == 1
    dense = fxlathe.explain(model, *inputs).to_dict()
    assert dense["flops"] == reports[0]["flops"] == 2 * 6 * INPUTS * OUTPUTS


def test_compress_finds_a_causal_models_experts_with_no_example():
    model = fxlathe.compress(tiny_hf("mixtral", num_local_experts=2, num_hidden_layers=1))
    assert sum(len(weight.shape) == 3 for weight in packed_weights(model).values()) == 2
