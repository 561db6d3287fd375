"""Saves hybrids and a mixture with random weights, for both fxlathe and llama.cpp to run.

    python benchmarks/peers/random_models.py qwen3_moe FOLDER
    benchmarks/make_gguf.sh FOLDER calibration.txt PREFIX
    fxlathe compress FOLDER -o CHECKPOINT --weights int4 --calibration none
    python benchmarks/peers/decoders.py fxlathe:CHECKPOINT llama.cpp:PREFIX-Q4_0.gguf

A token reads 200M to 250M weights of each. qwen3_5_text converts only with `--no-mtp` after the
prefix. `--check` saves nothing, and compares each engine's logits with transformers' on the folder.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers
import workers

import fxlathe

_SHARED = {"hidden_size": 1024, "tie_word_embeddings": False, "max_position_embeddings": 8192}
# The hybrids have the layers of LFM2-350M and Qwen3.5-0.8B, and fewer of them. The mixture has the
# heads of Qwen3-30B-A3B at half its width, and half as many experts.
SETTINGS = {
    "lfm2": {
        "num_hidden_layers": 11,
        "full_attn_idxs": [2, 5, 8, 10],
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 8,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "qwen3_moe": {
        "num_hidden_layers": 9,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
}


@torch.no_grad()
def save(kind: str, folder: Path, tokenizer_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    settings = _SHARED | SETTINGS[kind] | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Beside small embeddings, attention makes all tokens alike, and they pick the same few experts.
    model.get_input_embeddings().weight.div_(config.initializer_range)
    for weight in model.parameters():
        if weight.dim() == 1:  # So that the check notices a norm's weight that is left out.
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _llama_cpp_logits(file: str, ids: list[int]) -> torch.Tensor:
    sys.path.insert(0, str(workers.INSTALLED / "llama.cpp"))
    from engines.llama_cpp_decoder import CONTEXT_UNIT, Engine, llama

    engine = Engine("llama.cpp", file, torch.get_num_threads())
    engine.generate([ids], 1)
    logits = llama.llama_get_logits_ith(engine.context(1, CONTEXT_UNIT), -1)
    return torch.tensor(logits[: engine.vocabulary])


@torch.no_grad()
def check(folder: Path, files: list[str]) -> None:
    ids = torch.randint(100, 20000, (1, 24), generator=torch.Generator().manual_seed(0))
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = dense(ids).logits[0, -1]
    for file in files:
        if file.endswith(".gguf"):
            actual = _llama_cpp_logits(file, ids[0].tolist())
        else:
            noted: list[torch.Tensor] = []
            fxlathe.generate(
                fxlathe.load(file),
                ids,
                1,
                logits_processor=lambda _, x, to=noted: to.append(x) or x,
            )
            actual = noted[0][0]
        print(f"{file}: the logits are {(actual - expected).norm() / expected.norm():.2%} off")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=SETTINGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--check", nargs="+", metavar="FILE", help="GGUF files or checkpoints")
    arguments = parser.parse_args()
    if arguments.check:
        check(arguments.folder, arguments.check)
    else:
        save(arguments.kind, arguments.folder, arguments.tokenizer)


if __name__ == "__main__":
    main()
