#!/bin/bash
# Makes llama.cpp's files of a model: F16, and the TYPES. All but Q8_0 and Q4_0 are calibrated.
#
#   [TYPES="Q8_0 Q4_0 Q4_K_M IQ4_XS"] benchmarks/make_gguf.sh MODEL_FOLDER CALIBRATION_TEXT OUT_PREFIX [CONVERTER_OPTION...]
#
# Run `benchmarks/peers/setup.sh llama.cpp` first: conda-forge's build is several times slower.
# Without it, the programs come from PATH and the source from LLAMA_CPP. Files that exist are kept.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2,7s/^# \?//p' "$0" >&2; exit 2; }
model=$1 text=$2 prefix=$(realpath -m "$3") threads=${THREADS:-2}
built=$(realpath -m "$(dirname "$0")/../build/peers/llama.cpp")
PATH=$built/bin:$PATH

make_file() {  # Runs a command whose last argument is the file, so that no half-made file remains.
    local file=$1; shift
    [ -f "$file" ] || { "$@" "$file.part.gguf"; mv "$file.part.gguf" "$file"; }
}
quantize() { llama-quantize "${@:2:$#-2}" "$prefix-F16.gguf" "${!#}" "$1" "$threads"; }

make_file "$prefix-F16.gguf" python "${LLAMA_CPP:-$built/source}/convert_hf_to_gguf.py" \
    "$model" "${@:4}" --outtype f16 --outfile
for type in ${TYPES:-Q8_0 Q4_0 Q4_K_M IQ4_XS}; do
    importance=()
    if [[ $type != Q?_0 ]]; then
        make_file "$prefix-imatrix.gguf" llama-imatrix -m "$prefix-F16.gguf" -f "$text" -c 512 \
            --chunks 32 -t "$threads" --no-ppl -o
        importance=(--imatrix "$prefix-imatrix.gguf")
    fi
    make_file "$prefix-$type.gguf" quantize "$type" "${importance[@]}"
done
