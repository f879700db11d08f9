#!/usr/bin/env bash
# Usage: run.sh PREFIX [CMAKE_OPTION...]
# Builds the C++ tests and the examples against the vralloc installed in PREFIX, and runs the tests.
# CUDA and RMM come from PyPI, and ONNX Runtime and DLPack from conda-forge.
# Tests that need a GPU are skipped where there is none.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
source "$root/.ci/lib.sh"

prefix=$(realpath "${1:?give the prefix that vralloc is installed in}")
shift
cuda=$(cuda_toolkit)
rmm=$(rmm_packages)
onnxruntime=$(conda_env onnxruntime onnxruntime-cpp=1.24.2 dlpack=1.3)
build=$root/build/cpp-tests

cmake -S "$root/tests/cpp" -B "$build" -Uvralloc_DIR -DCMAKE_PREFIX_PATH="$prefix" \
    -DCMAKE_CUDA_COMPILER="$cuda/bin/nvcc" -DCMAKE_CUDA_ARCHITECTURES=75 -DRMM_PACKAGES="$rmm" \
    -DONNXRUNTIME_PREFIX="$onnxruntime" "$@"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
ctest --test-dir "$build" --output-on-failure
