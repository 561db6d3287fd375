"""Small models that stand in for real ones, in the manual's code and in commands."""

import transformers

from support.checkpoints import tiny_hf, word_tokenizer
from support.gemma import CONFIGS, hf_model


def save_chat_model(folder):
    # Wide enough for the scales to leave room in a budget of 4.39 bits.
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": True}
    model = tiny_hf("llama", **sizes, head_dim=128, intermediate_size=512)
    model.save_pretrained(folder)
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([f"word{id}" for id in range(len(tokenizer), model.config.vocab_size)])
    tokenizer.chat_template = "{% for m in messages %}a {{ m.content }} {% endfor %}b"
    tokenizer.save_pretrained(folder)


def save_model_of_pictures(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=2, image_size=16, patch_size=8
        ),
        text_config=transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, vocab_size=29, initializer_range=1.0
        ),
        image_token_index=28,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    template = "{% for m in messages %}{% for x in m.content %}{{ x.text or '<image>' }} "
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        chat_template=template + "{% endfor %}{% endfor %}b",
    )
    processor.save_pretrained(folder)
    return processor


def train_sentencepiece(prefix):
    """Writes PREFIX.model, with Gemma's special tokens."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the user asks\nand the model answers", "hello there world"] * 9),
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=50,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        pad_piece="<pad>",
        eos_piece="<eos>",
        bos_piece="<bos>",
        user_defined_symbols=["<start_of_turn>", "<end_of_turn>", "\n"],
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        minloglevel=2,
    )


def save_gemma(folder):
    hf_model(CONFIGS["gemma2"] | {"L": 1, "V": 50}).save_pretrained(folder)
    train_sentencepiece(f"{folder}/tokenizer")
