#!/bin/bash
# Installs peers, each into its own folder under build/peers, which only its worker imports from.
#
#   benchmarks/peers/setup.sh [llama.cpp] [openvino] [onnxruntime] [torchao] [faster-whisper]
#
# With no names it installs all five. llama.cpp is built for this CPU, in about ten minutes: its
# programs go to build/peers/llama.cpp/bin and its source to build/peers/llama.cpp/source.
set -euo pipefail
root=$(realpath -m "$(dirname "$0")/../../build/peers")
[ $# -gt 0 ] || set -- llama.cpp openvino onnxruntime torchao faster-whisper

# Without dependencies, so that every worker runs on the project's own torch and NumPy.
install() { python -m pip install --quiet --upgrade --no-deps --no-compile --target "$root/$peer" "$@"; }

# One build serves llama-cpp-python's bindings, which the worker calls, and llama.cpp's own programs.
build_llama_cpp() {
    local home=$root/llama.cpp version=0.3.38
    local unpacked=$home/llama_cpp_python-$version
    install diskcache
    if [ ! -d "$unpacked" ]; then
        python -m pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
            --dest "$home" llama-cpp-python==$version
        tar -xzf "$unpacked.tar.gz" -C "$home"
    fi
    # llama-common parses arguments and chat templates. It is never timed, and slow to optimise.
    echo 'cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)' >"$home/quick.cmake"
    cmake -S "$unpacked/vendor/llama.cpp" -B "$home" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
        -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE="$home/quick.cmake"
    cmake --build "$home" --parallel "$(nproc)" --target llama-{bench,imatrix,perplexity,quantize}
    ln -sfnT "$unpacked/vendor/llama.cpp" "$home/source"
    ln -sfnT "$(dirname "$(find "$unpacked" -name llama_cpp.py -not -path '*/vendor/*')")" "$home/llama_cpp"
    ln -sfnT "$home/bin" "$home/llama_cpp/lib"
}

for peer in "$@"; do
    case $peer in
    llama.cpp) build_llama_cpp ;;
    openvino) install 'openvino==2026.4.*' 'openvino-genai==2026.4.*' 'openvino-tokenizers==2026.4.*' \
        'nncf==3.4.*' pydot pyparsing tabulate ;;
    onnxruntime) install 'onnxruntime==1.32.*' flatbuffers ;;
    torchao) install 'torchao==0.18.*' ;;
    faster-whisper) install 'faster-whisper==1.2.*' 'ctranslate2==4.8.*' ;;
    *) sed -n '2,7s/^# \?//p' "$0" >&2; exit 2 ;;
    esac
done
