#!/usr/bin/env bash
# Usage: run.sh PREFIX [CMAKE_OPTION...]
# Builds the C++ tests and the examples against the vralloc installed in PREFIX, and runs the tests.
# CUDA and RMM come from PyPI. Tests that need a GPU are skipped where there is none.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
source "$root/.ci/lib.sh"

prefix=$(realpath "${1:?give the prefix that vralloc is installed in}")
shift
cuda=$(cuda_toolkit)
rmm=$(rmm_packages)
build=$root/build/cpp-tests

cmake -S "$root/tests/cpp" -B "$build" -Uvralloc_DIR -DCMAKE_PREFIX_PATH="$prefix" \
    -DCMAKE_CUDA_COMPILER="$cuda/bin/nvcc" -DCMAKE_CUDA_ARCHITECTURES=75 -DRMM_PACKAGES="$rmm" "$@"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
ctest --test-dir "$build" --output-on-failure
