import dataclasses
import json
import re
from html.parser import HTMLParser

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fxlathe
from fxlathe._cli import main
from fxlathe._cli.explain import _example_inputs
from fxlathe._explain.drawing import lanes_of
from fxlathe.kernels import native
from support.backend import Broken, Mlp, Stack, TinyLm, compressed, stored, tiny_llama


def by_name(report):
    return {layer["name"]: layer for layer in report.to_dict()["layers"]}


@pytest.fixture(scope="module")
def llama_report():
    options = {"weights": "int4", "overrides": {"*.1.mlp.up_proj.weight": None}}
    ids = torch.ones(1, 8, dtype=torch.long)
    return fxlathe.explain(tiny_llama(num_hidden_layers=3), ids, options=options)


def test_the_table_groups_repeated_layers(llama_report):
    assert_expected_inline(
        str(llama_report).replace(native.isa(), "ISA"),
        """\
LlamaForCausalLM: weights='int4', overrides={'*.1.mlp.up_proj.weight': None}, on ISA

layer                                       count  matched    shape  format    bits  rotation     sharding  fused                   kernel
model.layers.{0-2}.self_attn.q_proj.weight      3  linear     32x32  int4      5.00  hadamard 32  -         norm, siblings          int_linear
model.layers.{0-2}.self_attn.k_proj.weight      3  linear     16x32  int4      6.00  hadamard 32  -         norm, siblings          int_linear
model.layers.{0-2}.self_attn.v_proj.weight      3  linear     16x32  int4      6.00  hadamard 32  -         norm, siblings          int_linear
model.layers.{0-2}.self_attn                    3  attention  -      -            -  -            -         -                       attention
model.layers.{0-2}.self_attn.o_proj.weight      3  linear     32x32  int4      5.00  hadamard 32  -         residual                int_linear
model.layers.{0,2}.mlp.gate_proj.weight         2  ffn gate   64x32  int4      4.75  hadamard 32  -         norm, activation, gate  int_linear
model.layers.{0,2}.mlp.up_proj.weight           2  ffn up     64x32  int4      4.75  hadamard 32  -         norm, activation, gate  int_linear
model.layers.{0-2}.mlp.down_proj.weight         3  ffn down   32x64  int4      4.75  hadamard 64  -         residual                int_linear
model.layers.1.mlp.gate_proj.weight             1  ffn gate   64x32  int4      4.75  hadamard 32  -         activation              int_linear
model.layers.1.mlp.up_proj.weight               1  ffn up     64x32  float32  32.00  -            -         -                       torch
    the override '*.1.mlp.up_proj.weight' keeps it dense
model.embed_tokens.weight                       1  tied head  96x32  int8      8.67  hadamard 32  -         norm                    int_linear

FLOPs on fxlathe's kernels: 93.7%
Weight bytes on fxlathe's kernels: 93.3%
Dense weights: 122.9 kB
Weights as they are read: 27.4 kB
Native plans: 1
Ops left to torch: 0
Graphs: 1
Graph breaks: 0

Not fused:
  model.layers.1.mlp.act_fn: fuse_prologue: the norm's result is also read by something other than linear layers

Generation:
  fxlathe.generate decodes: on a plan (native calls a step: 1, torch ops: 0)""",  # noqa: E501
    )


def test_shares_equal_a_count_from_the_shapes():
    model = nn.Sequential(nn.Conv1d(2, 3, 5), Mlp(32, 64))
    options = {"weights": "bf16", "overrides": {"1.down.weight": None}}
    data = fxlathe.explain(model, torch.randn(7, 2, 36), options=options).to_dict()
    convolution, linear = 2 * 7 * 3 * 32 * 2 * 5, 2 * 7 * 3 * 32 * 64
    assert data["flops"] == convolution + 2 * linear
    assert data["flop_share"] == linear / (convolution + 2 * linear)
    assert data["weight_byte_share"] == 32 * 64 / (2 * 32 * 64 + 2 * 3 * 5)
    assert [layer["kind"] for layer in data["layers"]] == ["unmatched", "ffn up", "ffn down"]
    assert "too narrow" in data["layers"][0]["reason"]


def test_layers_behind_a_graph_break_keep_their_own_names_and_formats():
    options = {
        "weights": "int8",
        "overrides": {"layers.1.*": "sfp"},
        "split": {"out_max_splits": 2},
    }
    report = fxlathe.explain(Stack([Broken(), Broken()]), torch.randn(3, 32), options=options)
    assert {name: (each["format"], each["pieces"]) for name, each in by_name(report).items()} == {
        f"layers.{index}.{part}.weight": (format, 2)
        for index, format in enumerate(["int8", "sfp"])
        for part in ("up", "down")
    }
    data = report.to_dict()
    assert (data["graphs"], data["flop_share"]) == (2, 1)
    (found,) = data["graph_breaks"]
    assert re.search(r"backend\.py:\d+$", found["where"])
    assert "graph_break" in found["reason"]


def test_work_outside_graphs_counts_against_the_shares():
    class Half(Mlp):
        def forward(self, x):
            return torch.compiler.disable(self.down.forward)(self.up(x))

    report = fxlathe.explain(Half(), torch.randn(3, 32), options={"weights": "int8"})
    assert (report.to_dict()["flop_share"], report.to_dict()["weight_byte_share"]) == (0.5, 0.5)
    assert "no graph read it" in by_name(report)["down.weight"]["reason"]


def test_declines_have_reasons():
    class Writing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.last = nn.MultiheadAttention(32, 2, dropout=0.5), nn.Linear(32, 8)

        def forward(self, x):
            self.last.weight.mul_(1)
            return self.last(self.layer(x, x, x, need_weights=False)[0])

    layers = by_name(fxlathe.explain(Writing(), torch.randn(5, 32), options={"weights": "int8"}))
    assert (layers["layer"]["kind"], layers["layer"]["kernel"]) == ("attention", "torch")
    assert "dropout is active" in layers["layer"]["reason"]
    assert "writes to the weight" in layers["last.weight"]["reason"]


def test_a_compressed_model_reads_as_the_option_does():
    model, ids = TinyLm(), torch.randint(50, (2, 5))
    expected = fxlathe.explain(model, ids, options={"weights": "int8"})
    assert by_name(fxlathe.explain(compressed(model), ids)) == by_name(expected)
    assert by_name(expected)["embed.weight"]["kind"] == "tied head"


def test_a_compressed_weight_that_no_linear_layer_reads_is_not_counted_as_on_the_kernels():
    class Summing(Mlp):
        def forward(self, x):
            return self.up(x) * self.down.weight.sum()

    layer = by_name(fxlathe.explain(compressed(Summing()), torch.randn(3, 32)))["down.weight"]
    assert (layer["format"], layer["shape"], layer["kernel"]) == ("int8", [32, 64], "torch")
    assert "not as the weight of a linear layer" in layer["reason"]


def test_a_weight_made_from_two_parameters_goes_by_the_larger_and_a_lazy_one_has_its_shape():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), nn.LazyLinear(4))
    layers = by_name(fxlathe.explain(model, torch.randn(3, 32), options={"weights": "int8"}))
    gains, directions = (layers[f"0.parametrizations.weight.original{at}"] for at in (0, 1))
    assert (directions["format"], gains["format"]) == ("int8", "float32")
    assert "it is read by" in gains["reason"]
    assert (layers["1.weight"]["shape"], layers["1.weight"]["format"]) == ([4, 8], "int8")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.assigned = nn.Buffer(torch.zeros(()))
        self.written = nn.Buffer(torch.zeros((), dtype=torch.uint8))

    def forward(self, x):
        self.assigned = self.assigned + 1
        self.written += 1
        return x


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), Counting())
    x, state = torch.randn(4, 32), {key: value.clone() for key, value in model.state_dict().items()}
    fxlathe.compile(model, weights="bf16")
    calls, random = (
        [module._compiled_call_impl for module in model.modules()],
        torch.get_rng_state(),
    )
    report = fxlathe.explain(model, x, options={"weights": "int8"})
    assert by_name(report)["0.weight"]["format"] == "int8"
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [module._compiled_call_impl for module in model.modules()] == calls
    assert torch.equal(torch.get_rng_state(), random)
    assert not stored(model)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_draws_a_block_before_and_after(llama_report, tmp_path):
    llama_report.save(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags.count("svg") == 2
    assert not {"src", "href"} & page.attributes
    before, after = page.texts.index("Before"), page.texts.index("After")
    assert "The graph of model.layers.0" in page.texts
    assert page.texts[before:after].count("linear") == 7
    assert page.texts[after:].count("packed_linear") == 7
    assert page.texts[after:].count("attention") == 1


def test_a_drawing_has_each_edge_and_none_runs_through_a_step(llama_report, tmp_path):
    llama_report.save(tmp_path / "report.html")
    tags, drawings = Page(tmp_path / "report.html").tags, llama_report.drawings.values()
    assert tags.count("circle") == sum(map(len, drawings))
    assert tags.count("path") == sum(len(step.inputs) for steps in drawings for step in steps)
    for steps in drawings:
        lanes = lanes_of(steps)
        assert 2 <= max(lanes) < 8
        for row, step in enumerate(steps):
            assert all(lanes[source] not in lanes[source + 1 : row] for source in step.inputs)


def test_a_long_graph_is_drawn_in_part(llama_report, tmp_path):
    steps = [llama_report.drawings["Before"][0]] * 125
    dataclasses.replace(llama_report, drawings={"Before": steps}).save(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags.count("circle") == 120 and "The last 5 steps are left out." in page.texts


def test_names_from_the_model_stay_text(tmp_path):
    name = "<script>alert(1)</script>&\x1b[2J"
    inner = nn.Sequential()
    inner.add_module(name, nn.Linear(32, 32))
    model = type("<img onerror=x>", (Stack,), {})([inner])
    report = fxlathe.explain(
        model, torch.randn(3, 32), options={"overrides": {"*<script>*": "int8"}}
    )
    report.save(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert "layers.0.<script>alert(1)</script>&\\x1b[2J.weight" in page.texts
    assert "\x1b" not in str(report)
    assert by_name(report)[f"layers.0.{name}.weight"]["format"] == "int8"


def test_save_picks_the_format_by_suffix(llama_report, tmp_path):
    llama_report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == llama_report.to_dict()
    llama_report.save(tmp_path / "report.txt")
    assert (tmp_path / "report.txt").read_text() == f"{llama_report}\n"
    with pytest.raises(ValueError, match=r"\.html, \.json or \.txt"):
        llama_report.save(tmp_path / "report.pdf")


def test_the_command(tmp_path, capsys):
    tiny_llama().save_pretrained(tmp_path / "model")
    flags = ["--weights", "int4", "--override", "*.down_proj.weight=sfp", "--json"]
    assert (
        main(["explain", str(tmp_path / "model"), *flags, "--html", str(tmp_path / "a.html")]) == 0
    )
    formats = [layer["format"] for layer in json.loads(capsys.readouterr().out)["layers"]]
    assert formats == [*["int4"] * 3, None, *["int4"] * 3, "sfp", "int8"]
    assert Page(tmp_path / "a.html").tags.count("svg") == 2


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE = {**SIZES, "intermediate_size": 32, "image_size": 16, "patch_size": 8}
SPEECH = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("vit", IMAGE),
        ("clip", {"text_config": SIZES, "vision_config": IMAGE}),
        ("t5", {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 40}),
        ("whisper", SPEECH),
    ],
)
def test_the_command_makes_up_an_input_that_the_model_takes(family, config):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config))
    assert model(**_example_inputs(model, 4))[0].isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./missing"], "there is no folder"),
        (["."], "has no config.json"),
        ([".", "--weights", "q4"], "'q4' is not a valid format"),
        ([".", "--html", "page"], "ends in .html"),
    ],
)
def test_errors_are_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["explain", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_report_with_a_mesh_is_plain_data(llama_report):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard

    mesh = DeviceMesh("cpu", [0, 1], _init_backend=False, _rank=0)
    options = dataclasses.replace(llama_report.options, mesh=mesh, placements={"*": [Shard(0)]})
    data = dataclasses.replace(llama_report, options=options).to_dict()
    assert json.loads(json.dumps(data))["options"]["placements"] == {"*": ["Shard(dim=0)"]}
