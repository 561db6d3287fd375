#!/usr/bin/env bash
# Installs the last commit in each way that a user can, into a new venv each, and runs the main job
# from another folder. A wheel is audited, and gets no compiler. Three native builds and a CUDA build
# of torch keep this out of CI.
#
#   tests/install/check.sh [wheel] [newest-torch] [sdist] [git]
set -euo pipefail
shopt -s inherit_errexit
repository=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$repository" "$scratch/clone"
jobs=$scratch/clone/tests/install
pinned=$(grep '^torch==' "$scratch/clone/constraints.txt")
model=HuggingFaceTB/SmolLM2-135M-Instruct

"${PYTHON:-python3}" -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet --no-compile build auditwheel patchelf abi3audit

package() {  # Prints the path of the wheel or the sdist, which is built once.
  local PATH=$scratch/tools/bin:$PATH
  if [ ! -d "$scratch/$1" ]; then
    python -m build "--$1" --outdir "$scratch/$1" "$scratch/clone" >&2
    [ "$1" = sdist ] || repair "$scratch"/wheel/* >&2
  fi
  echo "$scratch/$1"/*
}

repair() {  # As pyproject.toml has cibuildwheel do, but for this machine's C library.
  auditwheel repair --exclude libgomp.so.1 -w "$scratch/wheel" "$1"
  rm "$1"
  abi3audit --strict --summary "$scratch"/wheel/*
}

unset PYTHONDONTWRITEBYTECODE  # Modules are compiled as they are used, which is quicker in all.
add() { pip install --quiet --no-compile "$@"; }

check() (
  mkdir "$scratch/user" && cd "$scratch/user"
  "$scratch/tools/bin/python" -m venv venv
  export PATH=$PWD/venv/bin:$PATH FXLATHE_CACHE=$PWD/plans
  [ "$1" = newest-torch ] || add "$pinned"
  case $1 in
    wheel | newest-torch)
      wheel=$(package wheel)
      ln -s "$(command -v grep)" "$(command -v rm)" "$(command -v tail)" venv/bin
      PATH=$PWD/venv/bin
      unset CC CXX
      add "$wheel"
      python "$jobs/without_extras.py"
      add "${wheel}[hf]" ;;
    sdist) add "$(package sdist)[hf]" ;;
    git) add "fxlathe[hf] @ git+file://localhost$scratch/clone" ;;
    *) echo "$1 is none of wheel, newest-torch, sdist and git" >&2; exit 2 ;;
  esac
  python "$jobs/one_runtime.py"
  python "$jobs/main_job.py" "$model"
  fxlathe compress "$model" --calibration none -o checkpoint | tail -n 1
  fxlathe generate checkpoint --prompt "What is the capital of France?" --temperature 0 \
    --max-new-tokens 16 >answer
  grep Paris answer
  echo "PASSED $1: $(fxlathe --version)"
  rm -rf "$scratch/user"
)

[ $# -gt 0 ] || set -- wheel newest-torch sdist git
for way; do check "$way"; done
