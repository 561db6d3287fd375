"""Coverage-guided fuzzing of the .sbs and manifest readers. It needs `pip install atheris`.

python tests/fuzz/readers.py -max_total_time=600
"""

import contextlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["fxlathe"]):
    from fxlathe import compress, load, save
    from fxlathe.checkpoints.gemma_cpp.models import resolve
    from fxlathe.checkpoints.gemma_cpp.slots import raw_bytes
    from fxlathe.checkpoints.manifest import checksum
    from fxlathe.compression import gemma_cpp

SIZES = {"L": 1, "V": 2, "D": 2, "F": 2, "H": 1, "K": 1, "Q": 2}
SBS, MANIFEST = b"s", b"m"


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


def write_seeds(folder):
    for family, container, kind in (("griffin", "v1", "sfp"), ("gemma2", "v2", "nuq")):
        config = SIZES | {"family": family}
        (folder / "raw").write_bytes(bytes(raw_bytes(resolve(config))))
        gemma_cpp.convert(folder / "raw", folder / "sbs", config, kind, container=container)
        data = (folder / "sbs").read_bytes()
        if container == "v2":  # Without most of its padding, where mutations would be wasted.
            data = data[:4096] + data[-512:-8] + (4608).to_bytes(8, "little")
        (folder / "corpus" / container).write_bytes(SBS + data)
        (folder / "sbs").write_bytes(data)
        assert gemma_cpp.read(folder / "sbs")
    save(compress(network(), overrides={"0.weight": "nuq"}), folder / "checkpoint")
    manifest = json.loads((folder / "checkpoint/fxlathe.json").read_text())
    (folder / "corpus/manifest").write_bytes(MANIFEST + json.dumps(manifest).encode())


def read_sbs(path, data):
    path.write_bytes(data)
    for tensor in gemma_cpp.read(path).values():
        assert tensor.decode().numel() <= 2 * len(data)


def read_manifest(folder, data):
    # Signed again, or no mutation would get past the checksum.
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        document = json.loads(data)
        data = json.dumps(document | {"sha256": checksum(document)}).encode()
    (folder / "fxlathe.json").write_bytes(data)
    assert load(folder, network(), verify=True).float()(torch.ones(4)).shape == (4,)


def main():
    warnings.simplefilter("ignore")
    folder = Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    write_seeds(folder)

    def attempt(data):
        try:
            if data[:1] == MANIFEST:
                read_manifest(folder / "checkpoint", data[1:])
            else:
                read_sbs(folder / "sbs", data[1:])
        except ValueError as error:
            assert "\n" not in str(error)

    atheris.Setup([*sys.argv, f"-artifact_prefix={folder}/", str(folder / "corpus")], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
