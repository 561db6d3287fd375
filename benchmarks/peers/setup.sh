#!/bin/bash
# Installs peers, each into its own folder under build/peers, which only its worker imports from.
#
#   benchmarks/peers/setup.sh [llama.cpp] [avx2] [openvino] [onnxruntime] [torchao] [faster-whisper]
#                             [guidellm]
#
# With no names it installs all but avx2. llama.cpp is built for this CPU, in about ten minutes: its
# programs go to build/peers/llama.cpp/bin and its source to build/peers/llama.cpp/source. After
# it, avx2 builds its kernels again for AVX2 alone, for the option isa=avx2.
set -euo pipefail
root=$(realpath -m "$(dirname "$0")/../../build/peers")
[ $# -gt 0 ] || set -- llama.cpp openvino onnxruntime torchao faster-whisper guidellm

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
    # Most of llama-common and the server parses arguments, templates and JSON, and is slow to
    # optimise. The files that draft, sample and schedule are timed. Nothing here runs mtmd.
    cat >"$home/quick.cmake" <<'END'
cmake_language(DEFER CALL set_property TARGET llama-common mtmd server-context llama-server-impl
               cpp-httplib APPEND PROPERTY COMPILE_OPTIONS -O0)
file(GLOB timed common/common.cpp common/ngram-*.cpp common/sampling.cpp common/speculative.cpp
     tools/server/server-context.cpp)
cmake_language(DEFER CALL set_property SOURCE ${timed} DIRECTORY common tools/server
               PROPERTY COMPILE_OPTIONS -O3)
END
    cmake -S "$unpacked/vendor/llama.cpp" -B "$home" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
        -DLLAMA_BUILD_{TESTS,APP,UI}=OFF -DLLAMA_BUILD_{EXAMPLES,SERVER}=ON \
        -DCMAKE_PROJECT_llama.cpp_INCLUDE="$home/quick.cmake"
    cmake --build "$home" --parallel "$(nproc)" \
        --target llama-{bench,imatrix,perplexity,quantize,server,speculative-simple}
    ln -sfnT "$unpacked/vendor/llama.cpp" "$home/source"
    ln -sfnT "$(dirname "$(find "$unpacked" -name llama_cpp.py -not -path '*/vendor/*')")" "$home/llama_cpp"
    ln -sfnT "$home/bin" "$home/llama_cpp/lib"
}

# Only ggml-cpu depends on the instruction set. A worker puts this one first in LD_LIBRARY_PATH.
build_avx2() {
    local home=$root/llama.cpp
    [ -d "$home/source" ] || { echo "Run $0 llama.cpp first." >&2; exit 2; }
    cmake -S "$(realpath "$home/source")" -B "$home/avx2" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}=ON -DLLAMA_BUILD_{COMMON,APP}=OFF
    cmake --build "$home/avx2" --parallel "$(nproc)" --target ggml-cpu
}

# The load generator has an environment of its own, on top of the project's, for its many packages.
install_guidellm() {
    local packages='import site; print(site.getsitepackages()[0])'
    python -m venv "$root/guidellm"
    python -c "$packages" >"$("$root/guidellm/bin/python" -c "$packages")/project.pth"
    "$root/guidellm/bin/pip" install --quiet 'guidellm==0.8.*'
}

for peer in "$@"; do
    case $peer in
    llama.cpp) build_llama_cpp ;;
    avx2) build_avx2 ;;
    guidellm) install_guidellm ;;
    openvino) install 'openvino==2026.4.*' 'openvino-genai==2026.4.*' 'openvino-tokenizers==2026.4.*' \
        'nncf==3.4.*' pydot pyparsing tabulate ;;
    onnxruntime) install 'onnxruntime==1.32.*' flatbuffers ;;
    torchao) install 'torchao==0.18.*' ;;
    faster-whisper) install 'faster-whisper==1.2.*' 'ctranslate2==4.8.*' ;;
    *) sed -n '2,9s/^# \?//p' "$0" >&2; exit 2 ;;
    esac
done
