import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers  # noqa: F401  Its logger keeps the stderr of its import, which capsys closes.

import fxlathe
from fxlathe._cli import main
from fxlathe.checkpoints.opening import load_model
from fxlathe.compression.text import read_calibration, read_chunks, read_text
from support.checkpoints import tiny_hf, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(without calibration|says little)")

WORDS = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=1100)
IDS = torch.tensor([ord(word) - ord("a") + 2 for word in WORDS[:1024]]).view(2, 512)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(" ".join(WORDS))


def save_dense(kind="llama", **settings):
    tiny_hf(kind, initializer_range=0.2, **settings).save_pretrained("dense")
    word_tokenizer().save_pretrained("dense")


def evaluate(capsys, *flags):
    capsys.readouterr()
    assert main(["eval", *flags, "--text", "text.txt", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@torch.no_grad()
def test_the_figures_follow_the_protocol(capsys):
    save_dense()
    figures = evaluate(capsys, "dense", "--weights", "int4", "--calibration", "none")
    models = (load_model("dense"), fxlathe.compress(load_model("dense"), weights="int4"))
    right, near = (
        torch.distributions.Categorical(logits=model(IDS).logits[:, 256:511].double())
        for model in models
    )
    kl = torch.distributions.kl_divergence(right, near)
    stored = sum(t.nbytes for name, t in models[1].state_dict().items() if "layout" not in name)
    assert figures == pytest.approx(
        {
            "tokens": 510,
            "chunks": 2,
            "kl": float(kl.mean()),
            "kl_error": float(kl.std() / 510**0.5),
            "kl_p99": float(kl.quantile(0.99)),
            "top1_agreement": float((right.mode == near.mode).double().mean()),
            "perplexity": float((-near.log_prob(IDS[:, 257:])).mean().exp()),
            "dense_perplexity": float((-right.log_prob(IDS[:, 257:])).mean().exp()),
            "bits_per_weight": 8 * stored / models[0].num_parameters(),
        },
        rel=5e-3,
    )


def test_a_checkpoint_scores_as_its_options_do(capsys):
    save_dense()
    options = ("--bits", "7", "--calibration", "text.txt")
    assert main(["compress", "dense", "-o", "out", *options]) == 0
    assert evaluate(capsys, "out", "--dense", "dense") == evaluate(capsys, "dense", *options)
    flags = ("--chunks", "1", "--hadamard", "none")
    assert main(["eval", "out", "--dense", "dense", "--text", "text.txt", *flags]) == 0
    printed = capsys.readouterr()
    assert "255 tokens" in printed.out and "--hadamard has no effect" in printed.err
    assert main(["eval", "out", "--text", "text.txt"]) == 1
    assert "--dense" in capsys.readouterr().err


def test_another_models_checkpoint_is_refused(capsys):
    save_dense()
    fxlathe.save(fxlathe.compress(tiny_hf("llama", vocab_size=333)), "out")
    assert main(["eval", "out", "--dense", "dense", "--text", "text.txt"]) == 1
    assert "not the original of out" in capsys.readouterr().err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_reads_the_same_however_it_was_saved(mark, newline):
    text = "naïve café\n日本語 and more\n"
    Path("saved.txt").write_bytes((mark + text.replace("\n", newline)).encode())
    assert read_text("saved.txt") == text


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"a b c", [], "3 tokens, too few for one chunk of 512"),
        (b"", [], "0 tokens"),
        ("café ".encode("latin-1") * 600, [], "Save it as UTF-8"),
        ("a b ".encode("utf-16") * 600, [], "Save it as UTF-8"),
        (b"a b\nc\0" + b" d" * 600, [], "Line 2 holds a NUL"),
        (None, [], "No such file"),
        (b"a " * 600, ["--bits", "5"], "needs --calibration"),
        (b"a " * 600, ["--dense", "dense", "--weights", "int4"], "Leave out"),
        (b"a " * 600, ["--calibration", os.devnull], "0 tokens"),
    ],
    ids=["short", "empty", "latin-1", "utf-16", "nul", "missing", "bits", "dense", "no data"],
)
def test_bad_input_gets_one_line(capsys, content, flags, message):
    save_dense()
    if content is not None:
        Path("bad.txt").write_bytes(content)
    capsys.readouterr()
    assert main(["eval", "dense", "--text", "bad.txt", *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "settings"), [("bert", {"auto": "AutoModel"}), ("gpt2", {"n_positions": 64})]
)
def test_other_models_are_sent_to_compare(capsys, kind, settings):
    save_dense(kind, **settings)
    assert main(["eval", "dense", "--text", "text.txt"]) == 1
    assert "fxlathe.compare" in capsys.readouterr().err


def test_each_chunk_starts_as_the_tokenizer_starts_a_text():
    tokenizer = word_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<unk>", True
    chunks = read_chunks("text.txt", tokenizer)
    assert chunks[:, 0].tolist() == [1, 1] and torch.equal(chunks[:, 1:], IDS[:, :-1])


CHAT = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]


@pytest.mark.parametrize("name", ["records.jsonl", "records.txt"])
def test_jsonl_gives_the_text_of_its_records(name):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} {% endfor %}"
    records = [
        {"id": "z", "text": "a\u2028b"},
        {"messages": CHAT, "prompt": "z"},
        {"prompt": "e", "completion": " f"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ]
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    Path(name).write_text("\n\n".join(lines), encoding="utf-8")
    [batch] = read_calibration([name], tokenizer)
    assert tokenizer.decode(batch[0]) == "a b u c a d e f u c a d"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "b"', "is not JSON"),
        ('["b"]', "is no object"),
        ('{"question": "b", "answer": "c"}', "has the fields question, answer"),
        ('{"text": "b", "messages": []}', "has the fields text, messages"),
        ('{"text": 3}', "has neither text nor messages"),
        ('{"messages": [{"from": "human", "value": "b"}]}', "has neither text nor messages"),
        (json.dumps({"messages": CHAT}), "is a chat, and this model has no chat template"),
    ],
)
def test_a_record_whose_text_is_unclear_is_refused(line, message):
    Path("bad.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    with pytest.raises(ValueError, match=f"line 2 of bad.jsonl {message}"):
        read_calibration(["bad.jsonl"], word_tokenizer())


def test_calibration_spans_the_whole_file():
    Path("long.txt").write_text("a " * 512 * 40 + "b " * 512 * 40)
    *batches, last = read_calibration(["long.txt", "self"], word_tokenizer())
    assert last == "self" and [int(batch[0, 0]) for batch in batches] == [2] * 8 + [3] * 8


def test_a_short_calibration_text_is_used_with_a_warning(capsys):
    save_dense()
    Path("short.txt").write_text("a b c d e")
    with pytest.warns(UserWarning, match="5 usable inputs"):
        assert evaluate(capsys, "dense", "--calibration", "short.txt")["kl"] < 0.1
