#!/usr/bin/env bash
# Usage: run.sh COMMAND...
# Runs the command on two stand-in GPUs of 4 GiB, whose streams lag behind the host.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
source "$root/.ci/lib.sh"
toolkit=$(cuda_toolkit)
cuda_12=$(site_packages "$(venv cuda-12 nvidia-cuda-runtime-cu12==12.8.90 nvidia-cuda-nvcc-cu12==12.8.93)")/nvidia
built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT

"$root/c_tests/stand_ins/build.sh" "$built"
build_runtime() {
    "${CC:-cc}" -Wall -Werror -shared -fPIC -o "$built/$1" "${@:2}" -isystem "$toolkit/include" \
        "$root/tests/python/stand_in/runtime.c" "$built/cuda/libcuda.so.1"
}
build_runtime runtime-13.so
build_runtime runtime-12.so -isystem "$cuda_12/cuda_runtime/include" -isystem "$cuda_12/cuda_nvcc/include"
STAND_IN_LAG=16 LD_LIBRARY_PATH=$built/cuda LD_PRELOAD=$built/runtime-13.so:$built/runtime-12.so "$@"
