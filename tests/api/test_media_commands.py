"""The commands on pictures and sounds, in the files that people have."""

import io
import json
import wave

import av
import numpy as np
import pytest
import torch
from PIL import Image

import fxlathe
from fxlathe._cli import main
from fxlathe._cli.media import read_picture, read_sound
from support.checkpoints import tiny_hf, word_tokenizer
from support.faults import command_error
from support.stand_ins import save_model_of_pictures

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*says little")]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flag():
    """Grey on the left, and white on the right."""
    return np.repeat(np.uint8([[64, 255]]), 16, 1).repeat(16, 0)


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return Image.fromarray(np.rot90(flag())), {"exif": exif}


PICTURES = {
    "turned.jpg": turned,
    "cmyk.jpg": lambda: (Image.fromarray(flag()).convert("CMYK"), {}),
    "alpha.png": lambda: (Image.fromarray(np.dstack([0 * flag(), 255 - flag()])), {}),
    "deep.png": lambda: (Image.fromarray(flag() * np.uint16(257)), {}),
    "palette.gif": lambda: (Image.fromarray(flag() % 255).convert("P"), {"transparency": 0}),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_is_read_as_it_looks(name):
    picture, settings = PICTURES[name]()
    picture.save(name, **settings)
    np.testing.assert_allclose(read_picture(name), np.dstack([flag()] * 3), atol=2)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.m4a", "aac")]
)
def test_a_sound_is_mixed_and_resampled(name, codec):
    left = 0.5 * np.sin(2 * np.pi * 440 * np.arange(44100, dtype=np.float32) / 44100)
    frame = av.AudioFrame.from_ndarray(np.stack([left, 0 * left]), "fltp", "stereo")
    frame.sample_rate = 44100
    with av.open(name, "w") as file:
        track = file.add_stream(codec, 44100)
        file.mux([*track.encode(frame), *track.encode(None)])
    sound = read_sound(name, 16000)
    spectrum = abs(np.fft.rfft(sound[4000:12000], norm="forward"))
    assert abs(len(sound) - 16000) < 800 and spectrum.argmax() == 220
    assert 2 * spectrum.max() == pytest.approx(0.25, rel=0.1)


def save_silence(name, frames):
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))


def test_a_bad_file_is_named(tmp_path):
    Image.effect_noise((64, 64), 64).save("whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:2000])
    save_silence("empty.wav", 0)
    for name in ("cut.png", "empty.wav", "missing", "."):
        with pytest.raises(OSError, match=f"cannot read the picture {name}: "):
            read_picture(name)
        with pytest.raises(OSError, match=f"cannot read the sound {name}: "):
            read_sound(name, 16000)


def answers(capsys, *words):
    capsys.readouterr()
    assert main(["generate", *words, "--json", "--max-new-tokens", "4", "--kv-dtype", "f32"]) == 0
    return [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]


def test_a_chat_about_pictures_with_a_calibrated_checkpoint(capsys, monkeypatch):
    processor, files = save_model_of_pictures("dense"), ["--image", "a.png", "--image", "b.png"]
    pictures = [Image.fromarray(x).convert("RGB") for x in (flag(), 255 - flag())]
    pictures[0].save("a.png"), pictures[1].save("b.png")
    monkeypatch.setattr("fxlathe.compression.calibration.calibrate.SAMPLED_TOKENS", 256)
    assert main(["compress", "dense", "-o", "small", *files]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("c d\ne\n"))
    first, second = answers(capsys, "small", *files)

    def expected(text):
        inputs = processor(pictures, f"<image> <image> {text} b", return_tensors="pt")
        ids = fxlathe.load("small").generate(**inputs, max_new_tokens=4, disable_compile=True)
        return processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    assert [first, second] == [expected("c d"), expected(f"c d {first} e")]
    save_silence("a.wav", 100)
    assert "no processor of sound" in command_error(capsys, "generate", "small", "--audio", "a.wav")


def test_an_encoder_decoder_reads_each_line_by_itself(capsys, monkeypatch):
    model, tokenizer = tiny_hf("t5", "AutoModelForSeq2SeqLM", num_layers=1), word_tokenizer()
    torch.nn.init.normal_(model.decoder.block[0].layer[1].EncDecAttention.o.weight, std=9)
    model.generation_config.suppress_tokens = list(range(28, 64))
    model.save_pretrained("dense"), tokenizer.save_pretrained("dense")
    monkeypatch.setattr("sys.stdin", io.StringIO("c d\ne f g\n"))
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in ("c d", "e f g")]
    ids = [model.generate(text, max_new_tokens=4)[0] for text in texts]
    expected = [tokenizer.decode(each, skip_special_tokens=True) for each in ids]
    assert answers(capsys, "dense", "--weights", "none") == expected and len(set(expected)) == 2
