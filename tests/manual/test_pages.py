"""Runs the code in README.md and docs/, and checks the links and paths there.

A page's blocks run from top to bottom in an empty folder, with the names of `given`, and with small
stand-ins for the models and files that they name. Scripts and make targets are only looked up, with
their flags. A comment right above a block changes that:

    <!-- alternatives -->      each statement gets a model of its own
    <!-- not run: REASON -->
"""

import ast
import copy
import io
import json
import random
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxlathe
from fxlathe._cli import main
from fxlathe.sharding_prop.rule import RULES
from support import markdown
from support.backend import Mlp
from support.stand_ins import save_chat_model, save_gemma

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
NOT_CODE = ("text", "mermaid")
PATH = re.compile(
    r"(api|backends|passes|sharding_prop|compression|kernels|tests|benchmarks|examples|\.ci)/"
    r"[a-z0-9_./-]*"
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(without calibration|says little)")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """transformers takes a folder for the hub name that it spells."""
    monkeypatch.chdir(tmp_path)
    for name in (SMALL, LARGE):
        save_chat_model(name)
    fxlathe.save(fxlathe.compress(AutoModelForCausalLM.from_pretrained(SMALL)), "my-checkpoint")
    save_gemma("my-finetune")
    for seed, name in enumerate(("eval.txt", "calibration.txt")):
        Path(name).write_text(" ".join(random.Random(seed).choices("abcdefghijklm", k=1100)))
    monkeypatch.setattr("sys.stdin", io.StringIO("a b c\n"))
    rules = dict(RULES)
    yield
    RULES.clear()
    RULES.update(rules)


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
        elif block.language == "json":
            json.loads(block.code)
        else:
            assert block.language in ("sh", "console"), f"cannot run {block.language!r}"
            for line in block.code.replace("\\\n", " ").splitlines():
                if block.language == "sh" or line.startswith("$ "):
                    command(line.removeprefix("$ "))

    def execute(self, tree):
        """The page's own names stay, and the given ones are made anew."""
        own = {name: it for name, it in self.names.items() if it is not self.given.get(name)}
        self.given = given()
        self.names = self.given | own
        exec(compile(tree, str(ROOT / self.page), "exec"), self.names)
        # Compiling is lazy, and so are its errors.
        if (model := self.given["model"])._compiled_call_impl is not None:
            with torch.no_grad():
                model(self.given["x"])


def command(line):
    words = shlex.split(line, comments=True)
    if words[:1] == ["fxlathe"]:
        assert main(words[1:]) == 0, line
    elif words[:1] == ["make"]:
        targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(words[1:]) <= set(targets), line
    elif words:
        assert look_up_script(words), f"cannot run `{line}`"


def look_up_script(words):
    """Whether the command runs a script of ours, which then has to exist and know its flags."""
    at = next((at for at, word in enumerate(words) if PATH.fullmatch(word)), None)
    if at is None:
        return False
    script = ROOT / words[at]
    assert script.exists(), f"there is no {words[at]}"
    if script.suffix == ".py" and not script.name.startswith("test_"):
        sources = "".join(path.read_text() for path in script.parent.glob("*.py"))
        for flag in (word.partition("=")[0] for word in words[at:] if word.startswith("--")):
            assert f'"{flag}"' in sources, f"{words[at]} has no {flag}"
    return True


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


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = (ROOT / page).read_text()
    for link in markdown.links(text):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in markdown.anchors(target.read_text()), link
    for span in markdown.code_spans(text):
        look_up_script(span.split())


def test_the_readme_lists_every_page_and_example():
    files = {*PAGES[1:], *(f"examples/{path.name}" for path in ROOT.glob("examples/*.py"))}
    assert files <= set(markdown.links((ROOT / "README.md").read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "```python\nfxlathe.missing\n```",
        "```python\nmodel.compile(backend='fxlathe', options={'weights': 'int7'})\n```",
        "1. A step:\n\n   ```sh\n   fxlathe explain ./missing\n   ```",
        "```console\n$ python benchmarks/linear.py --missing\n```",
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
