"""`from_pretrained`, `save_pretrained` and the libraries that call them."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import fxlathe
from fxlathe.compression.lazy import LazyWeight
from fxlathe.compression.modules import packed_weights
from fxlathe.generation import stock_calls
from support.causal import FAMILIES
from support.checkpoints import tiny_hf, word_tokenizer

IDS = torch.arange(2, 11)[None]


def assert_same(model, expected, **inputs):
    assert torch.equal(model(IDS, **inputs)[0], expected(IDS, **inputs)[0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    model = tiny_hf("llama", num_hidden_layers=1, tie_word_embeddings=True, pad_token_id=0)
    model.set_attn_implementation("eager")
    model.model.norm.variance_epsilon = 0.01  # Not in the config.
    path = tmp_path_factory.mktemp("checkpoint") / "small"
    fxlathe.save(fxlathe.compress(model, weights="int4"), path, tokenizer=word_tokenizer())
    return path


def test_a_checkpoint_gives_the_model_of_load_and_runs_on_plans(folder, monkeypatch):
    model, expected = AutoModelForCausalLM.from_pretrained(folder), fxlathe.load(folder)
    assert_same(model, expected)
    assert type(model) is type(expected) and model.config.to_dict() == expected.config.to_dict()
    planned, sample = [], stock_calls.sample
    monkeypatch.setattr(
        stock_calls, "sample", lambda *a, **k: planned.append(sample(*a, **k)) or planned[-1]
    )
    pipe = transformers.pipeline("text-generation", model=str(folder))
    assert_same(pipe.model, expected)
    [answer] = pipe("a b c", max_new_tokens=3, do_sample=False, return_tensors=True)
    assert answer["generated_token_ids"] == planned[-1][0].tolist()


def test_its_arguments_hold(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", device_map="auto")
    assert model(IDS).logits.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    longer = AutoModelForCausalLM.from_pretrained(
        folder, rope_parameters=rope, attn_implementation="sdpa"
    )
    assert torch.equal(4 * longer.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    assert longer.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match=r"the checkpoint has no model.layers.1"):
        AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=2)
    with pytest.raises(ValueError, match="one device"):
        AutoModelForCausalLM.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"})


def test_another_tasks_class_gets_the_body_and_says_that_its_head_is_new(folder, tmp_path):
    expected, body = fxlathe.load(folder), AutoModel.from_pretrained(folder)
    assert_same(body, expected.model)
    with pytest.warns(UserWarning, match=r"has no score.weight of this size, so they are random"):
        classifier = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    assert_same(classifier.model, expected.model)
    assert classifier.score.weight.requires_grad and 0.01 < classifier.score.weight.std() < 0.03
    classifier.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"score.weight of this size"):
        wider = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    assert wider(IDS).logits.shape == (1, 5)
    body.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), expected)


def test_a_class_that_is_a_part_of_the_saved_one_gets_that_part(tmp_path):
    whole = fxlathe.compress(tiny_hf("t5", "AutoModelForSeq2SeqLM", num_hidden_layers=1))
    whole.save_pretrained(tmp_path / "t5")
    assert_same(transformers.T5EncoderModel.from_pretrained(tmp_path / "t5"), whole.encoder)
    text = tiny_hf("qwen3_5_text", **FAMILIES["qwen3_5_text"]).config.to_dict()
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=tower | {"out_hidden_size": 32}
    )
    whole = fxlathe.compress(transformers.AutoModelForImageTextToText.from_config(config).eval())
    whole.save_pretrained(tmp_path / "seeing")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "seeing"), whole)


@pytest.mark.parametrize(
    ("kind", "auto", "settings", "dtype"),
    [
        ("mixtral", "AutoModelForCausalLM", {"num_local_experts": 3}, torch.bfloat16),
        ("gpt2", "AutoModelForCausalLM", {}, torch.float32),
        ("t5", "AutoModelForSeq2SeqLM", {}, torch.float16),
    ],
)
def test_compressing_as_it_loads_gives_the_bytes_of_compress(
    kind, auto, settings, dtype, tmp_path, monkeypatch
):
    tiny_hf(kind, auto, num_hidden_layers=1, **settings).save_pretrained(tmp_path / "dense")
    load, options = getattr(transformers, auto).from_pretrained, {"weights": "int4"}
    expected = fxlathe.compress(load(tmp_path / "dense", dtype=dtype), **options)
    held = []

    def install(model, *rest, real=fxlathe.compression.compress.install_all):
        held.extend(type(p) for name, p in model.named_parameters() if name in rest[0])
        real(model, *rest)

    monkeypatch.setattr("fxlathe.compression.compress.install_all", install)
    model = load(tmp_path / "dense", dtype=dtype, quantization_config=fxlathe.Config(**options))
    assert set(held) == {LazyWeight}
    model.save_pretrained(tmp_path / "small")
    for each in (model, load(tmp_path / "small")):
        torch.testing.assert_close(each.state_dict(), expected.state_dict(), atol=0, rtol=0)
        assert_same(each, expected, **{"decoder_input_ids": IDS} if kind == "t5" else {})


def test_only_a_head_may_be_new_and_it_stays_dense(tmp_path):
    tiny_hf("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    config = fxlathe.Config()
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=config)
    assert "score.weight" in dict(model.named_parameters()) and len(packed_weights(model)) == 8
    with pytest.raises(ValueError, match=r"lacks 9 of its weights"):
        AutoModel.from_pretrained(tmp_path, quantization_config=config, num_hidden_layers=2)
    scales = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    torch.save(
        load_file(stored := tmp_path / "model.safetensors") | scales, tmp_path / "pytorch_model.bin"
    )
    stored.unlink()
    with pytest.raises(ValueError, match="does not say how they are quantised"):
        AutoModel.from_pretrained(tmp_path, quantization_config=config)
    with pytest.raises(TypeError, match=r"not bits. .*fxlathe.compress"):
        fxlathe.Config(bits=4.5)


def test_save_pretrained_shares_a_folder_and_replaces_only_its_own_files(folder, tmp_path):
    model, out = fxlathe.load(folder), tmp_path / "out"
    word_tokenizer().save_pretrained(out)
    inode = out.stat().st_ino  # The folder stays, since others may be writing in it.
    model.save_pretrained(out, max_shard_size=5000)
    assert out.stat().st_ino == inode and not list(out.glob(".*"))
    assert json.loads((out / "fxlathe.json").read_text())["version"] == 3
    word_tokenizer("xyz").save_pretrained(out)
    assert_same(fxlathe.load(out, verify=True, mmap=True), model)
    [*_, last] = sorted(out.glob("fxlathe-*"))
    last.write_bytes(last.read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match=f"{last.name} is corrupt"):
        AutoModelForCausalLM.from_pretrained(out)
    model.save_pretrained(out)
    assert [path.name for path in out.glob("*.safetensors")] == ["fxlathe.safetensors"]
    assert len(fxlathe.load_tokenizer(out)) == 5
    tiny_hf("gpt2").save_pretrained(tmp_path / "dense")
    with pytest.raises(FileExistsError, match="holds another model"):
        model.save_pretrained(tmp_path / "dense")


def test_peft_finds_a_checkpoint_as_its_adapters_base(folder, tmp_path):
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path / "lora")
    expected = peft.PeftModel.from_pretrained(fxlathe.load(folder), tmp_path / "lora")
    assert not torch.equal(expected(IDS).logits, fxlathe.load(folder)(IDS).logits)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora"), expected)
    assert_same(model := AutoModelForCausalLM.from_pretrained(tmp_path / "lora"), expected)
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


@pytest.mark.parametrize("projects", [False, True])
def test_sentence_transformers_opens_its_checkpoint(projects, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tiny_hf("bert", "AutoModel", num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    word_tokenizer().save_pretrained(tmp_path / "dense")
    parts = [modules.Transformer(str(tmp_path / "dense")), modules.Pooling(32)]
    model = SentenceTransformer(modules=parts + [modules.Dense(32, 8)] * projects)
    fxlathe.save(fxlathe.compress(model), tmp_path / "small")
    expected = fxlathe.load(tmp_path / "small").encode(["a b c"], convert_to_tensor=True)
    if projects:
        with pytest.raises(TypeError, match=r"fxlathe\.save"):
            model.save(str(tmp_path / "small"))
    opened = SentenceTransformer(str(tmp_path / "small"))
    assert packed_weights(opened)
    opened.save_pretrained(str(tmp_path / "again"))
    for each in (
        opened,
        SentenceTransformer(str(tmp_path / "again")),
        fxlathe.load(tmp_path / "again"),
    ):
        # The library holds its own last layer dense, so that its inputs are not rounded.
        limit = {"atol": 0.01 * projects, "rtol": 0}
        torch.testing.assert_close(
            each.encode(["a b c"], convert_to_tensor=True), expected, **limit
        )


def test_lm_eval_gets_the_model_of_load(folder):
    from lm_eval.models.huggingface import HFLM

    assert_same(HFLM(str(folder), device="cpu", add_bos_token=False).model, fxlathe.load(folder))


PROGRAM = """
import sys

class Asking:
    def find_spec(self, name, path, target=None):
        others = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
        return next(filter(None, others), None) if name == "transformers.modeling_utils" else None

sys.meta_path.insert(0, Asking())
from transformers.quantizers import AutoQuantizationConfig
from transformers import AutoModel
try:
    print(AutoModel.from_pretrained(sys.argv[1]).embed_tokens.weight_layout)
except ValueError as error:
    print(error)
    import fxlathe
    print(AutoModel.from_pretrained(sys.argv[1]).embed_tokens.weight_layout)
"""


@pytest.mark.parametrize("autoloads", [True, False])
def test_a_program_that_never_imports_fxlathe_works_or_is_told_to(folder, autoloads):
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(autoloads))}
    command = [sys.executable, "-c", PROGRAM, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
    assert done.stdout.splitlines()[-1].startswith("int8:"), done.stderr
    assert ("Install fxlathe, and import it" in done.stdout) != autoloads
