"""Saves a GGUF file as an OpenVINO model, perhaps with OpenVINO's own weight compression.

    PYTHONPATH=build/peers/openvino python benchmarks/peers/openvino_export.py F16.gguf OUT --int4

`--int4` is NNCF's default with no data: asymmetric, groups of 128, and an int8 embedding and head.
"""

import argparse
import tempfile
from pathlib import Path

import openvino
import openvino_genai

MODEL = "openvino_model.xml"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gguf", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--int4", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        link = Path(temporary, "model.gguf")  # OpenVINO saves beside the file that it reads.
        link.symlink_to(arguments.gguf.resolve())
        openvino_genai.LLMPipeline(str(link), "CPU", enable_save_ov_model=True)
        model = openvino.Core().read_model(Path(temporary, MODEL))
        if arguments.int4:
            import nncf

            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM)
        openvino.save_model(model, arguments.folder / MODEL)
        for file in Path(temporary).glob("*tokenizer*"):
            file.rename(arguments.folder / file.name)


if __name__ == "__main__":
    main()
