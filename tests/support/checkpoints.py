"""Small models for the checkpoint tests, and the one in the version-1 fixture."""

import copy
import functools
import json

import torch
from torch import nn

import fxlathe
from fxlathe.checkpoints.manifest import checksum
from fxlathe.formats.table import FORMATS

V1_FORMATS = ("bf16", "sfp", "nuq", "int8", "int6", "int5", "int4")


class Flipped(nn.Module):
    """A linear layer whose weight is [inputs, outputs]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 40) / 6)

    def forward(self, x):
        return x @ self.weight


class Net(nn.Module):
    """Has every format and every kind of tensor that a checkpoint holds."""

    def __init__(self, formats=FORMATS):
        super().__init__()
        self.table = nn.Embedding(20, 40)
        self.layers = nn.ModuleDict({format: nn.Linear(40, 40) for format in formats})
        self.flipped = Flipped()
        self.experts = nn.Parameter(torch.randn(2, 40, 40) / 6)
        self.norm = nn.BatchNorm1d(40)
        self.head = nn.Linear(40, 20, bias=False)
        self.head.weight = self.table.weight
        self.layers["sfp"].bias = self.layers["bf16"].bias
        self.register_buffer("angles", torch.rand(40), persistent=False)
        self.offset = torch.rand(())

    def forward(self, ids):
        x = self.table(ids) * self.angles.cos() + self.offset
        for layer in (*self.layers.values(), self.flipped):
            x = x + layer(x)
        x = x + nn.functional.linear(x, self.experts[1])
        return self.head(self.norm(x))


IDS = torch.tensor([3, 0, 19, 7])


def compressed_net():
    model = Net()
    model(IDS)  # Moves the norm's statistics.
    overrides = {f"layers.{format}.weight": format for format in FORMATS}
    return fxlathe.compress(model.eval(), example_inputs=IDS, overrides=overrides)


def skeleton(make=Net):
    return copy.deepcopy(_built_on_meta(make))  # A copy is several times quicker to make.


@functools.cache
def _built_on_meta(make):
    with torch.device("meta"):
        return make()


def edit_manifest(folder, edit):
    """Changes the manifest as a faulty writer would: with a valid checksum."""
    path = folder / "fxlathe.json"
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document | {"sha256": checksum(document)}))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def word_tokenizer(letters="abcdefghijklmnopqrstuvwxyz"):
    import tokenizers
    import transformers

    words = {word: id for id, word in enumerate(["<pad>", "<unk>", *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def tiny_hf(kind, auto="AutoModelForCausalLM", **settings):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "t5":
        sizes |= {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0}
    elif kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return getattr(transformers, auto).from_config(config).eval()
