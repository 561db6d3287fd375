"""Tokens as text, from `fxlathe.stream_text` and from the command."""

import json

import pytest
import torch
import transformers

import fxlathe
from fxlathe._cli import main
from fxlathe.generation.text_stream import pieces_of_text
from support.checkpoints import tiny_hf
from support.spelling import TEXT, byte_level, sentence_pieces


@pytest.mark.parametrize("make", [sentence_pieces, byte_level, transformers.ByT5Tokenizer])
def test_pieces_are_whole_characters_and_keep_every_space(make):
    tokenizer = make()
    first, *rest = tokenizer.encode(f"b{TEXT} 🦀", add_special_tokens=False)
    pieces = list(pieces_of_text(tokenizer, rest, [first]))
    assert "".join(pieces) == f"{TEXT} 🦀" and "日" in pieces
    assert "".join(pieces_of_text(tokenizer, rest[:-1], [first])) == f"{TEXT} "


@pytest.mark.parametrize("space", ["", " ", "  "])
def test_a_long_prompt_of_byte_tokens_does_not_spoil_the_text(space):
    tokenizer = sentence_pieces()
    before, whole = (tokenizer.encode(f"{'🦀' * 9}{space}{x}") for x in ("", "日🦀"))
    assert "".join(pieces_of_text(tokenizer, whole[len(before) :], before)) == "日🦀"


def test_the_text_has_its_first_space_and_ends_at_the_tokenizers_end_token(tmp_path, capsys):
    tokenizer = sentence_pieces()
    model = tiny_hf("llama", vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=None)
    # With no layer to add anything, each token picks the next: "a" leads to " b" and the end.
    a, b, end = tokenizer.convert_tokens_to_ids(["▁a", "▁b", "</s>"])
    with torch.no_grad():
        for parameter in (*model.model.layers.parameters(), model.lm_head.weight):
            parameter.zero_()
        model.lm_head.weight[[b, end, a]] = model.model.embed_tokens.weight[[a, b, end]]
    assert list(fxlathe.stream_text(fxlathe.compress(model), tokenizer, "a", 3)) == [" b"]
    assert list(fxlathe.stream_text(model, tokenizer, [a], 3, eos_token_id=[])) == [" b", " a"]
    with pytest.raises(ValueError, match="one prompt, not 2"):
        fxlathe.stream_text(model, tokenizer, [[a], [b]])

    fxlathe.save(model, tmp_path, tokenizer=tokenizer)
    command = ["generate", str(tmp_path), "--raw", "--prompt", "a"]
    assert main(command) == 0 and capsys.readouterr().out == " b\n"
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"text": " b", "new_tokens": 2}.items()
