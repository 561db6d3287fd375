"""Variants of the GGUF files in fixtures/, written by the gguf library."""

from pathlib import Path

import gguf
import numpy as np
import tokenizers

GGUF = Path(__file__).parents[1] / "fixtures/gguf"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def rewritten(name, path, tensor=lambda name, values: (values, None), metadata=None, **writing):
    """`tensor` gives each one's new data and type, or None to drop it."""
    reader = gguf.GGUFReader(GGUF / f"{name}.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items() if key[:4] != "GGUF"}
    fields |= metadata or {}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"), **writing)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for each in reader.tensors:
        if (new := tensor(each.name, np.array(each.data, np.float32))) is not None:
            writer.add_tensor(each.name, new[0], raw_dtype=new[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantising(kind):
    def tensor(name, values):
        if values.ndim < 2 or values.shape[-1] % 32 or "bias" in name or "gate_inp" in name:
            return values, None
        own = gguf.GGMLQuantizationType[kind]
        return gguf.quantize(values + np.sin(values * 9) / 50, own), own

    return tensor


def vocabulary(pre="smollm"):
    """32 tokens, as llama.cpp's converter records a byte-level BPE."""
    tokens = [
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "Ġ",
        "12",
        *"12abcdefghijklmnopqrstuvwxy",
    ]
    assert set(tokens[5:]) < set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    described = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": ["1 2"]}
    described |= {"token_type": [3] * 3 + [1] * 29, "eos_token_id": 2}
    own = {f"tokenizer.ggml.{key}": value for key, value in described.items()}
    return own | {"tokenizer.chat_template": TEMPLATE, "general.license": "mit"}
