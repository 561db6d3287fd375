#!/bin/bash
# Prints llama.cpp's KL divergence on a text, for the files that make_gguf.sh made.
#
#   benchmarks/llama_cpp_quality.sh PREFIX TEXT CHUNKS TYPE...
set -euo pipefail
[ $# -ge 4 ] || { sed -n '2,4s/^# \?//p' "$0" >&2; exit 2; }
prefix=$1 text=$2 chunks=$3
PATH=$(realpath -m "$(dirname "$0")/../build/peers/llama.cpp/bin"):$PATH
logits=$(mktemp)
trap 'rm -f "$logits"' EXIT

score() {
    llama-perplexity -m "$prefix-$1.gguf" -c 512 -b 512 --chunks "$chunks" -t "${THREADS:-2}" \
        --no-escape --kl-divergence-base "$logits" "${@:2}"
}

score F16 -f "$text" >&2
for type in "${@:4}"; do
    score "$type" --kl-divergence | tee -a /dev/stderr | sed -n "s|^Mean *KLD: *|$(basename "$prefix") $type $(basename "$text") $chunks chunks: KL |p"
done
