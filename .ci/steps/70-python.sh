#!/usr/bin/env bash
# The Python package: both ways to install it, and its tests on stand-in GPUs under the oldest
# and newest PyTorch, which between them take every branch of the shim.
source .ci/lib.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Dozens of tests import PyTorch in a new process, which is slow without bytecode.
export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$work/bytecode

# install NAME SOURCE [VENV]: a new environment with the package, which also sees VENV's packages.
install() {
    python3 -m venv "$work/$1"
    "$work/$1/bin/pip" install --quiet --disable-pip-version-check "$2"
    [[ -z ${3:-} ]] || site_packages "$3" >"$(site_packages "$work/$1")/frameworks.pth"
}

"$(venv lint ruff==0.17.8 mypy==2.5.0)/bin/mypy" --strict --ignore-missing-imports bench/{jax,onnxruntime}_job.py

install source ./python
(cd / && "$work/source/bin/vralloc" --version &&
    "$work/source/bin/python" -c 'import vralloc; assert vralloc.Block(1, "host").ptr')

first=$(head -n 1 python/tools/torch-versions.txt)
last=$(tail -n 1 python/tools/torch-versions.txt)
wheel=$(python/tools/build-wheel.sh "$first" "$last")
install oldest "$wheel" "$(venv "torch-$first" "torch==$first" numpy pytest)"
install newest "$wheel" "$(venv "torch-$last" "torch==$last" numpy pytest)"
tests/python/stand_in/run.sh "$work/oldest/bin/python" -m pytest -q tests/python &
oldest=$!
tests/python/stand_in/run.sh "$work/newest/bin/python" -m pytest -q tests/python/pytorch -k 'not compile_once'
VRALLOC_BINARIES=$PWD/target/release tests/python/stand_in/run.sh "$work/newest/bin/python" -m pytest -q tests/comparison
# Later versions of cuda-core ask for driver calls that the stand-in lacks.
install others "$wheel" "$(venv others cupy-cuda13x==14.2.0 numba-cuda==0.30.4 numba==0.68.1 cuda-core==0.5.1 \
    cuda-bindings==13.5.1 nvidia-cuda-runtime==13.0.96 "rmm-cu13==$RMM_VERSION" numpy==2.4.6 pytest)"
tests/python/stand_in/run.sh "$work/others/bin/python" -m pytest -q tests/python/others
wait "$oldest"
