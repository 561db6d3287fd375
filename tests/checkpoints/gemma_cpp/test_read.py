import functools
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxlathe.checkpoints.gemma_cpp import container
from fxlathe.checkpoints.gemma_cpp.container import read_directory
from fxlathe.checkpoints.gemma_cpp.records import toc_entry
from fxlathe.compression import gemma_cpp
from fxlathe.formats import nuq
from support.faults import WRONG_KINDS, one_line_error
from support.gemma import CONFIGS, write_raw

pytestmark = pytest.mark.filterwarnings("ignore:the file will hold no tokenizer")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("sbs")
    for version, name, weight_type in (("v1", "griffin", "sfp"), ("v2", "gemma2", "nuq")):
        write_raw(folder / "in.bin", CONFIGS[name])
        arguments = (folder / "in.bin", folder / version, CONFIGS[name], weight_type)
        gemma_cpp.convert(*arguments, container=version)
    return {version: folder / version for version in ("v1", "v2")}


def write_blobs(path, blobs, version=1):
    container.write_blobs(path, version, {key: [data] for key, data in blobs.items()})
    return path


def blobs_of(path):
    return {key: bytes(blob) for key, blob in read_directory(path)[1].items()}


def test_a_standard_model_is_recognised_and_any_other_is_flat(tmp_path, files):
    write_raw(tmp_path / "in.bin", "tiny")
    gemma_cpp.convert(tmp_path / "in.bin", tmp_path / "tiny.sbs", "tiny")
    tiny = gemma_cpp.read(tmp_path / "tiny.sbs")
    assert (tiny.version, len(tiny), tiny["qkv_ein_2"].decode().shape) == (1, 20, (6, 16, 128))
    assert "qkv_ein_2        sfp  [6, 16, 128] x 1" in str(tiny).splitlines()
    assert gemma_cpp.read(files["v1"])["c_embedding"].shape == (120 * 32,)
    with one_line_error("c_embedding has 8192 values, not 524288000. It fits tiny"):
        gemma_cpp.read(tmp_path / "tiny.sbs", "2b-it")
    with one_line_error("its config says gemma2 with"):
        gemma_cpp.read(files["v2"], "9b-it")


def test_nuq_has_the_2024_layout_only_without_a_toc(tmp_path):
    values = torch.randn(3, 256) / 10
    old, new = nuq.encode(values, interleaved=False), nuq.encode(values)
    file = gemma_cpp.read(write_blobs(tmp_path / "old", {"2w_0": old.numpy().tobytes()}))
    assert torch.equal(file["w_0"].decode(), nuq.decode(old, interleaved=False))
    # The first files with a toc were v1, and kept the type's prefix in both places.
    toc = toc_entry("2w_0", "nuq", (3, 256), 2.0)
    file = gemma_cpp.read(
        write_blobs(tmp_path / "new", {"2w_0": new.numpy().tobytes(), "toc": toc})
    )
    assert torch.equal(file["w_0"].decode(), 2 * nuq.decode(new, (3, 256)))


def test_a_v1_file_may_end_in_zeros(tmp_path, files):
    data = bytearray(files["v1"].read_bytes().ljust(131072, b"\0"))
    struct.pack_into("<Q", data, 8, len(data))
    (tmp_path / "padded").write_bytes(data)
    assert list(gemma_cpp.read(tmp_path / "padded")) == list(gemma_cpp.read(files["v1"]))


def test_longer_and_shorter_records_and_later_types_are_listed(tmp_path):
    def record(name, *words):
        return struct.pack(f"<II4s{len(words)}I", 2 + len(words), 1, name, *words)

    two = struct.unpack("<I", struct.pack("<f", 2))[0]
    toc = (
        record(b"a", 1, 4, 1, 1, 1)
        + record(b"b", 1, 4, 1, 1, 1, two, 1, 77)
        + record(b"c", 8, 1, 4, 1, 4)
    )
    blobs = dict.fromkeys("abc", struct.pack("<f", 3)) | {"toc": toc}
    file = gemma_cpp.read(write_blobs(tmp_path / "file", blobs, 2))
    assert (file["a"].decode().item(), file["b"].decode().item()) == (3, 6)
    with one_line_error("c is stored as int8"):
        file["c"].decode()


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (1, 2, "newer model family 2"),
        (34, 1, "layers that Gemma and Gemma 2 lack"),
        (10, 9, "says 288"),
    ],
)
def test_models_that_we_cannot_run_are_still_listed(tmp_path, files, word, value, message):
    blobs = blobs_of(files["v2"])
    blobs["config"] = bytearray(blobs["config"])
    struct.pack_into("<I", blobs["config"], 4 * word, value)
    assert len(gemma_cpp.read(write_blobs(tmp_path / "file", blobs, 2))) == 32
    with one_line_error(message):
        gemma_cpp.to_hf(tmp_path / "file")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_truncated_files_say_so(tmp_path, files, version):
    data = files[version].read_bytes()
    for size in (4, 16, 256, 5000, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:size])
        with one_line_error("truncated"):
            gemma_cpp.read(tmp_path / "cut")


@pytest.mark.parametrize("cause", [*WRONG_KINDS, "compress-weights converts"])
def test_wrong_kinds_of_file_are_named(tmp_path, cause):
    (tmp_path / "x.sbs").write_bytes(WRONG_KINDS.get(cause, bytes(999)))
    with one_line_error(cause):
        gemma_cpp.read(tmp_path / "x.sbs")


def test_the_wrong_number_of_scales_is_an_error_and_not_a_scale_of_one(tmp_path, files):
    path = write_blobs(tmp_path / "file", blobs_of(files["v1"]) | {"Fscales": bytes(8)})
    with one_line_error("2 scales for 16 matrices"):
        gemma_cpp.read(path)


WORDS = st.sampled_from([0, 1, 2, 255, 256, 16384, 2**31, 2**32 - 1, 0x7F800000]) | st.integers(
    0, 99
)


@functools.cache
def regions_of(path, version):
    """The offset and the size of each part that describes the file."""
    blobs = read_directory(path)[1]
    directory = 16 + 32 * len(blobs)
    regions = [(0 if version == "v1" else path.stat().st_size - directory, directory)]
    keys = [key for key in ("toc", "config", "Fscales") if key in blobs]
    return regions + [(blobs[key].offset, blobs[key].nbytes) for key in keys]


DECODED = {}


def decoded_size(tensor):
    """Most tensors are described as they were in an earlier example, and need no second try."""
    key = (tensor.type, tensor.shape, tensor.scale, tensor.interleaved, tensor.blob)
    if key not in DECODED:
        DECODED[key] = tensor.decode().numel()
    return DECODED[key]


@settings(max_examples=400)
@given(version=st.sampled_from(["v1", "v2"]), data=st.data())
def test_fuzzed_files_decode_within_their_size_or_give_one_line(files, version, data):
    content, path = bytearray(files[version].read_bytes()), files[version].with_name("fuzzed")
    regions = regions_of(files[version], version)
    for _ in range(data.draw(st.integers(1, 3))):
        start, size = data.draw(st.sampled_from(regions))
        position = start + 4 * data.draw(st.integers(0, size // 4 - 1))
        struct.pack_into("<I", content, position, data.draw(WORDS))
    path.write_bytes(content)
    try:
        decoded = sum(map(decoded_size, gemma_cpp.read(path).values()))
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert decoded <= 2 * len(content)
