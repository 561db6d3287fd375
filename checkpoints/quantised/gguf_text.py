"""A GGUF file's tokenizer, and the settings with which it writes."""

import itertools
from pathlib import Path
from typing import Any

from fxlathe.checkpoints.hugging_face import import_transformers
from fxlathe.checkpoints.quantised.gguf_header import first_part, metadata_of

# A file names one end token. llama.cpp knows the others by their text.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"}
_ENDS |= {"<end_of_turn>", "<eos>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}

# How text is split before merging, by `tokenizer.ggml.pre`. transformers splits as GPT-2 does for
# any name that it does not know.
_AS_GPT2 = {"gpt-2", "olmo"}
_DIGITS_APART = {"smollm", "starcoder", "refact", "command-r"}
# These take a known word whole, and start a text with a token unless the file says otherwise.
_AS_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral"}


def generation_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    ends = {token: at for at, token in enumerate(tokens) if token in _ENDS}
    if "<|return|>" in ends:  # In that format it ends a channel, and the answer goes on.
        ends.pop("<|end|>", None)
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    ids = [at for at in dict.fromkeys(itertools.chain(named, ends.values())) if at is not None]
    stated = {ours: metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    sampling = {name: max(value, 0) for name, value in stated.items() if value is not None}
    sampling = sampling | {"do_sample": True} if sampling.get("temperature") else {}
    return sampling | ({"eos_token_id": ids} if ids else {})


def tokenizer_of(path: Path) -> Any:
    """None if the file has none."""
    transformers, metadata = import_transformers(), metadata_of(path := first_part(path))
    from tokenizers import AddedToken, normalizers, pre_tokenizers

    if "tokenizer.ggml.tokens" not in metadata:
        return None
    tokenizer = transformers.TokenizersBackend.from_pretrained(path.parent, gguf_file=path.name)
    backend, pre = tokenizer.backend_tokenizer, metadata.get("tokenizer.ggml.pre")
    if metadata["tokenizer.ggml.model"] == "llama":
        # SentencePiece adds its space even before another one.
        is_gemma = metadata["general.architecture"].startswith("gemma")
        prefixes = metadata.get("tokenizer.ggml.add_space_prefix", not is_gemma)
        steps = [*[normalizers.Prepend("▁")] * prefixes, normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
        if metadata["general.architecture"] == "phi3":  # Its markers swallow the space after them.
            markers = set(tokenizer.get_added_vocab()) - {"<unk>", "<s>", "<|endoftext|>"}
            stripping = (AddedToken(each, rstrip=True, special=True) for each in sorted(markers))
            backend.add_special_tokens(list(stripping))
    if metadata["tokenizer.ggml.model"] != "gpt2":
        return tokenizer
    if pre in _DIGITS_APART:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif pre not in _AS_GPT2 and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        if not (path.parent / "tokenizer.json").exists():
            raise ValueError(
                f"it splits text as {pre!r}, which fxlathe does not know. Put the original "
                "model's tokenizer.json and tokenizer_config.json beside it."
            )
        return transformers.AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
    backend.model.ignore_merges = pre in _AS_LLAMA3 or pre == "gpt-4o"
    if pre in _AS_LLAMA3 and tokenizer.bos_token and "tokenizer.ggml.add_bos_token" not in metadata:
        tokenizer.add_bos_token = True
    return tokenizer
