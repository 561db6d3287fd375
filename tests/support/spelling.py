"""Small tokenizers that spell text as real ones do."""

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

TEXT = " a  b, 日本\n🦀🦀 é a ."


def sentence_pieces():
    """As Llama 2's: a word has its space in front, and a rare character falls back to bytes."""
    pieces = ["</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def byte_level():
    """As GPT-2's, with a token that holds a space and the first byte of the crab."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġð"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "ð")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
