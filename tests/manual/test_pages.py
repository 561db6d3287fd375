"""Runs the code in README.md and docs/.

A page's blocks run from top to bottom in an empty folder, with the names of `given`, and with small
stand-ins for the models and files that they name. Scripts and make targets are only looked up, with
their flags. A `pycon` block has to print what it shows. A comment right above a block changes that:

    <!-- alternatives -->      each statement gets a model of its own
    <!-- not run: REASON -->
"""

import ast
import copy
import doctest
import io
import json
import random
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import fxlathe
from fxlathe._cli import main
from fxlathe.backends import pipeline
from fxlathe.sharding_prop.rule import RULES
from support import markdown
from support.backend import Mlp
from support.markdown import PAGES, ROOT, look_up_script
from support.stand_ins import save_chat_model, save_gemma

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_CODE = ("text", "mermaid")

pytestmark = pytest.mark.filterwarnings("ignore:.*(without calibration|says little)")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """transformers takes a folder for the hub name that it spells."""
    folder = tmp_path_factory.mktemp("files")
    save_chat_model(folder / SMALL)
    GenerationConfig(max_new_tokens=1).save_pretrained(folder / SMALL)  # More would trace again.
    model = AutoModelForCausalLM.from_pretrained(folder / SMALL)
    fxlathe.save(fxlathe.compress(model), folder / "my-checkpoint")
    save_gemma(folder / "my-finetune")
    (folder / "eval.txt").write_text(" ".join(random.Random(0).choices("abcdefghijklm", k=600)))
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    monkeypatch.setattr("sys.stdin", io.StringIO("a b c\n"))
    monkeypatch.setattr("fxlathe.compression.calibration.calibrate.SAMPLED_TOKENS", 1024)
    with mock.patch.dict(RULES):
        yield


def given():
    tokenizer, model = (
        auto.from_pretrained(SMALL) for auto in (AutoTokenizer, AutoModelForCausalLM)
    )
    inputs = tokenizer("a b c d", return_tensors="pt")
    return {
        "torch": torch,
        "fxlathe": fxlathe,
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "model": model,
        "dense": copy.deepcopy(model),
        "tokenizer": tokenizer,
        "mlp": Mlp(),
        "inputs": inputs,
        "input_ids": inputs.input_ids,
        "x": inputs.input_ids,
        "batches": list(torch.randint(2, 64, (2, 4, 64))),
    }


class Reader:
    """Follows one page."""

    def __init__(self, page):
        self.page, self.names, self.given = page, {}, {}

    def follow(self, block):
        if re.fullmatch(r"not run: \S.*", block.note) or block.language in NOT_CODE:
            return
        assert block.note in ("", "alternatives"), f"unknown comment {block.note!r}"
        if block.language == "python":
            tree = ast.increment_lineno(ast.parse(block.code), block.line)
            for body in [[each] for each in tree.body] if block.note else [tree.body]:
                self.execute(ast.Module(body, []))
        elif block.language == "pycon":
            self.renew()
            session = doctest.DocTestParser().get_doctest(block.code, {}, self.page, None, 0)
            session.globs, report = self.names, []
            result = doctest.DocTestRunner().run(session, out=report.append, clear_globs=False)
            assert result.attempted and not result.failed, "".join(report)
        elif block.language == "json":
            json.loads(block.code)
        else:
            assert block.language in ("sh", "console"), f"cannot run {block.language!r}"
            for line in block.code.replace("\\\n", " ").splitlines():
                if block.language == "sh" or line.startswith("$ "):
                    command(line.removeprefix("$ "))

    def renew(self):
        """The page's own names stay, and the given ones are made anew."""
        own = {name: it for name, it in self.names.items() if it is not self.given.get(name)}
        self.given = given()
        self.names = self.given | own

    def execute(self, tree):
        self.renew()
        with mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower:
            exec(compile(tree, str(ROOT / self.page), "exec"), self.names)
        # Compiling is lazy, and so are its errors.
        if (model := self.given["model"])._compiled_call_impl is not None and not lower.called:
            with torch.no_grad():
                model(self.given["x"], use_cache=False)


def command(line):
    words = shlex.split(line, comments=True)
    if words[:1] == ["fxlathe"]:
        assert main(words[1:]) == 0, line
    elif words[:1] == ["make"]:
        targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(words[1:]) <= set(targets), line
    elif words:
        assert look_up_script(words), f"cannot run `{line}`"


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, folder):
    reader, text = Reader(page), (ROOT / page).read_text()
    assert "```" not in markdown.prose(text), "a fence is not closed"
    for block in markdown.blocks(text):
        try:
            reader.follow(block)
        except BaseException as error:
            error.add_note(f"In the block at {page}:{block.line}. See {Path(__file__).name}.")
            raise


@pytest.mark.parametrize(
    "text",
    [
        "```python\nfxlathe.missing\n```",
        "```python\nmodel.compile(backend='fxlathe', options={'weights': 'int7'})\n```",
        "1. A step:\n\n   ```sh\n   fxlathe explain ./missing\n   ```",
        "```console\n$ python benchmarks/linear.py --missing\n```",
        "```pycon\n>>> print(1)\nmissing\n```",
        "```sh\nmake missing\n```",
        "```sh\nls\n```",
        "```\n1\n```",
        "<!-- not run: -->\n```sh\nls\n```",
    ],
)
def test_a_block_that_is_wrong_or_cannot_run_fails(text, folder):
    (block,) = markdown.blocks(text)
    with pytest.raises(Exception, match=r"missing|int7|cannot run|unknown comment"):
        Reader("README.md").follow(block)
