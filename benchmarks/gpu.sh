#!/usr/bin/env bash
# Builds fxlathe beside the torch and Triton of `python3`, runs the GPU's tests, and times it.
#
#   benchmarks/gpu.sh                          both of the next two
#   benchmarks/gpu.sh test|time [ARGUMENT...]  arguments go to pytest, or to gpu.py
#   benchmarks/gpu.sh fetch PYTHON_VERSION     for a GPU with no network: fills .wheels/ to take along
#
# It changes nothing outside build/gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
step=${1:-both}
[[ $# = 0 || $step =~ ^(test|time|fetch)$ ]] || { echo "Give test, time or fetch first, not $step." >&2; exit 2; }
shift || true
needs=(scikit-build-core nanobind nanobind-backend transformers tokenizers huggingface_hub safetensors)

if [ "$step" = fetch ]; then
  platforms=(--platform=manylinux{2014,_2_17,_2_24,_2_27,_2_28,_2_34}_x86_64)
  rm -rf .wheels
  python3 -m pip download --quiet --constraint constraints.txt --dest .wheels --only-binary=:all: \
    --python-version "${1:?Give the version of Python there, such as 3.12}" "${platforms[@]}" "${needs[@]}"
  rm -f .wheels/{numpy,hf_xet}-*  # The first comes with torch, and the second only downloads.
  exit
fi

site=$PWD/build/gpu/site
export PYTHONPATH=$site PYTHONUNBUFFERED=1
install=(python3 -m pip install --quiet --no-compile --upgrade --target "$site")
if [ ! -d "$site/transformers" ]; then
  if [ -d .wheels ]; then
    "${install[@]}" --no-index --no-deps .wheels/*.whl
  else
    "${install[@]}" --constraint constraints.txt "${needs[@]}" xxhash psutil tqdm pytest pytest-xdist hypothesis
  fi
fi
# The CPU's kernels only pack weights here, and stand as a reference.
isas=$([ "$(uname -m)" = x86_64 ] && echo "portable;avx2" || echo "portable;neon")
"${install[@]}" --no-index --no-deps --no-build-isolation -Cbuild-dir=build/gpu/native \
  -Ccmake.define.FXLATHE_ISAS="$isas" .

python3 -c "import torch; print(torch.__version__, torch.cuda.get_device_name())"
status=0
if [ "$step" != time ]; then
  python3 -m pytest -q --numprocesses 8 tests/gpu --ignore tests/gpu/test_machine_code.py "$@" || status=$?
fi
if [ "$step" != test ]; then
  python3 benchmarks/gpu.py "$@"
fi
exit $status
