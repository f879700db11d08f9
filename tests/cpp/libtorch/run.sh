#!/usr/bin/env bash
# Usage: run.sh TORCH_VERSION CMAKE_OPTION...
# Builds the project beside it against that release's wheel, and runs its tests on stand-in GPUs.
# Give -DCMAKE_PREFIX_PATH=PREFIX for an installed vralloc, or -DSOURCE=CHECKOUT.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
source "$root/.ci/lib.sh"

packages=$(site_packages "$(venv "torch-$1" "torch==$1" numpy pytest)")
build=$root/build/libtorch-tests/$1
shift

# PyTorch's CMake files want a whole toolkit, which the compiler and the wheel's libraries make up.
toolkit=$build/toolkit
rm -rf "$toolkit"
mkdir -p "$toolkit"
cp -a --symbolic-link "$(cuda_toolkit)"/{bin,include,lib,nvvm} "$toolkit"
cp -p --remove-destination "$(cuda_toolkit)/bin/nvcc" "$toolkit/bin"
ln -s lib "$toolkit/lib64"
for library in "$packages"/nvidia/*/lib/lib{cublas,cublasLt,cufft,curand,nvrtc}.so.*; do
    name=$(basename "$library")
    [[ ! -e $library ]] || ln -sf "$library" "$toolkit/lib/${name%.so.*}.so"
done

cmake -S "$root/tests/cpp/libtorch" -B "$build" -DTorch_DIR="$packages/torch/share/cmake/Torch" \
    -DCUDA_TOOLKIT_ROOT_DIR="$toolkit" -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" -DTORCH_CUDA_ARCH_LIST=7.5 \
    -Wno-dev --log-level=ERROR "$@"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
"$root/tests/python/stand_in/run.sh" ctest --test-dir "$build" --output-on-failure
