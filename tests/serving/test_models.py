"""Models of other kinds: with pictures, with sound, with an encoder, and for embeddings."""

import base64
import io
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from langchain_openai import OpenAIEmbeddings
from PIL import Image
from sentence_transformers import SentenceTransformer

from fxlathe._cli.serve import open_embedder
from fxlathe.generation.media import Processor
from fxlathe.serving.errors import RefusalError
from fxlathe.serving.messages import Chat
from fxlathe.serving.prompts import Prompts
from support.checkpoints import tiny_hf, word_tokenizer
from support.serving import opened, running
from support.stand_ins import save_model_of_pictures

pytestmark = pytest.mark.heavy

EXACT = ("--weights", "none", "--kv-dtype", "f32")


def part(picture, format="PNG"):
    picture.save(file := io.BytesIO(), format)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def turn(*parts, role="user"):
    parts = [{"type": "text", "text": x} if type(x) is str else x for x in parts]
    return {"role": role, "content": parts}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    torch.manual_seed(0)
    processor = save_model_of_pictures(folder := tmp_path_factory.mktemp("pictures"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def expected(text, *pictures):
        inputs = processor(list(pictures) or None, f"{text} b", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6, eos_token_id=None)
        return processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    with running(opened(folder, *EXACT)) as server:
        yield server, expected


def test_pictures_and_text_are_answered_side_by_side_as_the_model_does(seeing):
    server, expected = seeing
    pictures = [Image.effect_noise((16, 16), 40 * n).convert("RGB") for n in (1, 9)]

    def ask(*messages):
        options = {"max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return server.chat(list(messages), **options).choices[0].message.content

    firsts = [turn(part(pictures[0]), "c d"), turn("c d"), turn(part(pictures[1]), "c d")]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(ask, firsts))
    wanted = [expected("<image> c d", pictures[0]), expected("c d")]
    assert answers == [*wanted, expected("<image> c d", pictures[1])] and len(set(answers)) == 3
    for at in (0, 2):  # The same text with another picture is another conversation.
        second = ask(firsts[at], turn(answers[0], role="assistant"), turn("e"))
        assert second == expected(f"<image> c d {answers[0]} e", pictures[at // 2])


def test_only_pictures_in_the_body_are_read(seeing, tmp_path):
    server, picture = seeing[0], Image.new("RGB", (16, 16))
    picture.save(path := tmp_path / "a.png")
    cut = part(Image.effect_noise((64, 64), 64))
    cut["image_url"]["url"] = cut["image_url"]["url"][:822]
    places = [str(path), path.as_uri(), f"{server.url}/health"]
    before = server.metric("requests_total", route="/health")
    for parts, words in [
        *(([{"type": "image_url", "image_url": {"url": x}}], "fetches nothing") for x in places),
        ([part(picture, "TIFF")], "no PNG"),
        ([cut], "truncated"),
        ([part(Image.new("1", (8200, 8200)))], "pixels"),
        ([part(picture)] * 33, "32 files"),
        ([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}], "lacks"),
    ]:
        error = server.refusal("chat/completions", messages=[turn(*parts)])
        assert words in error.message and error.param.startswith("messages[0].content[")
    assert server.metric("requests_total", route="/health") == before


def test_a_processor_that_cannot_keep_special_tokens_as_text_still_takes_pictures(tmp_path):
    eye = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    template = "{% for x in messages[0].content %}{{ x.text or '<image>' }}{% endfor %}"
    processor = transformers.Idefics3Processor(eye, word_tokenizer(), 20, chat_template=template)
    processor.save_pretrained(tmp_path), transformers.Idefics3Config().save_pretrained(tmp_path)
    prompts = Prompts(processor.tokenizer, Processor(str(tmp_path)), 150, takes_files=True)

    def prompt(*parts):
        return prompts.of_chat(Chat(messages=[turn(*parts)]), [], False, {})

    dot = part(Image.new("RGB", (1, 1)))
    assert "pixel_values" in prompt(dot, "What is it?").extras
    with pytest.raises(RefusalError, match="special token <image>"):
        prompt(dot, "An <image> tag")
    with pytest.raises(RefusalError, match="pictures alone"):
        prompt(dot, dot)


def test_an_encoder_decoder_takes_a_prompt_or_one_message(tmp_path):
    model, tokenizer = tiny_hf("t5", "AutoModelForSeq2SeqLM", num_layers=1), word_tokenizer()
    torch.nn.init.normal_(model.decoder.block[0].layer[1].EncDecAttention.o.weight, std=9)
    model.generation_config.suppress_tokens = [0, 1, *range(28, 64)]
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    ids = model.generate(tokenizer("c d", return_tensors="pt").input_ids, max_new_tokens=4)[0]
    expected, options = tokenizer.decode(ids[1:]), {"max_tokens": 4, "temperature": 0}
    with running(opened(tmp_path, *EXACT)) as server:
        [choice] = server.chat("c d", logprobs=True, **options).choices
        assert choice.message.content == expected and len(choice.logprobs.content) == 4
        reply = server.http.post("/v1/completions", json={"prompt": "c d", **options})
        assert reply.json()["choices"][0]["text"] == expected
        assert "one message" in server.refusal("chat/completions", messages=[turn("a")] * 2).message
        assert server.refusal("completions", prompt="a", echo=True, logprobs=0).param == "echo"


def sound(seconds):
    samples = (9000 * np.sin(np.arange(int(16000 * seconds)) / 9)).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    return samples / 32768, {"type": "input_audio", "input_audio": audio}


def test_a_model_of_speech_takes_one_sound():
    name, (samples, heard) = "openai/whisper-tiny", sound(1)
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    inputs = processor(audio=samples, sampling_rate=16000, return_tensors="pt")
    expected = processor.decode(model.generate(**inputs, max_new_tokens=3)[0], True)
    with running(opened(name, *EXACT)) as server:
        answer = server.chat([turn(heard)], max_tokens=3, temperature=0)
        assert answer.choices[0].message.content == expected != ""
        assert "30 s" in server.refusal("chat/completions", messages=[turn(sound(31)[1])]).message
        assert "sound" in server.refusal("completions", prompt="a").message


def test_embeddings_are_the_models(tmp_path):
    bert = tiny_hf("bert", "AutoModel", num_hidden_layers=1, max_position_embeddings=40)
    bert.save_pretrained(tmp_path / "bert"), word_tokenizer().save_pretrained(tmp_path / "bert")
    (model := SentenceTransformer(str(tmp_path / "bert"), device="cpu")).save(str(tmp_path / "m"))
    texts = ["a b c", "d", "e f " * 20, "g h"] * 30
    expected = model.encode(texts)
    with running(opened(tmp_path / "m", "--weights", "none", open=open_embedder)) as server:
        answer = server.client.embeddings.create(model="m", input=texts, encoding_format="float")
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
        assert answer.usage.prompt_tokens == 30 * 46
        # LangChain has the client ask for base64.
        options = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "m"}
        client = OpenAIEmbeddings(check_embedding_ctx_length=False, dimensions=8, **options)
        short = expected[1, :8] / np.linalg.norm(expected[1, :8])
        np.testing.assert_allclose(client.embed_query("d"), short, atol=1e-5)
        assert server.refusal("embeddings", input=["a", "a " * 41]).param == "input[1]"
        assert "LangChain" in server.refusal("embeddings", input=[[1, 2]]).message
        assert server.refusal("embeddings", input="a", dimensions=33).param == "dimensions"
        assert "embeddings" in server.refusal("completions", prompt="a").message
