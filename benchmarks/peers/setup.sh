#!/bin/bash
# Installs peers, each into its own folder under build/peers, which only its worker imports from.
#
#   benchmarks/peers/setup.sh [llama.cpp] [openvino] [onnxruntime] [torchao]
#
# With no names it installs all four. llama.cpp is built for this CPU, in about ten minutes.
set -euo pipefail
root=$(realpath -m "$(dirname "$0")/../../build/peers")
[ $# -gt 0 ] || set -- llama.cpp openvino onnxruntime torchao

# Without dependencies, so that every worker runs on the project's own torch and NumPy.
install() { python -m pip install --quiet --upgrade --no-deps --no-compile --target "$root/$peer" "$@"; }

for peer in "$@"; do
    case $peer in
    llama.cpp)
        CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" install --no-cache-dir \
            --no-binary llama-cpp-python llama-cpp-python==0.3.38 diskcache ;;
    openvino) install 'openvino==2026.4.*' 'openvino-genai==2026.4.*' 'openvino-tokenizers==2026.4.*' ;;
    onnxruntime) install 'onnxruntime==1.32.*' flatbuffers ;;
    torchao) install 'torchao==0.18.*' ;;
    *) sed -n '2,6s/^# \?//p' "$0" >&2; exit 2 ;;
    esac
done
